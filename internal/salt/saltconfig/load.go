package saltconfig

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	maxFileSize = 8 << 20
	maxDepth    = 20
	// masterInclude is the default_include of a master that sets none.
	masterInclude = "master.d/*.conf"
)

// options holds the value that wins for each name.
type options map[string]option

// load reads a main file, then its default_include, then its include. Later files win.
// It tells note of each file that it reads, and of each directory that one could have been removed from.
func load(path, defaultInclude string, note func(path string)) (options, error) {
	note(path)
	opts, mainErr := readFile(path)
	if errors.Is(mainErr, fs.ErrNotExist) {
		opts = options{} // Salt runs on master.d alone.
	} else if mainErr != nil {
		return nil, mainErr
	}
	if err := opts.include(path, append(opts.defaultInclude(defaultInclude), opts["include"].list()...), 0, note); err != nil {
		return nil, err
	}
	if mainErr != nil && len(opts) == 0 {
		return nil, mainErr
	}
	return opts, nil
}

func (o options) defaultInclude(fallback string) []string {
	if given, ok := o["default_include"]; ok {
		return given.list()
	}
	return []string{fallback}
}

func (o options) include(from string, patterns []string, depth int, note func(string)) error {
	if depth > maxDepth {
		return fmt.Errorf("%s: include: files include each other without end; remove the include that leads back", from)
	}
	for _, pattern := range patterns {
		paths, err := expand(filepath.Dir(from), expandHome(pattern))
		if err != nil {
			return fmt.Errorf("%s: cannot include %q: %w; run as root or as Salt's user", from, pattern, err)
		}
		if dir := filepath.Dir(within(filepath.Dir(from), expandHome(pattern))); glob.IsPattern(pattern) && dir != filepath.Dir(from) {
			note(dir)
		}
		for _, path := range paths {
			note(path)
			// Salt skips a broken file, but one that is broken only to us could hide auto_accept.
			included, err := readFile(path)
			if err != nil {
				return err
			}
			maps.Copy(o, included)
			if err := o.include(path, included["include"].list(), depth+1, note); err != nil {
				return err
			}
		}
	}
	return nil
}

func readFile(path string) (options, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a file; Salt's configuration is one, such as /etc/salt/master", path)
	}
	text, err := textfile.ReadUTF8(path, maxFileSize)
	if err != nil {
		return nil, fmt.Errorf("cannot read Salt's configuration: %w; it must be readable by root or by Salt's user, whichever runs this", err)
	}
	var nodes map[string]yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	if err = decoder.Decode(&nodes); err == nil {
		if err = decoder.Decode(&yaml.Node{}); err == nil {
			err = errors.New("it holds several documents")
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("%s: %w; it must be one YAML mapping that sets each option once", path, err)
	}
	opts := options{}
	for name, node := range nodes {
		opts[name] = option{file: path, name: name, node: resolve(&node)}
	}
	return opts, nil
}

func expandHome(path string) string {
	first, rest, _ := strings.Cut(path, "/")
	name, ok := strings.CutPrefix(first, "~")
	if !ok {
		return path
	}
	if home, err := os.UserHomeDir(); err == nil && name == "" {
		return filepath.Join(home, rest)
	}
	if account, err := user.Lookup(name); err == nil {
		return filepath.Join(account.HomeDir, rest)
	}
	return path
}

// expand is Python's glob, sorted: a wildcard does not match a leading dot.
func expand(dir, pattern string) ([]string, error) {
	if filepath.IsAbs(pattern) {
		volume := filepath.VolumeName(pattern)
		dir, pattern = volume+string(filepath.Separator), pattern[len(volume):]
	}
	paths := []string{dir}
	for part := range strings.SplitSeq(filepath.ToSlash(pattern), "/") {
		var next []string
		for _, parent := range paths {
			matches, err := matchIn(parent, part)
			if err != nil {
				return nil, err
			}
			next = append(next, matches...)
		}
		paths = next
	}
	slices.Sort(paths)
	return paths, nil
}

// matchIn fails only for what is closed to us, which Salt may well be able to read.
func matchIn(dir, part string) (paths []string, err error) {
	if glob.IsPattern(part) {
		var entries []os.DirEntry
		entries, err = os.ReadDir(dir)
		for _, entry := range entries {
			if name := entry.Name(); glob.Match(part, name) && (name[0] != '.' || part[0] == '.') {
				paths = append(paths, filepath.Join(dir, name))
			}
		}
	} else if _, err = os.Lstat(filepath.Join(dir, part)); err == nil {
		paths = []string{filepath.Join(dir, part)}
	}
	if errors.Is(err, fs.ErrPermission) {
		return nil, err
	}
	return paths, nil
}

// Salt reads YAML 1.1, except that a leading zero does not make a number octal.
var (
	trueWords  = strings.Fields("true True TRUE yes Yes YES on On ON")
	falseWords = strings.Fields("false False FALSE no No NO off Off OFF")
	nullWords  = []string{"", "~", "null", "Null", "NULL"}
	integer    = regexp.MustCompile(`^[-+]?(0[0-7_]*|[1-9][0-9_]*)$`)
)

// option is one setting, and where it was made. The zero option is unset.
type option struct {
	file, name string
	node       *yaml.Node
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// typed reports whether the value is a scalar that quotes or a tag do not make a string.
func (o option) typed() bool {
	return o.node != nil && o.node.Kind == yaml.ScalarNode && (o.node.Style == 0 || o.node.ShortTag() != "!!str")
}

func (o option) isOneOf(words []string) bool {
	return o.typed() && slices.Contains(words, o.node.Value)
}

// isTrue is Python's "is True".
func (o option) isTrue() bool {
	return o.isOneOf(trueWords) || o.typed() && o.node.ShortTag() == "!!bool" && slices.Contains(trueWords, strings.ToLower(o.node.Value))
}

// truthy is Python's "if": the string "False" counts as on.
func (o option) truthy() bool {
	if o.node == nil || o.isOneOf(falseWords) || o.isOneOf(nullWords) {
		return false
	}
	if n, ok := o.integer(); ok {
		return n != 0
	}
	return o.node.Value != "" || len(o.node.Content) > 0
}

func (o option) integer() (int, bool) {
	if !o.typed() || !integer.MatchString(o.node.Value) {
		return 0, false
	}
	n, err := strconv.Atoi(strings.ReplaceAll(o.node.Value, "_", ""))
	return n, err == nil
}

// text is Python's str of a scalar, or fallback if the option is unset.
func (o option) text(fallback string) string {
	switch n, isInteger := o.integer(); {
	case o.node == nil:
		return fallback
	case isInteger:
		return strconv.Itoa(n)
	case o.isTrue():
		return "True"
	case o.isOneOf(falseWords):
		return "False"
	case o.isOneOf(nullWords):
		return "None"
	default:
		return o.node.Value
	}
}

// list takes one string or several.
func (o option) list() (texts []string) {
	if !o.truthy() {
		return nil
	}
	if o.node.Kind == yaml.ScalarNode {
		return []string{o.node.Value}
	}
	for _, item := range o.node.Content {
		texts = append(texts, resolve(item).Value)
	}
	return texts
}

// finding names the file and option, what follows from it, and what to do.
func (o option) finding(reason, fix string) error {
	return errkind.WithFix(fix, "%s:%d: %s: %s", o.file, o.node.Line, o.name, reason)
}
