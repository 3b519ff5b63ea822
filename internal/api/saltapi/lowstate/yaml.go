package lowstate

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/big"
	"strings"
	"sync"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/budget"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	maxYAMLDepth = 64
	// maxYAMLGrowth is how many times its own size a text may become through aliases.
	maxYAMLGrowth = 10
)

// Salt reads YAML 1.1, but takes digits after a zero as decimal.
var (
	yamlNull    = onFirstUse(`^(|~|null|Null|NULL)$`)
	yamlTrue    = onFirstUse(`^(true|True|TRUE|yes|Yes|YES|on|On|ON)$`)
	yamlFalse   = onFirstUse(`^(false|False|FALSE|no|No|NO|off|Off|OFF)$`)
	yamlDecimal = onFirstUse(`^(?:\+|(-))?(?:0+([0-7]+)|(0|[1-9][0-9]*))$`)
	yamlBased   = onFirstUse(`^[-+]?0(x[0-9a-fA-F]{1,64}|b[01]{1,256})$`)
	yamlFloat   = onFirstUse(`^(?:\+|(-))?0*([0-9]+)\.([0-9]*)([eE][-+][0-9]{1,2})?$`)
)

// parseYAML leaves a literal for each unquoted word that Salt would not take for text.
func parseYAML(text string, account *budget.Account) (value Value, err error) {
	cost := yamlParserCost(text)
	if err := account.Charge(cost); err != nil {
		return nil, err
	}
	defer account.Refund(cost)
	// The library recurses up to 10,000 deep. A goroutine of its own gives that stack back
	// at once, where the connection's would keep it.
	var parsing sync.WaitGroup
	parsing.Go(func() {
		// Out here, a panic on a client's text would end the authority.
		defer func() {
			if cause := recover(); cause != nil {
				err = fmt.Errorf("the YAML parser panicked: %v", cause)
			}
		}()
		value, err = decodeYAML(text, account)
	})
	parsing.Wait()
	return value, err
}

func decodeYAML(text string, account *budget.Account) (Value, error) {
	decoder := yaml.NewDecoder(strings.NewReader(text))
	var document, next yaml.Node
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return nil, nil //nolint:nilnil // An empty document is null.
	} else if err != nil {
		return nil, errkind.Invalid.Errorf("the body is not valid YAML: %w", err)
	}
	if !errors.Is(decoder.Decode(&next), io.EOF) {
		return nil, errkind.Invalid.Errorf("the body goes on after its YAML document; put several calls in a list")
	}
	reader := yamlReader{account: account, left: maxYAMLGrowth * (len(text) + 1)}
	return reader.value(document.Content[0], 0)
}

type yamlReader struct {
	account *budget.Account
	// left is how much more the text may grow, and aliases how many are being followed.
	left, aliases int
}

// cost leaves out a text that is not repeated, which was paid for with the body.
func (r *yamlReader) cost(node *yaml.Node) int {
	switch {
	case node.Kind == yaml.MappingNode:
		return mapCost
	case r.aliases > 0:
		return valueCost + len(node.Value)*ByteCost + escapesCost(node.Value)
	default:
		return valueCost + escapesCost(node.Value)
	}
}

func (r *yamlReader) value(node *yaml.Node, depth int) (Value, error) {
	if r.left -= len(node.Value) + 1; r.left < 0 || depth > maxYAMLDepth {
		return nil, errkind.Invalid.Errorf("the YAML nests or repeats too much; write it without aliases, at most %d levels deep", maxYAMLDepth)
	}
	if node.Kind == yaml.AliasNode {
		r.aliases++
		defer func() { r.aliases-- }()
		return r.value(node.Alias, depth+1)
	}
	if err := r.account.Charge(r.cost(node)); err != nil {
		return nil, err
	}
	if node.Style&yaml.TaggedStyle != 0 && node.Tag != "!!str" {
		return nil, errkind.Invalid.Errorf("line %d of the YAML has a tag; write a plain value", node.Line)
	}
	if node.Kind == yaml.ScalarNode {
		return yamlScalar(node), nil
	}
	items := make([]Value, len(node.Content))
	for i, child := range node.Content {
		var err error
		if items[i], err = r.value(child, depth+1); err != nil {
			return nil, err
		}
	}
	if node.Kind == yaml.SequenceNode {
		return items, nil
	}
	object := map[string]Value{}
	for i := 0; i < len(items); i += 2 {
		key := node.Content[i]
		if _, twice := object[key.Value]; twice || key.Kind != yaml.ScalarNode || key.Tag == "!!merge" {
			return nil, errkind.Invalid.Errorf("line %d of the YAML has a key that is repeated, merged or not a name; write each key once", key.Line)
		}
		object[key.Value] = items[i+1]
	}
	return object, nil
}

func yamlScalar(node *yaml.Node) Value {
	if node.Style != 0 {
		return node.Value
	}
	value := yamlWord(node.Value)
	if _, isText := value.(string); isText || node.Value == "" {
		return value
	}
	return literal{node.Value, value}
}

func yamlWord(text string) Value {
	switch {
	case yamlNull().MatchString(text):
		return nil
	case yamlTrue().MatchString(text):
		return true
	case yamlFalse().MatchString(text):
		return false
	case yamlDecimal().MatchString(text):
		return json.Number(yamlDecimal().ReplaceAllString(text, "$1$2$3"))
	case yamlBased().MatchString(text):
		number, _ := new(big.Int).SetString(text, 0)
		return json.Number(number.String())
	case yamlFloat().MatchString(text):
		part := yamlFloat().FindStringSubmatch(text)
		if part[3] == "" {
			part[3] = "0"
		}
		return json.Number(part[1] + part[2] + "." + part[3] + part[4])
	default:
		return text
	}
}
