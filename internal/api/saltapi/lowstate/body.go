package lowstate

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"math/big"
	"mime"
	"net/url"
	"strings"
	"sync"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	formType = "application/x-www-form-urlencoded"
	// maxCalls bounds the work, and the password checks, of one request.
	maxCalls = 100
)

// ErrMediaType means that the Content-Type is none that we read.
var ErrMediaType = errors.New("set Content-Type to application/json, application/x-yaml or " + formType)

// Fields is one object of a body as it was sent, credentials included. Only Call can read
// "arg" and "kwarg", since the meaning of their words depends on the function.
type Fields map[string]Value

// Decode reads any body. An empty one is an empty map, and plain text that is not JSON stays a string.
func Decode(contentType string, body []byte, account *Account) (Value, error) {
	value, err := parse(contentType, body, account)
	return asData(value), err
}

func parse(contentType string, body []byte, account *Account) (Value, error) {
	if len(bytes.TrimSpace(body)) == 0 {
		return map[string]Value{}, nil
	}
	if err := account.Charge(escapesCost(string(body))); err != nil {
		return nil, err
	}
	switch mediaType(contentType) {
	case "application/json":
		return parseJSON(body, account)
	case "text/plain":
		if value, err := parseJSON(body, account); err == nil || account.Err() != nil {
			return value, err
		}
		return string(body), nil
	case "application/x-yaml", "application/yaml", "text/yaml":
		return parseYAML(string(textfile.Normalize(body)), account)
	case formType:
		return parseForm(string(body), account)
	default:
		return nil, errkind.Invalid.Wrap(ErrMediaType)
	}
}

// Read reads a body that holds one object or a list of them. Like all that parses here,
// it charges the account before it allocates, and fails if that is refused.
func Read(contentType string, body []byte, account *Account) ([]Fields, error) {
	value, err := parse(contentType, body, account)
	if err != nil {
		return nil, err
	}
	items := asList(value)
	if len(items) > maxCalls {
		return nil, errkind.Invalid.Errorf("the body holds %d calls; send at most %d at a time", len(items), maxCalls)
	}
	all := make([]Fields, len(items))
	for i, item := range items {
		fields, ok := item.(map[string]Value)
		if !ok {
			return nil, errkind.Invalid.Errorf("the body must be an object or a list of objects; check its syntax and its Content-Type")
		}
		all[i] = fields
		if mediaType(contentType) == formType {
			all[i].typeFormArguments(account)
		}
		all[i].resolve()
	}
	return all, account.Err()
}

// resolve leaves literals only in the arguments. Fields beside those of the envelope are
// keywords of a runner or a wheel function.
func (f Fields) resolve() {
	for name, value := range f {
		switch {
		case name != "arg" && name != "kwarg":
			f[name] = resolveKeyword(Wheel, name, value)
		case name == "kwarg" && asData(value) == nil:
			f[name] = nil
		}
	}
}

func (f Fields) typeFormArguments(account *Account) {
	if words, ok := f["arg"]; ok {
		args := asList(words)
		for i, word := range args {
			args[i] = typeWord(word, account)
		}
		f["arg"] = args
	}
	if text, ok := f["kwarg"].(string); ok {
		// JSON comes first, since it says what is a number. Text that does not parse stays, and is refused as no map.
		if value, err := parseJSON([]byte(text), account); err == nil {
			f["kwarg"] = value
		} else if value, err := parseYAML(text, account); err == nil {
			f["kwarg"] = value
		}
	}
}

func mediaType(contentType string) string {
	name, _, _ := mime.ParseMediaType(contentType)
	return name
}

func parseJSON(body []byte, account *Account) (Value, error) {
	body = textfile.Normalize(body)
	if err := account.Charge(jsonCost(body)); err != nil {
		return nil, err
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber()
	var value Value
	if err := decoder.Decode(&value); err != nil {
		return nil, errkind.Invalid.Errorf("the body is not valid JSON: %w", err)
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return nil, errkind.Invalid.Errorf("the body goes on after its JSON value; put several calls in a list")
	}
	return value, nil
}

func parseForm(body string, account *Account) (Value, error) {
	if err := account.Charge(strings.Count(body, "&") * 3 * valueCost); err != nil {
		return nil, err
	}
	form, err := url.ParseQuery(body)
	if err != nil {
		// The cause would quote the text, which may be a password.
		return nil, errkind.Invalid.Errorf("the body is not a valid form; percent-encode each value, as curl's --data-urlencode does")
	}
	fields := make(map[string]Value, len(form))
	for name, texts := range form {
		values := make([]Value, len(texts))
		for i, text := range texts {
			if !utf8.ValidString(name) || !utf8.ValidString(text) {
				return nil, errkind.Invalid.Errorf("the form field %.40q is not UTF-8", name)
			}
			if err := account.Charge(escapesCost(name) + escapesCost(text)); err != nil {
				return nil, err
			}
			values[i] = text
		}
		fields[name] = values
		if len(values) == 1 {
			fields[name] = values[0]
		}
	}
	return fields, nil
}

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
func parseYAML(text string, account *Account) (value Value, err error) {
	cost := yamlParserCost(text)
	if err := account.Charge(cost); err != nil {
		return nil, err
	}
	defer account.Refund(cost)
	// The library recurses up to 10,000 deep. A goroutine of its own gives that stack back
	// at once, where the connection's would keep it.
	var parsing sync.WaitGroup
	parsing.Go(func() {
		// The HTTP server does not guard this goroutine, so a panic on a client's text would end the authority.
		defer errkind.Recover(&err)
		value, err = decodeYAML(text, account)
	})
	parsing.Wait()
	return value, err
}

func decodeYAML(text string, account *Account) (Value, error) {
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
	account *Account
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
		return json.Number(part[1] + part[2] + "." + cmp.Or(part[3], "0") + part[4])
	default:
		return text
	}
}
