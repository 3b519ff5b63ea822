// Package backup writes and reads backup files.
//
// A file is a line with its format version, a series of frames, a length of
// zero, and the SHA-256 of all before it. A frame is a BackupFrame after its
// length in four big-endian bytes. The header comes first, then the store in key
// order, and last the keys, if there are any.
//
// In format 2, all that follows the first line is one age file under a
// passphrase, which so hides and vouches for every byte. Format 1 is in the clear,
// and is written only without a passphrase and without keys. Earlier releases
// added the keys to it, encrypted together with a digest of the rest.
package backup
