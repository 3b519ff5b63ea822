package saltconfig

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
)

// DropIn is a file for master.d that gives a master one more engine and one more of its module_dirs.
//
// Salt joins the lists of the files in master.d. The result replaces the main file's list, and is in
// turn replaced by that of the files which the main file includes. So a drop-in has to repeat what
// it would hide, and may be hidden itself.
type DropIn struct {
	// Path is where the master would read it.
	Path string

	mainFile string
	main     options
	own      options
}

// NewDropIn finds the place for a file of this name, which need not exist.
func NewDropIn(mainFile, name string) (*DropIn, error) {
	main, err := readFile(mainFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	d := &DropIn{mainFile: mainFile, main: main}
	for _, pattern := range d.main.defaultInclude(masterInclude) {
		pattern = within(filepath.Dir(mainFile), expandHome(pattern))
		if dir := filepath.Dir(pattern); !glob.IsPattern(dir) && glob.Match(filepath.Base(pattern), name) {
			d.Path = filepath.Join(dir, name)
			return d, nil
		}
	}
	return nil, main["default_include"].finding("it takes in no file called "+name, "remove it, or make it a list that also has master.d/*.conf")
}

// Text returns the file's YAML. It fails if the master would not heed that.
func (d *DropIn) Text(engine, moduleDir string) ([]byte, error) {
	d.own = nil
	others, err := d.included(d.mainFile, d.main.defaultInclude(masterInclude), 0)
	if err != nil {
		return nil, err
	}
	wanted := [][2]string{{"engines", engine}, {"module_dirs", moduleDir}}
	own, nodes := options{}, map[string]*yaml.Node{}
	for _, want := range wanted {
		name, item := want[0], want[1]
		if others[name].has(item) {
			continue
		}
		value := &yaml.Node{Kind: yaml.SequenceNode}
		if beside, set := others[name]; set && beside.node.Kind == yaml.MappingNode {
			value.Kind = yaml.MappingNode
		} else if hidden := d.main[name]; !set && hidden.truthy() {
			if hidden.node.Kind == yaml.ScalarNode {
				return nil, hidden.finding("it is not a list", "make it one")
			}
			// This also refuses an anchor that holds itself.
			if err := hidden.node.Decode(new(any)); err != nil {
				return nil, hidden.finding(err.Error(), "correct it")
			}
			value = plainCopy(hidden.node)
		}
		own[name], nodes[name] = option{d.Path, name, value}, value
		entry := []*yaml.Node{{Kind: yaml.ScalarNode, Tag: "!!str", Value: item}, {Kind: yaml.MappingNode}}
		switch {
		case own[name].has(item):
		case value.Kind == yaml.MappingNode:
			value.Content = append(value.Content, entry...)
		case name == "engines":
			value.Content = append(value.Content, &yaml.Node{Kind: yaml.MappingNode, Content: entry})
		default:
			value.Content = append(value.Content, entry[0])
		}
	}

	d.own = own
	final := options{}
	for _, patterns := range [][]string{d.main.defaultInclude(masterInclude), d.main["include"].list()} {
		layer, err := d.included(d.mainFile, patterns, 0)
		if err != nil {
			return nil, err
		}
		maps.Copy(final, layer)
	}
	var hidden []error
	for _, want := range wanted {
		if winner := final[want[0]]; !winner.has(want[1]) {
			hidden = append(hidden, winner.finding("it hides the one in "+d.Path, fmt.Sprintf("add %q to it", want[1])))
		}
	}
	if len(hidden) > 0 {
		return nil, errors.Join(hidden...)
	}
	return encode(nodes)
}

// included is Salt's include_config, with the drop-in as it is going to be.
func (d *DropIn) included(from string, patterns []string, depth int) (options, error) {
	if depth > maxDepth {
		return nil, errkind.WithFix("remove the include that leads back", "%s: include: files include each other without end", from)
	}
	merged := options{}
	for _, pattern := range patterns {
		pattern = expandHome(pattern)
		paths, err := expand(filepath.Dir(from), pattern)
		if err != nil {
			return nil, fmt.Errorf("%s: cannot include %q: %w; run as root or as Salt's user", from, pattern, err)
		}
		if whole := within(filepath.Dir(from), pattern); filepath.Dir(whole) == filepath.Dir(d.Path) && glob.Match(filepath.Base(whole), filepath.Base(d.Path)) {
			paths = slices.Compact(slices.Sorted(slices.Values(append(paths, d.Path))))
		}
		for _, path := range paths {
			opts := d.own
			if path != d.Path {
				if opts, err = readFile(path); err != nil {
					return nil, err
				}
				nested, err := d.included(path, opts["include"].list(), depth+1)
				if err != nil {
					return nil, err
				}
				maps.Copy(opts, nested)
			}
			for name, next := range opts {
				if earlier := merged[name].node; earlier != nil && earlier.Kind == next.node.Kind && earlier.Kind != yaml.ScalarNode {
					next.node = &yaml.Node{Kind: earlier.Kind, Line: next.node.Line, Content: slices.Concat(earlier.Content, next.node.Content)}
				}
				merged[name] = next
			}
		}
	}
	return merged, nil
}

// has reports whether a list has the item, or a mapping has it as a key, also inside a list.
func (o option) has(item string) bool {
	if o.node == nil {
		return false
	}
	for i, node := range o.node.Content {
		if node = resolve(node); o.node.Kind == yaml.SequenceNode && node.Kind == yaml.MappingNode && len(node.Content) > 0 {
			node = node.Content[0]
		}
		if node.Value == item && (o.node.Kind == yaml.SequenceNode || i%2 == 0) {
			return true
		}
	}
	return false
}

// plainCopy keeps each scalar as it was spelled, since Salt's YAML is not ours, and can stand in another file.
func plainCopy(node *yaml.Node) *yaml.Node {
	node = resolve(node)
	plain := &yaml.Node{Kind: node.Kind, Style: node.Style, Value: node.Value}
	if node.Style&yaml.TaggedStyle != 0 {
		plain.Tag = node.Tag
	}
	if node.Kind != yaml.ScalarNode {
		plain.Style &^= yaml.FlowStyle
	}
	for _, child := range node.Content {
		plain.Content = append(plain.Content, plainCopy(child))
	}
	return plain
}

func encode[T any](value T) ([]byte, error) {
	var text bytes.Buffer
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	err := errors.Join(encoder.Encode(value), encoder.Close())
	return text.Bytes(), err
}

// WithoutEngineOptions returns the YAML of a drop-in for showing, since an engine's options may hold secrets.
func WithoutEngineOptions(text []byte) []byte {
	var document yaml.Node
	if yaml.Unmarshal(text, &document) != nil {
		return []byte("# This is not YAML, and is not shown.\n")
	}
	if len(document.Content) == 0 {
		return text
	}
	var hide func(node *yaml.Node, mappings int)
	hide = func(node *yaml.Node, mappings int) {
		if node.Kind == yaml.MappingNode {
			mappings++
		}
		// The first mapping is the file, and the second names engines.
		if mappings == 3 && len(node.Content) > 0 {
			*node = yaml.Node{Kind: yaml.ScalarNode, Value: "(not shown)"}
		}
		for _, child := range node.Content {
			hide(child, mappings)
		}
	}
	hide(&document, 0)
	shown, _ := encode(&document) // What was parsed can be encoded.
	return shown
}
