package lowstate

import (
	"cmp"
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// Client is the family of a call, which decides the rules that apply to it.
type Client string

// The families of calls.
const (
	Local  Client = "local"
	Runner Client = "runner"
	Wheel  Client = "wheel"
)

// KeyModule starts the names of the wheel's functions for minion keys.
const KeyModule = "key."

// Value is a JSON value: nil, bool, json.Number, string, []Value or map[string]Value.
type Value = any

// Call is one function call. It holds no credentials.
type Call struct {
	Client Client
	Async  bool
	// Functions has one name, unless this is a compound local call.
	Functions []Function
	// Compound means that "fun" was a list, so that results come back by function.
	Compound bool

	// Target and TargetType are for local calls. A target of type "list" is in IDs instead.
	Target, TargetType string
	IDs                []string
	// Batch, such as "10" or "25%", makes a local call a local_batch.
	Batch string
	// Timeout is in seconds; zero means the default.
	Timeout    float64
	FullReturn bool
}

// Function is a name with exactly the arguments that the function will receive:
// "k=v" words and __kwarg__ maps have been moved from Args to Kwargs.
type Function struct {
	Name   string
	Args   []Value
	Kwargs map[string]Value
}

const (
	batchClient  = "local_batch"
	asyncSuffix  = "_async"
	defaultBatch = "10%"
	listTarget   = "list"
	maxTimeout   = 24 * 60 * 60
)

// onFirstUse puts off compiling a pattern. Compiled at the start, those here would add
// a third to the CPU time of a short command such as `fleetpki --version`.
func onFirstUse(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

var (
	functionName = onFirstUse(`^[\w-]{1,128}(\.[\w-]{1,128}){1,4}$`)
	batchSize    = onFirstUse(`^[1-9][0-9]{0,8}%?$`)
	targetTypes  = []string{
		"compound", "compound_pillar_exact", "glob", "grain", "grain_pcre", "ipcidr", listTarget,
		"nodegroup", "pcre", "pillar", "pillar_exact", "pillar_pcre", "range",
	}
	// envelope lists the fields that are never arguments of a runner or wheel function.
	envelope = []string{"client", "fun", "arg", "kwarg", "full_return", "username", "password", "eauth", "token"}
)

// Clients returns the values that the field "client" may have.
func Clients() []string {
	return []string{"local", "local_async", batchClient, "runner", "runner_async", "wheel", "wheel_async"}
}

// Text returns a field that is a string or a number, or else "".
func (f Fields) Text(name string) string {
	text, _ := Text(f[name])
	return text
}

// Call returns the call that the fields ask for.
func (f Fields) Call(account *Account) (Call, error) {
	name := f.Text("client")
	if !slices.Contains(Clients(), name) {
		return Call{}, errkind.Invalid.Errorf(`"client" must be one of %s`, strings.Join(Clients(), ", "))
	}
	family, _, _ := strings.Cut(name, "_")
	call := Call{Client: Client(family), Async: strings.HasSuffix(name, asyncSuffix)}
	for _, field := range []string{"module_executors", "executor_opts"} {
		if f[field] != nil {
			return Call{}, errkind.Invalid.Errorf("%q would change how a minion runs the call, which no rule can check; leave it out", field)
		}
	}
	var err error
	if call.FullReturn, err = Flag("full_return", f["full_return"]); err != nil {
		return Call{}, err
	}
	if err := account.Charge(listCost(f["tgt"])); err != nil {
		return Call{}, err
	}
	readFunctions := func(call *Call) error { return f.readFunctions(call, account) }
	for _, read := range []func(*Call) error{f.readTimeout, readFunctions, f.readTarget, f.readBatch} {
		if err := read(&call); err != nil {
			return Call{}, err
		}
	}
	return call, account.Charge(call.matchCost())
}

// matchCost is for the patterns of a wheel function, which come first or as "match".
func (c Call) matchCost() int {
	if c.Client != Wheel {
		return 0
	}
	f := c.Functions[0]
	if len(f.Args) > 0 {
		return listCost(f.Args[0]) + listCost(f.Kwargs["match"])
	}
	return listCost(f.Kwargs["match"])
}

// timeoutIsArgument holds where Salt hands the field to the function.
func (c Call) timeoutIsArgument() bool { return c.Client == Runner && c.Async }

func (f Fields) readTimeout(call *Call) error {
	if f["timeout"] == nil || call.timeoutIsArgument() {
		return nil
	}
	seconds, err := strconv.ParseFloat(f.Text("timeout"), 64)
	if inRange := seconds >= 0 && seconds <= maxTimeout; err != nil || !inRange {
		return errkind.Invalid.Errorf(`"timeout" must be a number of seconds, at most %d`, maxTimeout)
	}
	call.Timeout = seconds
	return nil
}

func (f Fields) readFunctions(call *Call, account *Account) error {
	keywords, ok := f["kwarg"].(map[string]Value)
	if !ok && f["kwarg"] != nil {
		return errkind.Invalid.Errorf(`"kwarg" must be a map, such as {"name": "nginx"}`)
	}
	args := asList(f["arg"])
	if names, ok := f["fun"].([]Value); ok && call.Client == Local {
		if len(names) == 0 || len(keywords) > 0 || len(args) > len(names) {
			return errkind.Invalid.Errorf(`a list in "fun" takes one list in "arg" for each function, and no "kwarg"`)
		}
		return call.addCompound(names, args, account)
	}
	var loose Fields
	if call.Client != Local {
		loose = maps.Clone(f)
		maps.DeleteFunc(loose, func(name string, _ Value) bool {
			return slices.Contains(envelope, name) || name == "timeout" && !call.timeoutIsArgument()
		})
	}
	function, err := newFunction(account, call.Client, f["fun"], args, keywords, loose)
	call.Functions = []Function{function}
	return err
}

func (c *Call) addCompound(names, args []Value, account *Account) error {
	if err := account.Charge(len(names) * mapCost); err != nil {
		return err
	}
	c.Compound = true
	args = append(args, make([]Value, len(names)-len(args))...)
	for i, name := range names {
		function, err := newFunction(account, Local, name, asList(args[i]))
		if err != nil {
			return err
		}
		c.Functions = append(c.Functions, function)
	}
	return nil
}

func (f Fields) readTarget(call *Call) error {
	if call.Client != Local {
		return nil
	}
	call.TargetType = cmp.Or(f.Text("tgt_type"), f.Text("expr_form"), "glob")
	if _, isText := f["tgt_type"].(string); !isText && f["tgt_type"] != nil || !slices.Contains(targetTypes, call.TargetType) {
		return errkind.Invalid.Errorf(`"tgt_type" must be one of %s`, strings.Join(targetTypes, ", "))
	}
	target := f.Text("tgt")
	ids, isList := Texts(f["tgt"])
	switch {
	case call.TargetType != listTarget && target != "":
		call.Target = target
	case target != "":
		call.IDs = slices.DeleteFunc(strings.Split(target, ","), func(id string) bool { return id == "" })
	case call.TargetType == listTarget && isList:
		call.IDs = ids
	default:
		return errkind.Invalid.Errorf(`"tgt" must name the minions, such as "web*", or list their ids if "tgt_type" is "list"`)
	}
	return nil
}

func (f Fields) readBatch(call *Call) error {
	if f.Text("client") != batchClient {
		return nil
	}
	if call.Batch = f.Text("batch"); f["batch"] == nil {
		call.Batch = defaultBatch
	}
	if !batchSize().MatchString(call.Batch) {
		return errkind.Invalid.Errorf(`"batch" must be a number of minions or a share, such as 10 or "25%%"`)
	}
	return nil
}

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
	return Values(c.IDs)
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
	keywords[keywordFlag] = true
	return append(args, keywords)
}
