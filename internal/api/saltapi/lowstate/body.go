package lowstate

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/url"
	"strings"
	"unicode/utf8"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/budget"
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
func Decode(contentType string, body []byte, account *budget.Account) (Value, error) {
	value, err := parse(contentType, body, account)
	return asData(value), err
}

func parse(contentType string, body []byte, account *budget.Account) (Value, error) {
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
func Read(contentType string, body []byte, account *budget.Account) ([]Fields, error) {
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

func (f Fields) typeFormArguments(account *budget.Account) {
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

func parseJSON(body []byte, account *budget.Account) (Value, error) {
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

func parseForm(body string, account *budget.Account) (Value, error) {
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
