package saltapi

import (
	"bytes"
	"encoding/json"
	"errors"
	"mime"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
)

type (
	object = map[string]lowstate.Value
	list   = []lowstate.Value
)

// format is the media type of a reply.
type format string

const (
	jsonFormat format = "application/json"
	yamlFormat format = "application/x-yaml"
)

func negotiate(headers []string) (format, error) {
	accept := strings.Join(headers, ",")
	forJSON, forYAML := jsonFormat.quality(accept), yamlFormat.quality(accept)
	switch {
	case forYAML > forJSON:
		return yamlFormat, nil
	case forJSON > 0 || strings.TrimSpace(accept) == "":
		return jsonFormat, nil
	default:
		return "", statusErrorf(http.StatusNotAcceptable, "set Accept to %s or %s", jsonFormat, yamlFormat)
	}
}

// quality returns the q-value of the most specific range that covers f.
func (f format) quality(accept string) (quality float64) {
	ranges, best := []string{"*/*", "application/*", string(f)}, -1
	for item := range strings.SplitSeq(accept, ",") {
		name, parameters, _ := mime.ParseMediaType(item)
		if rank := slices.Index(ranges, name); rank > best {
			best, quality = rank, 1
			if q, err := strconv.ParseFloat(parameters["q"], 64); err == nil {
				quality = q
			}
		}
	}
	return quality
}

func (f format) encode(value lowstate.Value) ([]byte, error) {
	var out bytes.Buffer
	var err error
	if f == jsonFormat {
		encoder := json.NewEncoder(&out)
		encoder.SetEscapeHTML(false)
		err = encoder.Encode(value)
	} else {
		encoder := yaml.NewEncoder(&out)
		encoder.SetIndent(2)
		encoder.CompactSeqIndent()
		err = errors.Join(encoder.Encode(withYAMLTypes(value)), encoder.Close())
	}
	return out.Bytes(), err
}

// yamlText is a string that every reader takes for one. The encoder quotes only what Go would
// misread, while Python also reads long hexadecimal numbers, more forms of dates, = and <<.
type yamlText string

func (t yamlText) MarshalYAML() (any, error) {
	text := string(t)
	if strings.IndexAny(text, "0123456789+-.=<") == 0 && !strings.Contains(text, "\n") && utf8.ValidString(text) {
		return &yaml.Node{Kind: yaml.ScalarNode, Style: yaml.DoubleQuotedStyle, Value: text}, nil
	}
	return text, nil
}

// withYAMLTypes keeps text as text, and keeps the encoder from quoting or rounding numbers.
func withYAMLTypes(value lowstate.Value) lowstate.Value {
	switch value := value.(type) {
	case string:
		return yamlText(value)
	case json.Number:
		return &yaml.Node{Kind: yaml.ScalarNode, Value: value.String()}
	case list:
		items := make(list, len(value))
		for i, item := range value {
			items[i] = withYAMLTypes(item)
		}
		return items
	case object:
		fields := make(map[yamlText]lowstate.Value, len(value))
		for name, field := range value {
			fields[yamlText(name)] = withYAMLTypes(field)
		}
		return fields
	default:
		return value
	}
}
