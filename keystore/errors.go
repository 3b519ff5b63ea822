package keystore

import "errors"

// The kinds of error in this package, for use with [errors.Is]. The error that
// wraps one gives the cause and the fix.
var (
	// ErrInvalidID means that a minion id cannot name a key file.
	ErrInvalidID = errors.New("invalid minion id")
	// ErrInvalidKey means that a text or file is not one usable RSA public key.
	ErrInvalidKey = errors.New("invalid minion key")
	// ErrKeyChanged means that none of an id's keys has the given fingerprint.
	ErrKeyChanged = errors.New("fingerprint does not match")
	// ErrConflict means that the caller has to say which key is meant.
	ErrConflict = errors.New("conflicting keys")
	// ErrNoKey means that an id has no key in a state that the decision applies to.
	ErrNoKey = errors.New("no such key")
	// ErrTooManyKeys means that an id holds as many keys as it may.
	ErrTooManyKeys = errors.New("too many keys")
)
