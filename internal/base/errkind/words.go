package errkind

// Puppet's API has one status and no code for every refusal. So these words are part of
// the protocol between `bootstrap` and a server of any release, and never change.
const (
	// RepeatWords are in the refusal of a request whose key already waits or is certified.
	RepeatWords = "the same key has asked before"
	// TokenWords begin the refusal of a host's token.
	TokenWords = "the token"
)
