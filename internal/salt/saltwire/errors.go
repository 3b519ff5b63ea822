package saltwire

import "errors"

// Nothing was sent. A bad id or public key matches [keystore.ErrInvalidID] or
// [keystore.ErrInvalidKey] instead.
var (
	// errSettings means that a [Master] cannot be used as it is.
	errSettings = errors.New("invalid settings for the master")
	// errKeyPair means that the minion could not decrypt what the master sends it.
	errKeyPair = errors.New("minion.pem does not match minion.pub")
)

// No decision came back. A cancelled call returns its context's error instead.
var (
	// ErrUnreachable means that no connection was made.
	ErrUnreachable = errors.New("cannot connect to the master")
	// errHandshake means that something listens, but is no ZeroMQ request port.
	errHandshake = errors.New("no ZeroMQ handshake")
	// ErrNoReply means that the master took the request and stayed silent or hung up.
	ErrNoReply = errors.New("the master did not reply")
	// errTooLarge means that the peer announced far more than a sign-in takes.
	errTooLarge = errors.New("the reply is too large")
	// errMalformed means that the reply does not have the form of a sign-in reply.
	errMalformed = errors.New("malformed reply")
	// errDeclined means that the master answered with a notice, such as "bad load".
	errDeclined = errors.New("the master declined the request")
)

// A check failed. They run in this order, and the first failure is returned.
var (
	// errUnsigned means that the reply has no signature, and so proves nothing.
	errUnsigned = errors.New("the reply is not signed")
	// errMasterKeyInvalid means that pub_key is no usable RSA key.
	errMasterKeyInvalid = errors.New("the master's key is unusable")
	// ErrMasterSignatureMissing means that there is a SigningKey, and no pub_sig.
	ErrMasterSignatureMissing = errors.New("the master sent no signature of its key")
	// ErrMasterSignatureUnexpected means that there is a pub_sig, and no SigningKey.
	ErrMasterSignatureUnexpected = errors.New("the master signs its key, and the minion does not verify it")
	// ErrMasterSignature means that pub_sig does not verify.
	ErrMasterSignature = errors.New("the signature of the master's key does not verify")
	// ErrMasterKeyChanged means that pub_key is not the cached key.
	ErrMasterKeyChanged = errors.New("the master's key has changed")
	// ErrMasterKeyRespelled means that pub_key is the cached key, in other text.
	ErrMasterKeyRespelled = errors.New("the cached master key is spelled differently")
	// ErrHash means that the master signed the reply with the other hash.
	ErrHash = errors.New("the master answers with another hash")
	// ErrReplySignature means that the outer signature does not verify.
	ErrReplySignature = errors.New("the reply's signature does not verify")
	// errNonce means that the reply answers another request.
	errNonce = errors.New("the reply does not echo the nonce")
	// errSessionKey means that aes does not decrypt to a session key.
	errSessionKey = errors.New("cannot decrypt the session key")
	// errSessionSignature means that the inner X9.31 signature does not verify.
	errSessionSignature = errors.New("the session key's signature does not verify")
	// errTokenMissing means that the master could not decrypt the sign-in token.
	errTokenMissing = errors.New("the master did not return the token")
	// errToken means that the sign-in token came back altered.
	errToken = errors.New("the master returned another token")
)
