package datadir

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
)

// Dir is a data directory.
type Dir string

func (d Dir) file(parts ...string) string { return filepath.Join(string(d), filepath.Join(parts...)) }

// Bundle is the CA bundle.
func (d Dir) Bundle() string { return d.file("ca.pem") }

// Succession leads from the fleet's first CA to the present one. An authority writes it once it has rotated.
func (d Dir) Succession() string { return d.file("succession.pem") }

// Retired holds the CAs that a client has seen leave the bundle.
func (d Dir) Retired() string { return d.file("retired.pem") }

// Endpoint lists the authority's gRPC addresses, one a line.
func (d Dir) Endpoint() string { return d.file("endpoint") }

// Certificate is the client certificate of a role.
func (d Dir) Certificate(role pb.Role) string { return d.file(RoleName(role), "cert.pem") }

// Key is the private key of a role.
func (d Dir) Key(role pb.Role) string { return d.file(RoleName(role), "key.pem") }

// PoolMark exists if the frontend's certificate is that of a pool.
func (d Dir) PoolMark() string { return d.file(RoleName(pb.Role_ROLE_FRONTEND), "pool") }

// Listener holds the server certificates with their keys.
func (d Dir) Listener() string { return d.file("tls") }

// ListenerSerials lists the server certificates that an authority is to revoke when it replaces them.
func (d Dir) ListenerSerials() string { return d.file("listener-serials") }

// ListenerCRLs holds the CRLs as they were when an authority last revoked a server certificate of its own.
func (d Dir) ListenerCRLs() string { return d.file("listener-crls.pem") }

// Store is an authority's embedded store.
func (d Dir) Store() string { return d.file("store.db") }

// StoreURL names the database of an authority whose store is not embedded. It holds no password.
func (d Dir) StoreURL() string { return d.file("store.url") }

// SigningKeys holds the keys that an authority signs with.
func (d Dir) SigningKeys() string { return d.file("keys") }

// RootKey is the key of a root that has an intermediate. Serving does not need it.
func (d Dir) RootKey() string { return d.file("root-key.pem") }

// Names lists the names of an authority's server certificate, one a line.
func (d Dir) Names() string { return d.file("names") }

// StatusSocket is where a frontend that runs says how it is.
func (d Dir) StatusSocket() string { return d.file("status.sock") }

// SetAside holds files that were in the way.
func (d Dir) SetAside() string { return d.file("set-aside") }

// RoleName returns a role as users write it, such as "admin".
func RoleName(role pb.Role) string {
	return strings.ToLower(strings.TrimPrefix(role.String(), "ROLE_"))
}

// Prepare creates the directory if need be, for its owner alone, and checks that it can be written.
func (d Dir) Prepare() error {
	if d == "" {
		return errors.New("no data directory was given; pass --dir")
	}
	err := durable.MkdirAll(string(d), 0o700, nil)
	if err == nil {
		if err = durable.CheckWritable(string(d)); err == nil {
			return nil
		}
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok && !durable.IsFull(err) {
		err = fmt.Errorf("%w; run as its owner, or choose another with --dir", pathErr.Err)
	}
	return fmt.Errorf("cannot write to the data directory %s: %w", string(d), err)
}

// lockWait covers a predecessor that is still on its way out.
const lockWait = time.Second

// Lock prepares the directory and claims it for this process, until the result
// is closed or the process ends.
func (d Dir) Lock(ctx context.Context) (io.Closer, error) {
	if err := d.Prepare(); err != nil {
		return nil, err
	}
	wait, cancel := context.WithTimeout(ctx, lockWait)
	defer cancel()
	lock := flock.New(d.file("lock"))
	_, err := lock.TryLockContext(wait, lockWait/20)
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("%s is in use by another fleetpki process that is already running; stop that one first, or use another --dir", string(d))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot lock the data directory: %w; run as its owner", err)
	}
	return lock, nil
}
