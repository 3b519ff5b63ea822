// Package lowstate holds the one form of a salt-api call: it is read once, and
// that same form is checked against the ACL and then run.
package lowstate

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
