package saltmirror

import (
	"errors"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"strconv"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
)

// configuredOwner returns nil if no user is named, or files need not be given away.
func configuredOwner(name string) (*durable.Owner, error) {
	self := os.Geteuid()
	if name == "" || self < 0 {
		return nil, nil
	}
	account, err := user.Lookup(name)
	if err != nil {
		return nil, fmt.Errorf("user: cannot find the Salt master's user %q: %w; create it, or correct the option", name, err)
	}
	uid, uidErr := strconv.Atoi(account.Uid)
	gid, gidErr := strconv.Atoi(account.Gid)
	switch {
	case self == 0:
		return &durable.Owner{UID: uid, GID: gid}, errors.Join(uidErr, gidErr)
	case self != uid:
		return nil, fmt.Errorf("user: the Salt master runs as %q, and may ignore files of another; run the frontend as that user or as root", name)
	default:
		return nil, nil
	}
}

// ownerIn says whose the files in dir are to be. Only root can give them away.
func ownerIn(dir, configured string) (*durable.Owner, error) {
	owner, err := configuredOwner(configured)
	if owner != nil || err != nil || os.Geteuid() != 0 {
		return owner, err
	}
	return durable.OwnerOf(dir)
}

// MakeDirs creates the directories that a master which has never run still lacks.
func MakeDirs(settings *saltconfig.Master) error {
	owner, err := configuredOwner(settings.User)
	if err != nil {
		return err
	}
	for _, dir := range []struct {
		path string
		mode os.FileMode
	}{{settings.PKIDir, 0o700}, {filepath.Dir(settings.Signatures()[0]), 0o700}, {settings.CacheDir, 0o755}} {
		err := durable.MkdirAll(filepath.Dir(dir.path), 0o755, nil)
		if err == nil {
			err = durable.MkdirAll(dir.path, dir.mode, owner)
		}
		if err != nil {
			return fmt.Errorf("cannot create the Salt master's directory %s: %w; create it for the master's user, or run as root", dir.path, err)
		}
	}
	return nil
}
