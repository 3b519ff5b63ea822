// Package saltmove moves Salt keys between masters' directories and a running authority.
//
// [Import] only reads the masters' pki_dirs. It sends the authority all that they hold
// under each minion id, in batches, and the authority merges that with what it has and
// reports where they disagree. The key that signs the masters' keys goes first, so
// that a doubt about it stops the import before anything has changed.
//
// [Export] writes a pki_dir that a stock master reads. It holds no private key.
package saltmove
