package authority

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// OwnStatus is Status for the monitoring of this process.
func (a *Authority) OwnStatus(ctx context.Context) (_ *pb.StatusResponse, err error) {
	// A scrape collects on a goroutine of its own, where a panic would end the process.
	defer errkind.Recover(&err)
	if a.Trust() == nil {
		return nil, errkind.Unavailable.Errorf("the store cannot be reached")
	}
	return a.Status(ctx, Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN}})
}
