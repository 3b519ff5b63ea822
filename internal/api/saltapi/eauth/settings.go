package eauth

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// settings are the ^keys of one backend.
type settings struct {
	nodes   map[string]*yaml.Node
	baseDir string
}

// fields says where the value of each known key goes.
type fields map[string]func(*yaml.Node) error

// read never quotes a value, which may be a misplaced password.
func (s settings) read(known fields) error {
	for _, key := range slices.Sorted(maps.Keys(s.nodes)) {
		set := known[key]
		if set == nil {
			return fmt.Errorf("^%s is not a setting; use ^%s", key, strings.Join(slices.Sorted(maps.Keys(known)), ", ^"))
		}
		if err := set(s.nodes[key]); err != nil {
			return fmt.Errorf("^%s (line %d): %w", key, s.nodes[key].Line, err)
		}
	}
	return nil
}

func decoded[T string | bool | int](to *T, want string) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		if node.Decode(to) != nil {
			return fmt.Errorf("write %s", want)
		}
		return nil
	}
}

func text(to *string) func(*yaml.Node) error { return decoded(to, "one string, in quotes") }
func flag(to *bool) func(*yaml.Node) error   { return decoded(to, "true or false") }

func (s settings) path(to *string) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		err := text(to)(node)
		if *to != "" && !filepath.IsAbs(*to) {
			*to = filepath.Join(s.baseDir, *to)
		}
		return err
	}
}

// unsafeSetting is an option of Salt's that may be here only while it is off.
func unsafeSetting(fix string) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		var on bool
		if node.Decode(&on) != nil || on {
			return fmt.Errorf("this is unsafe; %s", fix)
		}
		return nil
	}
}
