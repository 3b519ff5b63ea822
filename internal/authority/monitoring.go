package authority

import (
	"context"
	"crypto"
	"io"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// Timer is told how long something took. It must not block.
type Timer func(time.Duration)

func (t Timer) since(start time.Time) { t(time.Since(start)) }

// around returns key with its signatures timed, or as it is if there is no timer.
func (t Timer) around(key crypto.Signer) crypto.Signer {
	if t == nil {
		return key
	}
	return timedSigner{key, t}
}

type timedSigner struct {
	crypto.Signer
	timer Timer
}

func (s timedSigner) Sign(random io.Reader, digest []byte, opts crypto.SignerOpts) ([]byte, error) {
	defer s.timer.since(time.Now())
	return s.Signer.Sign(random, digest, opts)
}

// OwnStatus is Status for the monitoring of this process.
func (a *Authority) OwnStatus(ctx context.Context) (_ *pb.StatusResponse, err error) {
	// A scrape collects on a goroutine of its own, where a panic would end the process.
	defer errkind.Recover(&err)
	if a.Trust() == nil {
		return nil, errkind.Unavailable.Errorf("the store cannot be reached")
	}
	return a.Status(ctx, Caller{grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN}})
}
