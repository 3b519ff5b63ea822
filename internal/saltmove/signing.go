package saltmove

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/textfile"
	"github.com/fleetpki/fleetpki/keystore"
)

const maxSigningKeySize = 64 << 10

func (r *Imported) importSigningKey(ctx context.Context, admin pb.AdminServiceClient, o ImportOptions) (err error) {
	path := o.SigningKeyFile
	if path == "" {
		if path, err = r.findSigningKey(ctx, admin, o.Sources); path == "" {
			return err
		}
	}
	reply, err := sendSigningKey(ctx, admin, path, o.DryRun)
	if err != nil {
		return fmt.Errorf("%q: %w", path, err)
	}
	r.SigningKey, r.SigningKeyChanged = keystore.Fingerprint(reply.GetSigning().GetPublicKey()), reply.GetChanged()
	return nil
}

func sendSigningKey(ctx context.Context, admin pb.AdminServiceClient, path string, dryRun bool) (*pb.ImportMasterSigningResponse, error) {
	text, err := textfile.Read(path, maxSigningKeySize)
	if err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	if _, err := keystore.ParseKey(text); err == nil {
		return nil, errkind.Invalid.Errorf("it is a public key; signing takes the private one, master_sign.pem")
	}
	return admin.ImportMasterSigning(ctx, &pb.ImportMasterSigningRequest{PrivateKey: text, DryRun: dryRun})
}

// findSigningKey returns a master_sign.pem of the sources, unless they or the authority disagree on the key.
func (r *Imported) findSigningKey(ctx context.Context, admin pb.AdminServiceClient, sources []Source) (string, error) {
	masters, err := admin.ListMasters(ctx, &pb.ListMastersRequest{})
	if err != nil {
		return "", err
	}
	found, public, holder := "", masters.GetSigning().GetPublicKey(), "the authority"
	for _, source := range sources {
		path := filepath.Join(source.dir.Path(), "master_sign.pem")
		report := func(code, cause, action string) {
			r.Findings = append(r.Findings, &pb.Finding{Code: code, Subject: path, Cause: cause, Action: action})
		}
		const fix = "name the key that the minions trust with --master-sign-key"
		if info, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err == nil && !info.Mode().IsRegular() {
			report("skipped", "it is not a regular file", "skipped; "+fix)
			continue
		}
		switch reply, err := sendSigningKey(ctx, admin, path, true); {
		case errkind.Of(err) == errkind.Invalid:
			report("skipped", err.Error(), "skipped; "+fix)
		case errkind.Of(err) == errkind.Conflict:
			report("conflict", err.Error(), "the authority keeps its master_sign key")
		case err != nil:
			return "", err
		case public != "" && public != reply.GetSigning().GetPublicKey():
			report("conflict", fmt.Sprintf("it is the key %s, but %s has %s", keystore.Fingerprint(reply.GetSigning().GetPublicKey()), holder, keystore.Fingerprint(public)),
				"no master_sign key is imported; "+fix)
			return "", nil
		default:
			found, public, holder = path, reply.GetSigning().GetPublicKey(), path
		}
	}
	if public == "" {
		r.SignedElsewhere = traceOfSigning(sources)
	}
	return found, nil
}

func traceOfSigning(sources []Source) string {
	for _, source := range sources {
		for _, name := range []string{"master_sign.pub", "master_pubkey_signature"} {
			path := filepath.Join(source.dir.Path(), name)
			if _, err := os.Stat(path); err == nil {
				return path
			}
		}
	}
	return ""
}
