package backup

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"

	"filippo.io/age"
	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/store"
)

// maxWorkFactor keeps a file from demanding more than 1 GiB of memory.
const maxWorkFactor = 20

var (
	errForeign    = errors.New("it is not a fleetpki backup; if it is compressed, unpack it first")
	errDamaged    = errors.New("the backup is damaged")
	errPassphrase = errors.New("the passphrase is not the one that this backup was made with")
)

func damaged(how string) error { return fmt.Errorf("%w: %s; use another copy", errDamaged, how) }

// Contents is what a sound backup holds besides the store.
type Contents struct {
	Header *pb.BackupHeader
	// Checksum tells this file from every other.
	Checksum []byte

	sealed, digest []byte
}

// Read reads a backup to its end, and passes the store to load a page at a time.
// What load was given counts only if Read succeeds.
func Read(from io.Reader, load func([]*pb.StoreEntry) error) (*Contents, error) {
	raw, sum := bufio.NewReader(from), sha256.New()
	line, err := readVersion(raw)
	if err != nil {
		return nil, err
	}
	sum.Write(line)
	c, r := &Contents{}, io.TeeReader(raw, sum)
	var lastKey []byte
	for {
		digest := sum.Sum(nil)
		frame, err := readFrame(r)
		switch {
		case err != nil:
			return nil, err
		case (c.Header == nil) != (frame.GetHeader() != nil) || c.HasKeys() && frame != nil:
			return nil, damaged("its parts are out of order")
		case frame == nil:
			c.Checksum = sum.Sum(nil)
			return c, checkEnd(raw, c.Checksum)
		case c.Header == nil:
			c.Header = frame.GetHeader()
		case len(frame.GetSealedKeys()) > 0:
			c.sealed, c.digest = frame.GetSealedKeys(), digest
		default:
			for _, entry := range frame.GetEntries() {
				if bytes.Compare(entry.GetKey(), lastKey) <= 0 || len(entry.GetKey()) > store.MaxKeySize || len(entry.GetValue()) == 0 {
					return nil, damaged("it holds a record that no store can")
				}
				lastKey = entry.GetKey()
			}
			if err := load(frame.GetEntries()); err != nil {
				return nil, err
			}
		}
	}
}

func readVersion(r *bufio.Reader) ([]byte, error) {
	line, err := r.ReadSlice('\n')
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, bufio.ErrBufferFull) {
		return nil, err
	}
	switch found, ours := strings.CutPrefix(string(line), magic); {
	case !ours:
		return nil, errForeign
	case found == version+"\r\n":
		return nil, damaged("its line endings were converted, as by a transfer in text mode")
	case err != nil:
		return nil, damaged("its first line has no end")
	case found != version+"\n":
		return nil, fmt.Errorf("it has format %.20q and this fleetpki reads format %s; run the release that wrote it, or a later one", strings.TrimSpace(found), version)
	}
	return line, nil
}

// readFrame returns nil after the last.
func readFrame(r io.Reader) (*pb.BackupFrame, error) {
	length, err := readExactly(r, 4)
	if err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(length)
	if size == 0 {
		return nil, nil
	}
	if size > maxFrame {
		return nil, damaged("a part of it is too long")
	}
	data, err := readExactly(r, int64(size))
	if err != nil {
		return nil, err
	}
	frame := &pb.BackupFrame{}
	if proto.Unmarshal(data, frame) != nil {
		return nil, damaged("a part of it cannot be decoded")
	}
	return frame, nil
}

// readExactly takes memory only for bytes that are there.
func readExactly(r io.Reader, size int64) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, size))
	if err == nil && int64(len(data)) < size {
		err = damaged("it is cut short")
	}
	return data, err
}

func checkEnd(r *bufio.Reader, want []byte) error {
	stored, err := readExactly(r, sha256.Size)
	if err != nil {
		return err
	}
	if !bytes.Equal(stored, want) {
		return damaged("it does not match its checksum")
	}
	if _, err = r.ReadByte(); err == nil {
		return damaged("something follows its end")
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// HasKeys is false for a backup whose keys were left out.
func (c *Contents) HasKeys() bool { return c.sealed != nil }

// Keys returns the key files. It also proves that the rest of the backup was
// written by someone who knew the passphrase.
func (c *Contents) Keys(passphrase string) (map[string][]byte, error) {
	identity, err := age.NewScryptIdentity(passphrase)
	if err != nil {
		return nil, errPassphrase
	}
	identity.SetMaxWorkFactor(maxWorkFactor)
	r, err := age.Decrypt(bytes.NewReader(c.sealed), identity)
	if _, wrong := errors.AsType[*age.NoIdentityMatchError](err); wrong {
		return nil, errPassphrase
	}
	var plain []byte
	if err == nil {
		plain, err = io.ReadAll(r)
	}
	keys := &pb.BackupKeys{}
	if err != nil || proto.Unmarshal(plain, keys) != nil {
		return nil, damaged("its keys cannot be decrypted")
	}
	if !bytes.Equal(keys.GetDigest(), c.digest) {
		return nil, damaged("it was altered after its keys were encrypted")
	}
	return keys.GetFiles(), nil
}
