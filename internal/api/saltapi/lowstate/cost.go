package lowstate

import (
	"strings"
	"unicode/utf8"
)

// These estimate, in bytes, the memory that the parts of a body take. They include the
// copies that are made on the way to the upstream or to an event.
const (
	// ByteCost is for each byte of a body or of a repeated text.
	ByteCost = 3
	// escapeCost is for a byte that JSON writes as six.
	escapeCost = 24
	valueCost  = 96
	mapCost    = 768
	// levelCost is for each level of JSON below freeLevels. It is high, since the stack that
	// nesting takes stays with the connection.
	levelCost  = 256 << 10
	freeLevels = 64
	// yamlMarkCost is what the YAML library takes, while it parses, for one mark of punctuation.
	yamlMarkCost = 768
)

// escapesCost is what text grows by when it is written as JSON.
func escapesCost(text string) int {
	cost := 0
	for _, r := range text {
		if r < ' ' && r != '\n' && r != '\r' && r != '\t' || r == '<' || r == '>' || r == '&' || r == utf8.RuneError {
			cost += escapeCost
		}
	}
	return cost
}

// jsonCost estimates the values of a JSON text from its punctuation, without making them.
func jsonCost(text []byte) int {
	cost, depth, deepest, inString := 0, 0, 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '"':
			inString = !inString
		case inString:
			if c == '\\' {
				i++
			}
		case c == ',', c == ':':
			cost += valueCost
		case c == '[':
			cost, depth = cost+valueCost, depth+1
		case c == '{':
			cost, depth = cost+mapCost, depth+1
		case c == ']', c == '}':
			depth--
		}
		deepest = max(deepest, depth)
	}
	return cost + max(0, deepest-freeLevels)*levelCost
}

// yamlParserCost estimates the tree that the YAML library builds before we see any of it.
// Every node needs some punctuation. Only a parser could tell which is inside a text, so all counts.
func yamlParserCost(text string) int {
	marks := 0
	for i := range len(text) {
		hyphenInWord := text[i] == '-' && i+1 < len(text) && text[i+1] > ' ' && text[i+1] < utf8.RuneSelf
		if strings.IndexByte(`-,[]{}:?&*!'"#|>%`, text[i]) >= 0 && !hyphenInWord {
			marks++
		}
	}
	return marks * yamlMarkCost
}

// listCost is for a value whose texts are split at their commas, as lists of minions are.
func listCost(value Value) int {
	texts, _ := Texts(value)
	cost := 0
	for _, text := range texts {
		cost += strings.Count(text, ",") * valueCost
	}
	return cost
}
