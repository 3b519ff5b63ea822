package saltmirror

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/keystore"
)

// Master is the salt-master on this machine, which need not be running.
type Master struct {
	keys  *keystore.PKIDir
	owner *durable.Owner
	// cacheDir is empty if the operator named none.
	cacheDir     string
	cacheOwner   *durable.Owner
	id           string
	loopInterval time.Duration
}

// Owner is that of the files in the pki_dir, or nil for this process's user.
func (m *Master) Owner() *durable.Owner { return m.owner }

// FindMaster checks that a master's directories can be written, and leaves them
// as they are. The cache directory may be empty.
func FindMaster(settings *saltconfig.Master) (*Master, error) {
	cacheDir := settings.CacheDir
	pkiDir, err := filepath.Abs(settings.PKIDir)
	if err != nil {
		return nil, err
	}
	m := &Master{cacheDir: cacheDir, id: settings.ID, loopInterval: settings.LoopInterval}
	if m.keys, err = keystore.OpenPKIDir(pkiDir); err != nil {
		return nil, err
	}
	if err := checkWritable(pkiDir); err != nil {
		return nil, fmt.Errorf("cannot write to Salt's key directory %s: %w; run as root or the master's user", pkiDir, err)
	}
	if m.owner, err = ownerIn(pkiDir, settings.User); err != nil {
		return nil, err
	}
	if m.owner != nil {
		m.keys = m.keys.OwnedBy(m.owner.UID, m.owner.GID)
	}
	if cacheDir == "" {
		return m, nil
	}
	if err := checkWritable(cacheDir); err != nil {
		return nil, fmt.Errorf("cannot write to Salt's cache directory %s: %w; give --salt-cache-dir the master's cachedir, usually /var/cache/salt/master, and run as root or the master's user", cacheDir, err)
	}
	if m.cacheOwner, err = ownerIn(cacheDir, settings.User); err != nil {
		return nil, err
	}
	return m, nil
}

func checkWritable(dir string) error {
	err := durable.CheckWritable(dir)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}
