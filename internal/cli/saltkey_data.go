package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/base/display"
)

const maxSaltIndent = 64

func (s *saltKeyCall) jsonText(value saltValue) (string, error) {
	var failure error
	line := value.inline(func(text string) string {
		quoted, err := encodeJSON(text)
		failure = errors.Join(failure, err)
		return string(quoted)
	})
	if s.indent < 0 || failure != nil {
		return line, failure
	}
	var out bytes.Buffer
	err := json.Indent(&out, []byte(line), "", strings.Repeat(" ", s.indent))
	return out.String(), err
}

func (s *saltKeyCall) yamlText(value saltValue) (string, error) {
	var out bytes.Buffer
	encoder, root := yaml.NewEncoder(&out), value.yamlNode()
	encoder.CompactSeqIndent()
	indent := 2
	switch {
	case s.indent < 0:
		root.Style = yaml.FlowStyle
	// Salt indents no list, whatever it is asked.
	case s.has("out-indent") && len(value.items) > 0 && value.items[0].shape == saltMap && s.indent > 1 && s.indent < 10:
		indent = s.indent
	}
	encoder.SetIndent(indent)
	err := errors.Join(encoder.Encode(root), encoder.Close())
	// Hidden characters stand in double quotes, where JSON's escapes are YAML's too.
	text := string(display.JSON(out.Bytes()))
	// The library leaves the quote after a key's final newline in the margin, which strict readers refuse.
	return strings.ReplaceAll(text, "\n'", "\n"+strings.Repeat(" ", 2*indent)+"'"), err
}

func (v saltValue) yamlNode() *yaml.Node {
	if v.shape == saltText {
		return yamlString(v.text)
	}
	node := &yaml.Node{Kind: yaml.SequenceNode}
	if v.shape == saltMap {
		node.Kind = yaml.MappingNode
	}
	for _, item := range v.sorted() {
		if v.shape == saltMap {
			node.Content = append(node.Content, yamlString(item.name))
		}
		node.Content = append(node.Content, item.yamlNode())
	}
	return node
}

// yamlTyped matches what YAML 1.1, which Salt's users read with, would not take for a string.
var yamlTyped = regexp.MustCompile(`^(?:(?i:yes|no|true|false|on|off|null|[-+]?\.inf|\.nan)|~|<<|=` +
	`|[-+]?(?:0b[01_]+|0x[[:xdigit:]_]+|(?:\d[\d_]*(?::[0-5]?\d)*(?:\.[\d_]*)?|\.\d[\d_]*)(?:[eE][-+]\d+)?)` +
	`|\d{4}-\d\d?-\d\d?(?:[Tt ].*)?)$`)

func yamlString(text string) *yaml.Node {
	node, oneLine := &yaml.Node{Kind: yaml.ScalarNode, Value: text}, strings.ReplaceAll(text, "\n", "")
	switch {
	case display.Text(oneLine) != oneLine:
		node.Style = yaml.DoubleQuotedStyle
	case oneLine != text || yamlTyped.MatchString(text):
		node.Style = yaml.SingleQuotedStyle
	}
	return node
}
