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
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/state/store"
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

	// Keys are the key files, unless they were left out.
	Keys map[string][]byte
	// Vouched means that whoever wrote the file knew the passphrase.
	Vouched bool
}

// Read reads a backup to its end, and passes the store to load a page at a time.
// What load was given counts only if Read succeeds. It calls passphrase once, and
// only for a file that has one.
func Read(from io.Reader, passphrase func() (string, error), load func([]*pb.StoreEntry) error) (*Contents, error) {
	raw, sum := bufio.NewReader(from), sha256.New()
	format, err := readFormat(raw)
	if err != nil {
		return nil, err
	}
	sum.Write([]byte(magic + format + "\n"))
	encrypted := format == encryptedFormat
	if encrypted {
		plain, err := decrypt(raw, passphrase)
		if err != nil {
			return nil, err
		}
		raw = bufio.NewReader(plain)
	}
	c, r := &Contents{Vouched: encrypted}, io.TeeReader(raw, sum)
	var lastKey, sealed, sealedDigest []byte
	for {
		digest := sum.Sum(nil)
		frame, err := readFrame(r)
		switch {
		case err != nil:
			return nil, err
		case (c.Header == nil) != (frame.GetHeader() != nil), frame != nil && (sealed != nil || c.Keys != nil), frame.GetKeys() != nil && !encrypted:
			return nil, damaged("its parts are out of order")
		case frame == nil:
			c.Checksum = sum.Sum(nil)
			if err := checkEnd(raw, c.Checksum); err != nil || sealed == nil {
				return c, err
			}
			return c, c.unseal(sealed, sealedDigest, passphrase)
		case c.Header == nil:
			c.Header = frame.GetHeader()
		case frame.GetKeys() != nil:
			c.Keys = frame.GetKeys().GetFiles()
		case len(frame.GetSealedKeys()) > 0:
			sealed, sealedDigest = frame.GetSealedKeys(), digest
		default:
			if lastKey, err = checkEntries(frame.GetEntries(), lastKey); err == nil {
				err = load(frame.GetEntries())
			}
			if err != nil {
				return nil, err
			}
		}
	}
}

// checkEntries returns the last key of entries, which must all sort after lastKey.
func checkEntries(entries []*pb.StoreEntry, lastKey []byte) ([]byte, error) {
	for _, entry := range entries {
		if bytes.Compare(entry.GetKey(), lastKey) <= 0 || len(entry.GetKey()) > store.MaxKeySize || len(entry.GetValue()) == 0 {
			return nil, damaged("it holds a record that no store can")
		}
		lastKey = entry.GetKey()
	}
	return lastKey, nil
}

func readFormat(r *bufio.Reader) (string, error) {
	line, err := r.ReadSlice('\n')
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, bufio.ErrBufferFull) {
		return "", err
	}
	format, ours := strings.CutPrefix(strings.TrimSuffix(string(line), "\n"), magic)
	switch {
	case !ours:
		return "", errForeign
	case err != nil:
		return "", damaged("its first line has no end")
	case strings.HasSuffix(format, "\r"):
		return "", damaged("its line endings were converted, as by a transfer in text mode")
	case format != clearFormat && format != encryptedFormat:
		return "", fmt.Errorf("it has format %.20q and this fleetpki reads formats up to %s; run the release that wrote it, or a later one", format, encryptedFormat)
	}
	return format, nil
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

// decrypt opens an age file. Its reader gives only bytes that the passphrase vouches for.
func decrypt(from io.Reader, passphrase func() (string, error)) (io.Reader, error) {
	secret, err := passphrase()
	if err != nil {
		return nil, err
	}
	var identities []age.Identity
	for _, spelling := range textfile.Spellings(secret) {
		identity, err := age.NewScryptIdentity(spelling)
		if err != nil {
			return nil, errPassphrase
		}
		identity.SetMaxWorkFactor(maxWorkFactor)
		identities = append(identities, identity)
	}
	plain, err := age.Decrypt(from, identities...)
	if _, wrong := errors.AsType[*age.NoIdentityMatchError](err); wrong {
		return nil, errPassphrase
	}
	if err != nil {
		return nil, damaged("it cannot be decrypted")
	}
	return decrypted{plain}, nil
}

// decrypted says what age's errors mean for a backup.
type decrypted struct{ from io.Reader }

func (d decrypted) Read(p []byte) (int, error) {
	n, err := d.from.Read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // Only the bare io.EOF is a sound end.
		err = damaged("it is cut short, altered or unreadable (" + err.Error() + ")")
	}
	return n, err
}

// unseal opens the keys of format 1, whose digest proves the rest of the file.
func (c *Contents) unseal(sealed, digest []byte, passphrase func() (string, error)) error {
	r, err := decrypt(bytes.NewReader(sealed), passphrase)
	if err != nil {
		return err
	}
	plain, err := io.ReadAll(r)
	keys := &pb.BackupKeys{}
	if err != nil || proto.Unmarshal(plain, keys) != nil {
		return damaged("its keys cannot be decrypted")
	}
	if !bytes.Equal(keys.GetDigest(), digest) {
		return damaged("it was altered after its keys were encrypted")
	}
	c.Keys, c.Vouched = keys.GetFiles(), true
	return nil
}
