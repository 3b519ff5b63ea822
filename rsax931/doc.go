// Package rsax931 makes and opens RSA signatures with ANSI X9.31 padding, as
// Salt does through OpenSSL.
//
// The message is not hashed and no hash identifier is added: it travels inside
// the signature, and [Recover] returns it. To verify a signature, compare what
// Recover returns with the message that you expect. The scheme is here for
// Salt's sake; new protocols should use [rsa.SignPSS].
package rsax931
