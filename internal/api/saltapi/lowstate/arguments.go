package lowstate

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	keywordFlag   = "__kwarg__"
	maxScalarWord = 4096
)

var (
	// keywordWord takes all that Salt's KWARG_REGEX does, also with a later Unicode than ours.
	keywordWord = onFirstUse(`^([\p{L}\p{Nl}\p{No}\p{Cn}_][\p{L}\p{N}\p{Cn}_.-]*)=([^=\n].*|)\n?$`)
	// verbatimWord is a jid, or a word that YAML would turn into something that nobody meant.
	verbatimWord = onFirstUse(`^\s*(|---|\.\.\.|\||!|\d{20})\s*$|[\t\r\n]`)
)

// typeWord reads a word as Salt's command line does: as YAML, if that gives what it looks like.
// If the account refuses, the word stays text, and the caller must ask for the account's error.
func typeWord(value Value, account *Account) Value {
	word, ok := value.(string)
	if !ok || verbatimWord().MatchString(word) {
		return value
	}
	// Only lists, maps and quoted text are this long and yet mean something else.
	if len(word) > maxScalarWord && !strings.ContainsAny(word[:1], `{["'`) {
		return word
	}
	if word == "None" {
		return literal{word, nil}
	}
	typed, err := parseYAML(word, account)
	meant := asData(typed)
	switch meant.(type) {
	case map[string]Value:
		ok = strings.HasPrefix(word, "{")
	case []Value:
		ok = strings.HasPrefix(word, "[")
	case string, nil:
		ok = !strings.Contains(word, "#")
	}
	switch {
	case err != nil || !ok || meant == value:
		return word
	case strings.ContainsAny(word[:1], `{["'`):
		return typed
	default:
		return literal{word, meant}
	}
}

// newFunction sorts arguments as Salt would. Of two values for a keyword, the later wins.
func newFunction(account *Account, client Client, name Value, args []Value, keywords ...map[string]Value) (Function, error) {
	text, _ := name.(string)
	if !functionName().MatchString(text) {
		return Function{}, errkind.Invalid.Errorf(`"fun" must name a function as MODULE.NAME, such as test.ping or key.list_all`)
	}
	f := Function{Name: text, Args: []Value{}, Kwargs: map[string]Value{}}
	for _, arg := range args {
		if f.takeKeywords(arg, account) {
			continue
		}
		// Salt reads a runner's words as YAML, and then looks for keywords once more.
		if client == Runner {
			if arg = typeWord(arg, account); f.takeKeywords(arg, account) {
				continue
			}
		}
		f.Args = append(f.Args, arg)
	}
	for _, more := range keywords {
		maps.Copy(f.Kwargs, more)
	}
	delete(f.Kwargs, keywordFlag)
	for i, arg := range f.Args {
		// The wheel's key functions take their ids first.
		if i == 0 && client == Wheel && strings.HasPrefix(f.Name, KeyModule) {
			arg = asIDs(arg)
		}
		f.Args[i] = asArgument(arg)
	}
	for keyword, value := range f.Kwargs {
		if strings.HasPrefix(keyword, "__") {
			return Function{}, errkind.Invalid.Errorf("the argument %.40q is Salt's own; leave out names that start with __", keyword)
		}
		f.Kwargs[keyword] = resolveKeyword(client, keyword, value)
	}
	return f, nil
}

// takeKeywords reports whether arg stands for keywords, and adds them.
func (f *Function) takeKeywords(arg Value, account *Account) bool {
	switch arg := arg.(type) {
	case literal:
		return f.takeKeywords(arg.value, account)
	case string:
		if part := keywordWord().FindStringSubmatch(arg); part != nil {
			f.Kwargs[part[1]] = typeWord(part[2], account)
			return true
		}
	case map[string]Value:
		flagged := asData(arg[keywordFlag]) == true
		delete(arg, keywordFlag)
		if flagged {
			maps.Copy(f.Kwargs, arg)
		}
		return flagged
	}
	return false
}

// Text returns a string, or a number as it was written.
func Text(value Value) (text string, ok bool) {
	if number, ok := value.(json.Number); ok {
		return number.String(), true
	}
	text, ok = value.(string)
	return text, ok
}

// Texts is Text for one value or a list of them.
func Texts(value Value) ([]string, bool) {
	items := asList(value)
	texts := make([]string, len(items))
	for i, item := range items {
		var ok bool
		if texts[i], ok = Text(item); !ok {
			return nil, false
		}
	}
	return texts, value != nil
}

// Values returns ids as a list that a call or a reply can hold.
func Values(ids []string) []Value {
	values := make([]Value, len(ids))
	for i, id := range ids {
		values[i] = id
	}
	return values
}

// Flag reads a truth value, which forms and pepper send as text. An absent one is false.
func Flag(name string, value Value) (bool, error) {
	if flag, ok := value.(bool); ok || value == nil {
		return flag, nil
	}
	text, _ := Text(value)
	switch strings.ToLower(text) {
	case "true", "yes", "on", "1":
		return true, nil
	case "false", "no", "off", "0":
		return false, nil
	default:
		return false, errkind.Invalid.Errorf("%q must be true or false", name)
	}
}

// asList takes null for no items, and any other single value for one.
func asList(value Value) []Value {
	if list, ok := value.([]Value); ok || asData(value) == nil {
		return list
	}
	return []Value{value}
}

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
		return WithMembers(value, asIDs)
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
		return WithMembers(value, asArgument)
	}
	return asData(value)
}

// asData resolves what is read just as Salt would, such as the inside of a pillar.
func asData(value Value) Value {
	if word, ok := value.(literal); ok {
		return word.value
	}
	return WithMembers(value, asData)
}

// WithMembers returns a copy of a list or a map with each member resolved, and any other value as it is.
func WithMembers(value Value, resolve func(Value) Value) Value {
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
