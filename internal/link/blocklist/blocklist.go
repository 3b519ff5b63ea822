package blocklist

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

const suffix = ".block"

// path goes by a digest, since a name may be too long for a file's, and a disk may not tell letter case.
func path(dir datadir.Dir, name string) string {
	return filepath.Join(string(dir), fmt.Sprintf("%x%s", sha256.Sum256([]byte(name)), suffix))
}

// Add returns once the block is on disk. If we are root, the file is that of the frontend's user.
func Add(dir datadir.Dir, name string) (err error) {
	file := durable.File{Path: path(dir, name), Data: []byte(name), Mode: 0o600}
	if os.Geteuid() == 0 {
		if file.Owner, err = durable.OwnerOf(string(dir)); err != nil {
			return err
		}
	}
	return file.Write()
}

// Remove succeeds for a name that is not blocked.
func Remove(dir datadir.Dir, name string) error {
	if err := os.Remove(path(dir, name)); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return durable.SyncDir(string(dir))
}

// Names returns those that are blocked, in order. It fails if it cannot tell all of them.
func Names(dir datadir.Dir) (names []string, err error) {
	entries, err := os.ReadDir(string(dir))
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		file := filepath.Join(string(dir), entry.Name())
		if filepath.Ext(file) != suffix {
			continue
		}
		switch name, err := textfile.ReadRegular(file); {
		case errors.Is(err, fs.ErrNotExist):
		case err != nil:
			return nil, err
		case path(dir, string(name)) != file:
			return nil, fmt.Errorf("%s is damaged", file)
		default:
			names = append(names, string(name))
		}
	}
	slices.Sort(names)
	return names, nil
}
