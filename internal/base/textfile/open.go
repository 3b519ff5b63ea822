package textfile

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"sync"
	"syscall"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// pipeWait is how long a named pipe has to deliver its content.
const pipeWait = 5 * time.Second

// inherited matches the path of a pipe that a shell has connected to a running command.
var inherited = regexp.MustCompile(`^/(dev/stdin$|dev/fd/|proc/)`)

// open does not wait, as os.Open does, for somebody to open the other end of a named pipe.
func open(path string) (*os.File, fs.FileMode, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, 0, readError(path, err)
	}
	info, err := file.Stat()
	if err != nil {
		return nil, 0, errors.Join(readError(path, err), file.Close())
	}
	if info.IsDir() {
		return nil, 0, errors.Join(errkind.WithFix("name a file", "%q is a directory", path), file.Close())
	}
	return file, info.Mode(), nil
}

// Open opens a regular file, and refuses anything else at once.
func Open(path string) (*os.File, error) {
	file, mode, err := open(path)
	if err == nil && !mode.IsRegular() {
		_ = file.Close()
		return nil, errkind.WithFix("put a file in its place", "%q is a pipe or a device, not a regular file", path)
	}
	return file, err
}

// ReadRegular returns the bytes of a regular file, and refuses anything else at once.
func ReadRegular(path string) ([]byte, error) {
	file, err := Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}

// ReadBytes returns the bytes of path, or an error as soon as it has seen more than
// limit. Pipes work, so that a secret can come from /dev/stdin or a shell's process
// substitution. A named pipe may have nobody behind it, and so gets only a few seconds.
func ReadBytes(path string, limit int64) ([]byte, error) { return readWithin(pipeWait, path, limit) }

func readWithin(wait time.Duration, path string, limit int64) ([]byte, error) {
	file, mode, err := open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var from io.Reader = file
	if mode&fs.ModeNamedPipe != 0 && !inherited.MatchString(path) {
		pipe := &namedPipe{file: file, deadline: time.Now().Add(wait)}
		_ = file.SetReadDeadline(pipe.deadline) // A system that has no deadlines for pipes gives EAGAIN instead of waiting.
		from = pipe
	}
	return readAll(from, path, limit)
}

func readAll(from io.Reader, name string, limit int64) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(from, limit+1))
	if err != nil {
		return nil, readError(name, err)
	}
	if int64(len(data)) > limit {
		return nil, errkind.WithFix("check that it is the right file", "%q is larger than %d bytes", name, limit)
	}
	return data, nil
}

// namedPipe waits for a writer until its deadline. A pipe that has none yet reads as if it had ended.
type namedPipe struct {
	file     *os.File
	deadline time.Time
	begun    bool
}

func (p *namedPipe) Read(into []byte) (int, error) {
	for ; time.Now().Before(p.deadline); time.Sleep(10 * time.Millisecond) {
		n, err := p.file.Read(into)
		p.begun = p.begun || n > 0
		if early := errors.Is(err, io.EOF) && !p.begun; !early && !errors.Is(err, syscall.EAGAIN) {
			return n, err
		}
	}
	return 0, os.ErrDeadlineExceeded
}

func readError(path string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return errkind.WithFix("check the path", "cannot read %q: %w", path, err)
	case errors.Is(err, fs.ErrPermission):
		return errkind.WithFix("run as a user who may read it", "cannot read %q: %w", path, err)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return errkind.WithFix("put a file in its place", "%q is a named pipe, and nothing filled it within %s", path, pipeWait)
	default:
		return fmt.Errorf("cannot read %q: %w", path, err)
	}
}

const (
	// clockTick is more than the step of a kernel's file times. Two writes within it may get the same time.
	clockTick = 50 * time.Millisecond
	// trustFor bounds how long an edit can hide by keeping the file's size and time.
	trustFor = time.Second
)

// Cache holds what was parsed from a file that may change at any time, so that a
// long file is not read for each request. The zero value is ready, and safe for concurrent use.
type Cache[T any] struct {
	mu     sync.Mutex
	info   fs.FileInfo
	readAt time.Time
	digest [sha256.Size]byte
	parsed T
}

// Load returns what parse makes of the bytes of the file at path. The caller has just got info from [os.Stat].
func (c *Cache[T]) Load(path string, info fs.FileInfo, limit int64, parse func([]byte) T) (T, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isCurrent(info) {
		return c.parsed, nil
	}
	now := time.Now()
	text, err := ReadBytes(path, limit)
	if err != nil {
		var none T
		return none, err
	}
	if digest := sha256.Sum256(text); digest != c.digest {
		c.digest, c.parsed = digest, parse(text)
	}
	c.info, c.readAt = info, now
	return c.parsed, nil
}

func (c *Cache[T]) isCurrent(info fs.FileInfo) bool {
	return c.info != nil && os.SameFile(c.info, info) &&
		c.info.Size() == info.Size() && c.info.Mode() == info.Mode() && c.info.ModTime().Equal(info.ModTime()) &&
		c.readAt.Sub(info.ModTime()).Abs() > clockTick && time.Since(c.readAt) < trustFor
}
