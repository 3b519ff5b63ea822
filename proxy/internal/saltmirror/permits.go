package saltmirror

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/fleetpki/fleetpki/internal/base/durable"
)

// A file in this directory has the master admit any key under that id.
const permitDirName = "minions_autosign"

func (m *Master) permitDir() string { return filepath.Join(m.keys.Path(), permitDirName) }

// withdrawPermits sets autosign permits aside. A key that used one first is
// undone like any that was accepted locally.
func (m *Mirror) withdrawPermits() {
	master := m.opts.Master
	paths, err := master.permits()
	aside := filepath.Join(master.keys.Path(), "fleetpki-set-aside", permitDirName)
	for _, path := range paths {
		failure := durable.MkdirAll(aside, 0o700, master.owner)
		if failure == nil {
			_, failure = durable.SetAside(path, aside)
		}
		if failure == nil {
			m.drifted(filepath.Base(path), "had a permit in "+permitDirName+", which has been set aside")
		} else if !errors.Is(failure, fs.ErrNotExist) {
			err = failure
		}
	}
	if err != nil {
		err = fmt.Errorf("permits in %s may admit keys that the authority never saw: %w", master.permitDir(), err)
	}
	m.problems.Set(permitsCheck, err)
}

func (m *Master) permits() (paths []string, err error) {
	info, err := os.Lstat(m.permitDir())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	// We may be root, so nothing is moved from where a link leads.
	if !info.IsDir() {
		return []string{m.permitDir()}, nil
	}
	entries, err := os.ReadDir(m.permitDir())
	for _, entry := range entries {
		paths = append(paths, filepath.Join(m.permitDir(), entry.Name()))
	}
	return paths, err
}
