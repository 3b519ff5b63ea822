package saltmove

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/durable"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// parallelWrites lets the disk serve many syncs at once.
const parallelWrites = 16

// Exported is what an export wrote.
type Exported struct {
	Keys map[pb.State]int
	// Omitted counts the keys for which Salt's layout has no place.
	Omitted int
	// SigningKey is the fingerprint of master_sign.pub, if there is one.
	SigningKey string
	// Overtaken means that the authority changed meanwhile.
	Overtaken bool
}

// Export writes a pki_dir at path, which must be new or empty. It appears whole or not at all.
func Export(ctx context.Context, admin pb.AdminServiceClient, path string, progress Progress) (*Exported, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		path = resolved
	}
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		if entries, err := os.ReadDir(path); err != nil || len(entries) > 0 {
			return nil, fmt.Errorf("%q is not an empty directory, and an export overwrites nothing; name a new one", path)
		}
	}
	stage, err := makeStage(filepath.Dir(path))
	if err != nil {
		return nil, fmt.Errorf("cannot write beside %q: %w; choose a place that this user may write to", path, err)
	}
	result := &Exported{Keys: map[pb.State]int{}}
	if err = result.fill(ctx, admin, stage, progress); err == nil {
		err = moveIntoPlace(stage, path)
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(stage))
	}
	return result, nil
}

func makeStage(parent string) (string, error) {
	if err := durable.MkdirAll(parent, 0o755, nil); err != nil {
		return "", err
	}
	return os.MkdirTemp(parent, ".fleetpki-export-") // 0700, as a pki_dir is
}

func moveIntoPlace(stage, path string) error {
	// This fails on a directory that has been filled meanwhile.
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w; name a new directory inside it", err)
	}
	if err := os.Rename(stage, path); err != nil {
		return err
	}
	return durable.SyncDir(filepath.Dir(path))
}

func (r *Exported) fill(ctx context.Context, admin pb.AdminServiceClient, stage string, progress Progress) error {
	dir, err := keystore.OpenPKIDir(stage)
	if err != nil {
		return err
	}
	for _, s := range states {
		if err := durable.MkdirAll(dir.Dir(s), 0o755, nil); err != nil {
			return err
		}
	}
	if err := r.writeKeys(ctx, admin, dir, progress); err != nil {
		return err
	}
	masters, err := admin.ListMasters(ctx, &pb.ListMastersRequest{})
	if err != nil || masters.GetSigning() == nil {
		return err
	}
	public := masters.GetSigning().GetPublicKey()
	r.SigningKey = keystore.Fingerprint(public)
	return durable.WriteFile(filepath.Join(stage, "master_sign.pub"), keystore.FileText(public), 0o644)
}

func (r *Exported) writeKeys(ctx context.Context, admin pb.AdminServiceClient, dir *keystore.PKIDir, progress Progress) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := admin.Export(ctx, &pb.ExportRequest{Kind: pb.Kind_KIND_SALT})
	if err != nil {
		return err
	}
	var revision uint64
	for done := 0; ; {
		page, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		r.Overtaken = r.Overtaken || done > 0 && page.GetRevision() != revision
		if err := r.writePage(dir, page.GetRecords()); err != nil {
			return err
		}
		revision, done = page.GetRevision(), done+len(page.GetRecords())
		progress("Exporting", done, 0)
	}
}

func (r *Exported) writePage(dir *keystore.PKIDir, records []*pb.Record) error {
	var files errgroup.Group
	files.SetLimit(parallelWrites)
	for _, record := range records {
		id, claims := record.GetMinion().GetId(), state.Claims(record.GetMinion())
		if err := keystore.CheckID(id); err != nil {
			return errors.Join(err, files.Wait())
		}
		kept := onDisk(claims)
		r.Omitted += len(claims) - len(kept)
		for _, claim := range kept {
			r.Keys[state.KeyState(claim.State)]++
			text := keystore.FileText(claim.Text)
			if claim.State == keystore.Pending || claim.State == keystore.Denied {
				text = []byte(claim.Text) // Salt 3006 compares a pending file byte for byte.
			}
			files.Go(func() error { return durable.WriteFile(filepath.Join(dir.Dir(claim.State), id), text, 0o644) })
		}
	}
	return files.Wait()
}

// onDisk picks one key for each directory, and no rejected one where that would bar a wanted key.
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
