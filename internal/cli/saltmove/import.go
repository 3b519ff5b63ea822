package saltmove

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// A batch is sent once it reaches either limit, well within the authority's.
const (
	batchIDs   = 500
	batchBytes = 512 << 10
)

// ImportOptions says what to import.
type ImportOptions struct {
	Sources []Source
	// SigningKeyFile names a master_sign.pem to take instead of any in the sources.
	SigningKeyFile string
	// NoSigningKey leaves any signing key of the sources where it is.
	NoSigningKey bool
	DryRun       bool
	Progress     Progress
}

// Imported is what an import did, or would do.
type Imported struct {
	// Keys counts those that were added or changed, by their new state.
	Keys      map[pb.State]int
	Unchanged int
	// SigningKey is the fingerprint of the master_sign key that was taken, if any.
	SigningKey        string
	SigningKeyChanged bool
	// SignedElsewhere names a signature by a key that neither the sources nor the authority have.
	SignedElsewhere string
	Findings        []*pb.Finding
}

// Import merges the sources into the authority. All that they hold under one id
// travels in one batch, so an import that stops midway has judged no id by half.
func Import(ctx context.Context, admin pb.AdminServiceClient, o ImportOptions) (*Imported, error) {
	// An empty batch finds out early whether the authority answers, and whether this admin may import.
	if _, err := admin.ImportMinions(ctx, &pb.ImportMinionsRequest{DryRun: true}); err != nil {
		return nil, err
	}
	ids, err := listIDs(ctx, o.Sources, o.Progress)
	if err != nil {
		return nil, err
	}
	result := &Imported{Keys: map[pb.State]int{}}
	if err := result.importSigningKey(ctx, admin, o); err != nil {
		return nil, err
	}
	for done := 0; done < len(ids); {
		n, err := result.importBatch(ctx, admin, o, ids[done:])
		if err != nil {
			return nil, fmt.Errorf("the import stopped after %d of %d ids, and is safe to repeat: %w", done, len(ids), err)
		}
		done += n
		o.Progress("Importing", done, len(ids))
	}
	return result, nil
}

// importBatch imports the first few ids, and returns how many.
func (r *Imported) importBatch(ctx context.Context, admin pb.AdminServiceClient, o ImportOptions, ids []string) (int, error) {
	request := &pb.ImportMinionsRequest{DryRun: o.DryRun}
	n := 0
	for size := 0; n < min(len(ids), batchIDs) && size < batchBytes; n++ {
		minion, findings, err := readMinion(o.Sources, ids[n])
		if err != nil {
			return 0, err
		}
		r.Findings = append(r.Findings, findings...)
		if len(minion.GetKeys()) > 0 {
			request.Minions, size = append(request.Minions, minion), size+proto.Size(minion)
		}
	}
	reply, err := admin.ImportMinions(ctx, request)
	if err != nil {
		return 0, err
	}
	for _, count := range reply.GetImported() {
		r.Keys[count.GetState()] += int(count.GetNames()) //nolint:gosec // No more than were sent.
	}
	r.Unchanged += int(reply.GetUnchanged()) //nolint:gosec // No more than were sent.
	r.Findings = append(r.Findings, reply.GetFindings()...)
	return n, nil
}
