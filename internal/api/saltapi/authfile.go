package saltapi

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"reflect"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/login"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	maxAuthFile = 4 << 20
	nullTag     = "!!null"
)

type authFile struct {
	ExternalAuth     yaml.Node        `yaml:"external_auth"`
	AllowUnsafeRules bool             `yaml:"allow_unsafe_rules"`
	Upstream         *upstream.Config `yaml:"upstream"`
	Hooks            hookConfig       `yaml:"hooks"`
	CORSOrigins      []string         `yaml:"cors_origins"`
}

// settings are what one reading of the auth file gave.
type settings struct {
	policy   *acl.Policy
	backends *login.Backends
	hooks    *hooks
	origins  origins
	// upstream is nil if there is none.
	upstream *upstream.Client
}

func loadSettings(path string, a *authority.Authority) (*settings, error) {
	data, err := textfile.ReadUTF8(path, maxAuthFile)
	if err != nil {
		return nil, fmt.Errorf("read the salt-api's auth file: %w", err)
	}
	file, err := parseAuthFile(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	loaded, err := file.open(filepath.Dir(path), a)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	for _, warning := range loaded.policy.Warnings() {
		a.Logger().Warn("check a rule of the salt-api", "file", path, "problem", warning)
	}
	return loaded, nil
}

func parseAuthFile(data []byte) (*authFile, error) {
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	var document yaml.Node
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return nil, errors.New("it is empty; add an external_auth section")
	} else if err != nil {
		return nil, fmt.Errorf("%w; indent with spaces, and quote a value that starts with @ or *", err)
	}
	if goesOn(decoder) {
		return nil, errors.New("it goes on after a line of ---; join the parts")
	}
	root := document.Content[0]
	if root.Kind != yaml.MappingNode {
		return nil, errors.New("it has no sections; start with the line `external_auth:`")
	}
	file := &authFile{}
	if err := checkKeys(root, reflect.TypeFor[authFile]()); err != nil {
		return nil, err
	}
	return file, root.Decode(file)
}

// goesOn reports whether more than empty documents are left.
func goesOn(decoder *yaml.Decoder) bool {
	for {
		var next yaml.Node
		if err := decoder.Decode(&next); err != nil || next.Content[0].Tag != nullTag {
			return !errors.Is(err, io.EOF)
		}
	}
}

// checkKeys refuses a key that decoding into shape would pass over, and a value of
// the wrong form. Unlike the decoder it quotes no value, which may be a secret.
func checkKeys(node *yaml.Node, shape reflect.Type) error {
	if shape.Kind() == reflect.Pointer {
		shape = shape.Elem()
	}
	switch kind := shape.Kind(); {
	case shape == reflect.TypeFor[yaml.Node](), node.Tag == nullTag, node.Kind == yaml.AliasNode:
		return nil
	case kind == reflect.Slice && node.Kind != yaml.SequenceNode:
		return fmt.Errorf("line %d: a list belongs here; write [FIRST, SECOND], also for one item", node.Line)
	case (kind == reflect.Struct || kind == reflect.Map) && node.Kind != yaml.MappingNode:
		return fmt.Errorf("line %d: keys belong here, not a value or a list; write {KEY: VALUE}", node.Line)
	case node.Kind != yaml.MappingNode:
		return nil
	}
	for pair := range slices.Chunk(node.Content, 2) {
		inner, err := shapeAt(shape, pair[0])
		if err == nil {
			err = checkKeys(pair[1], inner)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func shapeAt(shape reflect.Type, key *yaml.Node) (reflect.Type, error) {
	if shape.Kind() == reflect.Map {
		return shape.Elem(), nil
	}
	if shape.Kind() != reflect.Struct {
		return nil, fmt.Errorf("line %d: %q is a key where a value belongs; check the indentation", key.Line, key.Value)
	}
	var known []string
	for field := range shape.Fields() {
		name := field.Tag.Get("yaml")
		if name == key.Value {
			return field.Type, nil
		}
		known = append(known, name)
	}
	return nil, fmt.Errorf("line %d: unknown key %q%s", key.Line, key.Value, display.KeyHint(key.Value, known))
}

func (f *authFile) open(dir string, a *authority.Authority) (s *settings, err error) {
	s = &settings{}
	if s.policy, err = acl.Load(&f.ExternalAuth, f.AllowUnsafeRules); err != nil {
		return nil, err
	}
	if s.backends, err = login.Open(s.policy.Backends(), dir, a, a.Logger()); err != nil {
		return nil, err
	}
	if s.hooks, err = newHooks(f.Hooks, dir); err != nil {
		return nil, err
	}
	if s.origins, err = newOrigins(f.CORSOrigins); err != nil {
		return nil, err
	}
	if f.Upstream != nil {
		if s.upstream, err = upstream.New(*f.Upstream, dir, a.Logger()); err != nil {
			return nil, errkind.Invalid.Errorf("upstream: %w", err)
		}
	}
	return s, nil
}
