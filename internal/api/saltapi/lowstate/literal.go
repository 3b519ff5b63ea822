package lowstate

import (
	"encoding/json"
	"slices"
	"strings"
)

// literal is an unquoted word of a form or of YAML, with the value that Salt would read into it.
// Which of the two is meant depends on where the word ends up: 007 is a number to YAML, but as
// a target it is a minion other than 7. No literal is left in a Call, so the ACL judges the very
// value that is run.
type literal struct {
	text  string
	value Value
}

var (
	// idNames are the fields and keywords by which Salt and its functions take minions.
	idNames = []string{"tgt", "mid", "id_", "minion", "minion_id"}
	// plainNumber matches the numbers that Python prints as they were written, unlike 007, 0x1f or 1.10.
	plainNumber = onFirstUse(`^\s*(0|-?[1-9][0-9]*|-?(0|[1-9][0-9]*)\.(0|[0-9]*[1-9]))\s*$`)
)

// resolveKeyword resolves the value of a field or a keyword argument.
func resolveKeyword(client Client, name string, value Value) Value {
	// On a master, "match" selects keys. A minion's functions use that name for other things.
	if slices.Contains(idNames, name) || name == "match" && client != Local {
		return asIDs(value)
	}
	return asArgument(value)
}

// asIDs resolves what names minions: each word and number is the text that was written.
func asIDs(value Value) Value {
	switch value := value.(type) {
	case literal:
		return value.text
	case json.Number:
		return value.String()
	default:
		return withMembers(value, asIDs)
	}
}

// asArgument resolves an argument that may or may not name minions, since we do not know the
// signatures of Salt's functions. It is read as Salt would, unless that respells a number.
func asArgument(value Value) Value {
	switch value := value.(type) {
	case literal:
		if _, isNumber := value.value.(json.Number); isNumber && !plainNumber().MatchString(value.text) {
			return strings.TrimSpace(value.text)
		}
	case []Value:
		return withMembers(value, asArgument)
	}
	return asData(value)
}

// asData resolves what is read just as Salt would, such as the inside of a pillar.
func asData(value Value) Value {
	if word, ok := value.(literal); ok {
		return word.value
	}
	return withMembers(value, asData)
}

// withMembers returns a copy of a list or a map with each member resolved, and any other value as it is.
func withMembers(value Value, resolve func(Value) Value) Value {
	switch value := value.(type) {
	case []Value:
		items := make([]Value, len(value))
		for i, item := range value {
			items[i] = resolve(item)
		}
		return items
	case map[string]Value:
		fields := make(map[string]Value, len(value))
		for name, field := range value {
			fields[name] = resolve(field)
		}
		return fields
	default:
		return value
	}
}
