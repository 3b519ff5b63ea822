package saltmove

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Exported is what an export wrote.
type Exported struct {
	Keys map[pb.State]int
	// Omitted counts the keys for which Salt's layout has no place.
	Omitted int
	// SigningKey is the fingerprint of master_sign.pub, if there is one.
	SigningKey string
	// ChangedMeanwhile means that the authority changed during the export.
	ChangedMeanwhile bool
}

// Export writes a pki_dir at path, which must be new or empty. It appears whole or not at all.
func Export(ctx context.Context, admin pb.AdminServiceClient, path string, progress Progress) (*Exported, error) {
	tree, err := durable.NewTree(path)
	if err != nil {
		return nil, err
	}
	result := &Exported{Keys: map[pb.State]int{}}
	if err = result.fill(ctx, admin, tree, progress); err == nil {
		err = tree.Commit(0o700)
	}
	if err := errors.Join(err, tree.Close()); err != nil {
		return nil, err
	}
	return result, nil
}

func (r *Exported) fill(ctx context.Context, admin pb.AdminServiceClient, tree *durable.Tree, progress Progress) error {
	dir, err := keystore.OpenPKIDir(tree.Path())
	if err != nil {
		return err
	}
	for _, s := range states {
		if err := durable.MkdirAll(dir.Dir(s), 0o755, nil); err != nil {
			return err
		}
	}
	if err := r.writeKeys(ctx, admin, tree, dir, progress); err != nil {
		return err
	}
	masters, err := admin.ListMasters(ctx, &pb.ListMastersRequest{})
	if err != nil || masters.GetSigning() == nil {
		return err
	}
	public := masters.GetSigning().GetPublicKey()
	r.SigningKey = keystore.Fingerprint(public)
	return durable.WriteFile(tree.Path("master_sign.pub"), keystore.FileText(public), 0o644)
}

func (r *Exported) writeKeys(ctx context.Context, admin pb.AdminServiceClient, tree *durable.Tree, dir *keystore.PKIDir, progress Progress) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := admin.Export(ctx, &pb.ExportRequest{Kind: pb.Kind_KIND_SALT})
	if err != nil {
		return err
	}
	var revision uint64
	var done int
	return rpc.EachPage(stream, func(page *pb.ExportResponse) error {
		r.ChangedMeanwhile = r.ChangedMeanwhile || done > 0 && page.GetRevision() != revision
		if err := r.writePage(tree, dir, page.GetRecords()); err != nil {
			return err
		}
		revision, done = page.GetRevision(), done+len(page.GetRecords())
		progress("Exporting", done, 0)
		return nil
	})
}

func (r *Exported) writePage(tree *durable.Tree, dir *keystore.PKIDir, records []*pb.Record) error {
	for _, record := range records {
		id, claims := record.GetMinion().GetId(), state.Claims(record.GetMinion())
		if err := keystore.CheckID(id); err != nil {
			return err
		}
		kept := onDisk(claims)
		r.Omitted += len(claims) - len(kept)
		for _, claim := range kept {
			r.Keys[state.KeyState(claim.State)]++
			text := keystore.FileText(claim.Text)
			if claim.State == keystore.Pending || claim.State == keystore.Denied {
				text = []byte(claim.Text) // Salt 3006 compares a pending file byte for byte.
			}
			tree.Put(filepath.Join(dir.Dir(claim.State), id), text, 0o644, time.Time{})
		}
	}
	return nil
}

// onDisk picks one key for each directory, and no rejected one where that would shut out a wanted key.
func onDisk(claims keystore.Claims) (kept keystore.Claims) {
	if held, ok := claims.Mirror(); ok {
		kept = append(kept, held)
	}
	for _, waiting := range []keystore.State{keystore.Pending, keystore.Denied} {
		if i := slices.IndexFunc(claims, func(c keystore.Claim) bool { return c.State == waiting }); i >= 0 {
			kept = append(kept, claims[i])
		}
	}
	return kept
}
