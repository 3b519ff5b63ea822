package saltsetup

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/fleetpki/fleetpki/integrations/salt"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
)

const (
	dropInName = "fleetpki-extension.conf"
	signature  = "# Written by `fleetpki setup salt`"
	heading    = signature + ", which replaces any change to this file.\n" +
		"# Its lists hide those of the main file, so it repeats them. Run it again after changing those.\n"
)

// File is one file of the extension, as it should be.
type File struct {
	durable.File
	// Old is what is there now, or nil.
	Old []byte
}

// Shown returns Old and Data without what may be secret.
func (f File) Shown() (before, after []byte) {
	if filepath.Base(f.Path) == dropInName {
		return saltconfig.WithoutEngineOptions(f.Old), saltconfig.WithoutEngineOptions(f.Data)
	}
	return f.Old, f.Data
}

// Install writes the file, and any folder that it needs.
func (f File) Install() error {
	err := durable.MkdirAll(filepath.Dir(f.Path), 0o755, nil)
	if err == nil {
		err = f.Write()
	}
	if err != nil {
		return errkind.WithFix("run this as root, and see that the disk has room", "cannot write %s: %w", f.Path, err)
	}
	return nil
}

// Installed describes the file in master.d of the master with this main file, or is nil if there is none.
func Installed(mainFile string) fs.FileInfo {
	dropIn, err := saltconfig.NewDropIn(mainFile, dropInName)
	if err != nil {
		return nil
	}
	info, _ := os.Stat(dropIn.Path)
	return info
}

// Files returns the extension's files for the master with this main file. The one in
// master.d is last, so that an installation which is cut short switches nothing on.
func Files(mainFile string) ([]File, error) {
	// The path goes into the config, so it must not depend on how it was spelled.
	dir, err := filepath.EvalSymlinks(filepath.Dir(mainFile))
	if err != nil {
		return nil, err
	}
	moduleDir := filepath.Join(dir, "fleetpki-extension")
	dropIn, err := saltconfig.NewDropIn(mainFile, dropInName)
	if err != nil {
		return nil, err
	}
	text, err := dropIn.Text("fleetpki", moduleDir)
	if err != nil {
		return nil, err
	}
	config := durable.File{Path: dropIn.Path, Data: append([]byte(heading), text...), Mode: 0o644}
	// It may repeat secrets of the main file, and whoever reads that one has to read this one.
	if info, err := os.Stat(mainFile); err == nil {
		if config.Mode = info.Mode().Perm(); os.Geteuid() == 0 {
			if config.Owner, err = durable.OwnerOf(mainFile); err != nil {
				return nil, err
			}
		}
	}

	var files []File
	for _, module := range salt.Modules() {
		files = append(files, File{File: durable.File{Path: filepath.Join(moduleDir, module.Path), Data: module.Text, Mode: 0o644}})
	}
	files = append(files, File{File: config})
	for i := range files {
		if files[i].Old, err = textfile.ReadRegular(files[i].Path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("%w; run as root, or remove what is in the way", err)
		}
	}
	if old := files[len(files)-1].Old; len(old) > 0 && !bytes.HasPrefix(old, []byte(signature)) {
		return nil, errkind.WithFix("give that file another name", "fleetpki did not write %s", config.Path)
	}
	return files, nil
}
