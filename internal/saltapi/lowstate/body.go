package lowstate

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/url"
	"unicode/utf8"

	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/textfile"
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
func Decode(contentType string, body []byte) (Value, error) {
	value, err := parse(contentType, body)
	return asData(value), err
}

func parse(contentType string, body []byte) (Value, error) {
	if len(bytes.TrimSpace(body)) == 0 {
		return map[string]Value{}, nil
	}
	switch mediaType(contentType) {
	case "application/json":
		return parseJSON(body)
	case "text/plain":
		if value, err := parseJSON(body); err == nil {
			return value, nil
		}
		return string(body), nil
	case "application/x-yaml", "application/yaml", "text/yaml":
		return parseYAML(string(textfile.Normalize(body)))
	case formType:
		return parseForm(string(body))
	default:
		return nil, errkind.Invalid.Wrap(ErrMediaType)
	}
}

// Read reads a body that holds one object or a list of them.
func Read(contentType string, body []byte) ([]Fields, error) {
	value, err := parse(contentType, body)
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
			all[i].typeFormArguments()
		}
		all[i].resolve()
	}
	return all, nil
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

func (f Fields) typeFormArguments() {
	if words, ok := f["arg"]; ok {
		args := asList(words)
		for i, word := range args {
			args[i] = typeWord(word)
		}
		f["arg"] = args
	}
	if text, ok := f["kwarg"].(string); ok {
		// JSON comes first, since it says what is a number. Text that does not parse stays, and is refused as no map.
		if value, err := parseJSON([]byte(text)); err == nil {
			f["kwarg"] = value
		} else if value, err := parseYAML(text); err == nil {
			f["kwarg"] = value
		}
	}
}

func mediaType(contentType string) string {
	name, _, _ := mime.ParseMediaType(contentType)
	return name
}

func parseJSON(body []byte) (Value, error) {
	decoder := json.NewDecoder(bytes.NewReader(textfile.Normalize(body)))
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

func parseForm(body string) (Value, error) {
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
			values[i] = text
		}
		fields[name] = values
		if len(values) == 1 {
			fields[name] = values[0]
		}
	}
	return fields, nil
}
