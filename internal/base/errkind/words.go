package errkind

// Puppet's API has one status for every refusal, so clients tell these two by their words.
const (
	// RepeatWords are in the refusal of a request whose key already waits or is certified.
	RepeatWords = "the same key has asked before"
	// TokenWords begin the refusal of a host's token.
	TokenWords = "the token"
)
