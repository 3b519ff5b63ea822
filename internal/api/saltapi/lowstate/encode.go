package lowstate

import (
	"encoding/json"
	"maps"
	"strconv"
	"strings"
)

// Encode returns the lowstate that makes Salt run exactly this call.
func (c Call) Encode() map[string]Value {
	low := map[string]Value{"client": c.clientName()}
	if c.Compound {
		var names, args []Value
		for _, f := range c.Functions {
			names, args = append(names, f.Name), append(args, f.inOneList())
		}
		low["fun"], low["arg"] = names, args
	} else {
		f := c.Functions[0]
		keywords := map[string]Value{}
		maps.Copy(keywords, f.Kwargs)
		// The wheel heeds "arg" and "kwarg" only if it is given both.
		low["fun"], low["arg"], low["kwarg"] = f.Name, c.encodeArgs(f.Args), keywords
	}
	if c.Client == Local {
		low["tgt"], low["tgt_type"] = c.encodeTarget(), c.TargetType
	}
	if c.Batch != "" {
		low["batch"] = c.Batch
	}
	// Elsewhere Salt would take these two for arguments.
	if c.Client == Local || c.Client == Runner && !c.Async {
		if c.Timeout > 0 {
			low["timeout"] = json.Number(strconv.FormatFloat(c.Timeout, 'f', -1, 64))
		}
		if c.FullReturn {
			low["full_return"] = true
		}
	}
	return low
}

func (c Call) clientName() string {
	switch {
	case c.Batch != "":
		return batchClient
	case c.Async:
		return string(c.Client) + asyncSuffix
	default:
		return string(c.Client)
	}
}

func (c Call) encodeTarget() Value {
	if c.TargetType != listTarget {
		return c.Target
	}
	ids := make([]Value, len(c.IDs))
	for i, id := range c.IDs {
		ids[i] = id
	}
	return ids
}

// encodeArgs quotes a runner's words, which Salt reads as YAML unless they hold a #.
func (c Call) encodeArgs(args []Value) []Value {
	encoded := append([]Value{}, args...)
	for i, arg := range args {
		if word, ok := arg.(string); ok && c.Client == Runner {
			encoded[i] = strings.ReplaceAll(strconv.QuoteToASCII(word), "#", `\x23`)
		}
	}
	return encoded
}

func (f Function) inOneList() []Value {
	args := append([]Value{}, f.Args...)
	if len(f.Kwargs) == 0 {
		return args
	}
	keywords := maps.Clone(f.Kwargs)
	keywords[keywordMark] = true
	return append(args, keywords)
}
