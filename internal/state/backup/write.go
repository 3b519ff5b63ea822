package backup

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"filippo.io/age"
	"github.com/gofrs/flock"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
)

// Take has an authority dump its store, and replaces path with the backup once
// that is whole and on disk.
func Take(ctx context.Context, from pb.BackupServiceClient, path string, o Options) (*pb.BackupHeader, error) {
	if err := checkReplaceable(path); err != nil {
		return nil, err
	}
	staged, release, err := stage(filepath.Dir(path))
	if err != nil {
		return nil, fmt.Errorf("cannot write %q: %w; name a file in a directory that this user may write to", path, errors.Unwrap(err))
	}
	defer release()
	header, err := receive(ctx, from, staged, o)
	if err = errors.Join(err, staged.Chmod(0o600), staged.Sync(), staged.Close()); err == nil {
		err = os.Rename(staged.Name(), path)
	}
	if err != nil {
		return nil, errors.Join(err, os.Remove(staged.Name()))
	}
	return header, durable.SyncDir(filepath.Dir(path))
}

// checkReplaceable lets a backup take the place of an empty file or an earlier backup.
func checkReplaceable(path string) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return fmt.Errorf("%q is a directory, a link or a device; name a plain file", path)
	case info.Size() == 0:
		return nil
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if start, _ := bufio.NewReader(file).Peek(len(magic)); string(start) != magic {
		return fmt.Errorf("%q exists and is not a backup, so it was left alone; name another file", path)
	}
	return nil
}

func receive(ctx context.Context, from pb.BackupServiceClient, to io.Writer, o Options) (*pb.BackupHeader, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := from.Dump(ctx, &pb.DumpRequest{}, grpc.MaxCallRecvMsgSize(maxFrame))
	if err != nil {
		return nil, err
	}
	page, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	header := page.GetHeader()
	w, err := newWriter(to, header, o)
	for err == nil {
		if err = w.add(page.GetEntries()); err == nil {
			page, err = stream.Recv()
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	var keys map[string][]byte
	if o.Keys != nil {
		if keys, err = o.Keys(header); err != nil {
			return nil, err
		}
	}
	return header, w.finish(keys)
}

const (
	// stagePattern names the file that a backup is written to until it is whole.
	stagePattern = ".fleetpki-backup-*.tmp"
	// unlockedPattern also matches files whose writers take no lock, so those count as left behind only at unlockedAge.
	unlockedPattern, unlockedAge = ".fleetpki-*.tmp", 24 * time.Hour
)

// locksOpenFiles is false on Windows, where a lock would shut out the writer too, and an open file cannot be removed anyway.
const locksOpenFiles = runtime.GOOS != "windows"

// stage creates the file for a backup in dir, after removing those of backups that were killed.
// The file is locked until release, which is how other backups know that its writer lives.
func stage(dir string) (staged *os.File, release func(), err error) {
	removeAbandoned(dir)
	for {
		if staged, err = os.CreateTemp(dir, stagePattern); err != nil {
			return nil, nil, err
		}
		lock := lockOf(staged.Name())
		// Where locks do not work, nobody else gets one either, and so nobody removes the file.
		if locksOpenFiles {
			_ = lock.Lock()
		}
		if _, err := os.Lstat(staged.Name()); err == nil {
			return staged, func() { _ = lock.Close() }, nil
		}
		// Another backup took the file for abandoned in the moment before it was locked.
		_, _ = staged.Close(), lock.Close()
	}
}

func lockOf(path string) *flock.Flock { return flock.New(path, flock.SetFlag(os.O_RDWR)) }

// removeAbandoned ignores failures, since another user's litter is no reason to go without a backup.
func removeAbandoned(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if temporary, _ := filepath.Match(unlockedPattern, entry.Name()); !temporary || !entry.Type().IsRegular() {
			continue
		}
		ours, _ := filepath.Match(stagePattern, entry.Name())
		if info, err := entry.Info(); err != nil || !ours && time.Since(info.ModTime()) < unlockedAge {
			continue
		}
		lock := lockOf(filepath.Join(dir, entry.Name()))
		if !locksOpenFiles {
			_ = os.Remove(lock.Path())
		} else if free, _ := lock.TryLock(); free {
			_, _ = os.Remove(lock.Path()), lock.Close()
		}
	}
}

const (
	magic           = "fleetpki backup "
	clearFormat     = "1"
	encryptedFormat = "2"
	// WorkFactor is what age recommends: about a second and 256 MiB for each guess at a passphrase.
	WorkFactor = 18
	// maxFrame is enough for the CRLs of a million revocations, which are one value in a store of format 1.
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
