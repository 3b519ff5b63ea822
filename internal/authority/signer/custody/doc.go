// Package custody alone knows how an authority's signing keys are stored.
//
// Each key has a file in the keys directory, which holds the key, the key under a
// passphrase, or the name of an object in a PKCS#11 token. That directory describes
// itself, so [Open] asks only for the [Secrets] that it needs, and a copy of its files
// (an [Archive]) is a backup of all that can have one. The root's key is kept apart,
// since serving does not need it.
//
// A change of passphrase is staged in a subdirectory and takes effect by one rename, so a
// crash leaves all keys under the old passphrase or all under the new. A PKCS#11 token
// that fails is logged in to again, but never with a PIN that it has refused.
package custody
