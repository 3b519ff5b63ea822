package saltwire

import "errors"

// Nothing was sent. A bad id or public key matches [keystore.ErrInvalidID] or
// [keystore.ErrInvalidKey] instead.
var (
	// ErrSettings means that a [Master] cannot be used as it is.
	ErrSettings = errors.New("invalid settings for the master")
	// ErrKeyPair means that the minion could not decrypt what the master sends it.
	ErrKeyPair = errors.New("minion.pem does not match minion.pub")
)

// No decision came back. A cancelled call returns its context's error instead.
var (
	// ErrUnreachable means that no connection was made.
	ErrUnreachable = errors.New("cannot connect to the master")
	// ErrHandshake means that something listens, but is no ZeroMQ request port.
	ErrHandshake = errors.New("no ZeroMQ handshake")
	// ErrNoReply means that the master took the request and stayed silent or hung up.
	ErrNoReply = errors.New("the master did not reply")
	// ErrTooLarge means that the peer announced far more than a sign-in takes.
	ErrTooLarge = errors.New("the reply is too large")
	// ErrMalformed means that the reply does not have the form of a sign-in reply.
	ErrMalformed = errors.New("malformed reply")
	// ErrDeclined means that the master answered with a notice, such as "bad load".
	ErrDeclined = errors.New("the master declined the request")
)

// A check failed. They run in this order, and the first failure is returned.
var (
	// ErrUnsigned means that the reply has no signature, and so proves nothing.
	ErrUnsigned = errors.New("the reply is not signed")
	// ErrMasterKeyInvalid means that pub_key is no usable RSA key.
	ErrMasterKeyInvalid = errors.New("the master's key is unusable")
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
	// ErrNonce means that the reply answers another request.
	ErrNonce = errors.New("the reply does not echo the nonce")
	// ErrSessionKey means that aes does not decrypt to a session key.
	ErrSessionKey = errors.New("cannot decrypt the session key")
	// ErrSessionSignature means that the inner X9.31 signature does not verify.
	ErrSessionSignature = errors.New("the session key's signature does not verify")
	// ErrTokenMissing means that the master could not decrypt the token.
	ErrTokenMissing = errors.New("the master did not return the token")
	// ErrToken means that the token came back altered.
	ErrToken = errors.New("the master returned another token")
)
