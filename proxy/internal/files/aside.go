package files

import (
	"bytes"
	"os"
	"path/filepath"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// AsideName is the folder, in an ssldir or a pki_dir, that holds what was set aside there.
const AsideName = "fleetpki-set-aside"

// Aside keeps the files that were in a mirror's way, each in a folder of its own, where Puppet and Salt do not look.
type Aside struct {
	dir string
	// owner is nil for this process's user.
	owner *durable.Owner
}

// AsideIn returns the place for one section of the files of dir. The section may be empty.
func AsideIn(dir, section string, owner *durable.Owner) Aside {
	return Aside{filepath.Join(dir, AsideName, section), owner}
}

// Move takes an entry of any type away, and returns its new path. If there is none, the error matches fs.ErrNotExist.
func (a Aside) Move(path string) (string, error) {
	if err := durable.MkdirAll(a.dir, 0o700, a.owner); err != nil {
		return "", err
	}
	return durable.SetAside(path, a.dir)
}

// Copy keeps the text of a file that a running server must never find missing, and returns the copy's path.
// Repeats share one copy, so that a program which keeps writing the text back cannot fill the disk.
func (a Aside) Copy(path string, text []byte) (string, error) {
	if err := durable.MkdirAll(a.dir, 0o700, a.owner); err != nil {
		return "", err
	}
	name := filepath.Base(path)
	folders, _ := os.ReadDir(a.dir) // At worst, the text is kept twice.
	for _, folder := range folders {
		if kept := filepath.Join(a.dir, folder.Name(), name); folder.IsDir() && Holds(kept, text) {
			return kept, nil
		}
	}
	staged := durable.File{Path: filepath.Join(a.dir, name), Data: text, Mode: 0o600, Owner: a.owner}
	if err := staged.Write(); err != nil {
		return "", err
	}
	return durable.SetAside(staged.Path, a.dir)
}

// Holds reports whether path is a regular file with this text.
func Holds(path string, text []byte) bool {
	if info, err := os.Lstat(path); err != nil || !info.Mode().IsRegular() || info.Size() != int64(len(text)) {
		return false
	}
	held, err := textfile.ReadRegular(path)
	return err == nil && bytes.Equal(held, text)
}
