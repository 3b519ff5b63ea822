// Package keystore holds the rules for Salt minion keys.
//
// [ParseKey] reads a key in whatever spelling a minion sent. Salt compares keys
// as text, so that text is kept and is what masters are given, while keys are
// told apart by their identity, a hash of the key itself.
//
// [Claims] are the keys offered under one minion id. Its methods are the
// decisions, as pure functions: the caller stores the result.
//
// [PKIDir] reads and writes the key directories of a stock salt-master.
//
// [Claims.Merge] brings what such masters hold into an id's claims.
//
// [SignMaster] and [VerifyMaster] make and check the signature on a master's own key.
package keystore
