package keystore

import "github.com/fleetpki/fleetpki/internal/durable"

// OwnedBy returns the same directory, with what is written there given to this
// user and group instead of the directory's own.
func (d *PKIDir) OwnedBy(uid, gid int) *PKIDir {
	return &PKIDir{path: d.path, owner: &durable.Owner{UID: uid, GID: gid}}
}
