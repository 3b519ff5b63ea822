// Package backup writes and reads backup files.
//
// A file is a line with its format version, a series of frames, a length of
// zero, and the SHA-256 of all before it. A frame is a BackupFrame after its
// length in four big-endian bytes. The header comes first, then the store in key
// order, and last the keys, if there are any.
package backup

import (
	"bufio"
	"bytes"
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
	magic   = "fleetpki backup "
	version = "1"
	// maxFrame leaves room for the CRLs of a million revocations, which are one value.
	maxFrame = 64 << 20
)

// Keys are the key files of a backup, and how to encrypt them.
type Keys struct {
	Files      map[string][]byte
	Passphrase string
	// WorkFactor is scrypt's, as a power of two. Zero means age's default.
	WorkFactor int
}

// writer writes one backup. It is whole only after finish.
type writer struct {
	to  *bufio.Writer // keeps the first error for Flush
	sum hash.Hash
}

// newWriter starts a backup.
func newWriter(to io.Writer, header *pb.BackupHeader) (*writer, error) {
	w := &writer{to: bufio.NewWriter(to), sum: sha256.New()}
	return w, errors.Join(w.write([]byte(magic+version+"\n")), w.frame(&pb.BackupFrame{Header: header}))
}

// add writes the next entries of the store.
func (w *writer) add(entries []*pb.StoreEntry) error {
	if len(entries) == 0 {
		return nil
	}
	return w.frame(&pb.BackupFrame{Entries: entries})
}

// finish ends the backup, with keys unless they are nil.
func (w *writer) finish(keys *Keys) error {
	if keys != nil {
		sealed, err := keys.seal(w.sum.Sum(nil))
		if err != nil {
			return fmt.Errorf("encrypt the keys: %w", err)
		}
		if err := w.frame(&pb.BackupFrame{SealedKeys: sealed}); err != nil {
			return err
		}
	}
	if err := w.write(make([]byte, 4)); err != nil {
		return err
	}
	if err := w.write(w.sum.Sum(nil)); err != nil {
		return err
	}
	return w.to.Flush()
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

func (k *Keys) seal(digest []byte) ([]byte, error) {
	plain, err := proto.Marshal(&pb.BackupKeys{Digest: digest, Files: k.Files})
	if err != nil {
		return nil, err
	}
	recipient, err := age.NewScryptRecipient(k.Passphrase)
	if err != nil {
		return nil, err
	}
	if k.WorkFactor != 0 {
		recipient.SetWorkFactor(k.WorkFactor)
	}
	var sealed bytes.Buffer
	w, err := age.Encrypt(&sealed, recipient)
	if err != nil {
		return nil, err
	}
	_, err = w.Write(plain)
	err = errors.Join(err, w.Close())
	return sealed.Bytes(), err
}
