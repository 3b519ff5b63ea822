package textfile

import (
	"crypto/sha256"
	"io/fs"
	"os"
	"sync"
	"time"
)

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
