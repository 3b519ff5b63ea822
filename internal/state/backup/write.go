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

import (
	"bufio"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"io"

	"filippo.io/age"
	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

const (
	magic           = "fleetpki backup "
	clearFormat     = "1"
	encryptedFormat = "2"
	// WorkFactor is what age recommends: about a second and 256 MiB for each guess at a passphrase.
	WorkFactor = 18
	// maxFrame is enough for the CRLs of a million revocations, which are one value.
	maxFrame = 64 << 20
)

// Options say how a backup is protected, and what it holds besides the store.
type Options struct {
	// Passphrase encrypts the whole file. Only a backup without keys can do without.
	Passphrase string
	// WorkFactor is scrypt's, as a power of two. It is needed with a Passphrase.
	WorkFactor int
	// Keys, if set, returns the key files. It is called after the dump, so that
	// the key of every CA in it exists by then.
	Keys func(*pb.BackupHeader) (map[string][]byte, error)
}

// writer writes one backup. It is whole only after finish.
type writer struct {
	to  *bufio.Writer // keeps the first error for Flush
	sum hash.Hash
	// encrypter is nil for a backup in the clear.
	encrypter io.WriteCloser
}

// newWriter starts a backup.
func newWriter(to io.Writer, header *pb.BackupHeader, o Options) (*writer, error) {
	w, line := &writer{sum: sha256.New()}, magic+clearFormat+"\n"
	if o.Passphrase != "" {
		line = magic + encryptedFormat + "\n"
	}
	if _, err := io.WriteString(io.MultiWriter(to, w.sum), line); err != nil {
		return nil, err
	}
	if o.Passphrase != "" {
		recipient, err := age.NewScryptRecipient(o.Passphrase)
		if err != nil {
			return nil, err
		}
		recipient.SetWorkFactor(o.WorkFactor)
		if w.encrypter, err = age.Encrypt(to, recipient); err != nil {
			return nil, err
		}
		to = w.encrypter
	}
	w.to = bufio.NewWriter(to)
	return w, w.frame(&pb.BackupFrame{Header: header})
}

// add writes the next entries of the store.
func (w *writer) add(entries []*pb.StoreEntry) error {
	if len(entries) == 0 {
		return nil
	}
	return w.frame(&pb.BackupFrame{Entries: entries})
}

// finish ends the backup, with the key files if there are any.
func (w *writer) finish(keys map[string][]byte) error {
	if len(keys) > 0 {
		if w.encrypter == nil {
			return errors.New("a backup with keys needs a passphrase, and this one is empty")
		}
		if err := w.frame(&pb.BackupFrame{Keys: &pb.BackupKeys{Files: keys}}); err != nil {
			return err
		}
	}
	if err := w.write(make([]byte, 4)); err != nil {
		return err
	}
	if err := w.write(w.sum.Sum(nil)); err != nil {
		return err
	}
	if err := w.to.Flush(); err != nil || w.encrypter == nil {
		return err
	}
	return w.encrypter.Close()
}

func (w *writer) frame(frame *pb.BackupFrame) error {
	data, err := proto.Marshal(frame)
	if err != nil {
		return err
	}
	size := len(data)
	if size > maxFrame {
		return fmt.Errorf("a record of the store has %d bytes, and a backup holds none above %d", size, maxFrame)
	}
	return w.write(append(binary.BigEndian.AppendUint32(nil, uint32(size)), data...))
}

func (w *writer) write(data []byte) error {
	w.sum.Write(data)
	_, err := w.to.Write(data)
	return err
}
