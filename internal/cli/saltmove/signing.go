package saltmove

import (
	"context"
	"fmt"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/keystore"
)

const maxSigningKeySize = 64 << 10

func (r *Imported) importSigningKey(ctx context.Context, admin pb.AdminServiceClient, o ImportOptions) (err error) {
	path := o.SigningKeyFile
	if path == "" && !o.NoSigningKey {
		path, err = r.findSigningKey(ctx, admin, o.Sources)
	}
	if path == "" {
		return err
	}
	reply, err := sendSigningKey(ctx, admin, path, true)
	if err == nil {
		err = checkTrusted(reply.GetSigning(), o.Sources)
	}
	if err == nil && !o.DryRun {
		reply, err = sendSigningKey(ctx, admin, path, false)
	}
	if err != nil {
		return fmt.Errorf("%q: %w", path, err)
	}
	r.SigningKey, r.SigningKeyChanged = keystore.Fingerprint(reply.GetSigning().GetPublicKey()), reply.GetChanged()
	return nil
}

// checkTrusted fails if the sources hold signing keys, and this one is not among them.
func checkTrusted(signing *pb.MasterSigning, sources []Source) error {
	key, err := keystore.ParseKey([]byte(signing.GetPublicKey()))
	if err != nil {
		return err
	}
	traces, err := signersOf(sources, "")
	traces = slices.DeleteFunc(traces, func(t saltconfig.Trace) bool { return t.Key == nil })
	if len(traces) == 0 || slices.ContainsFunc(traces, func(t saltconfig.Trace) bool { return t.Key.Equal(key.Public()) }) {
		return err
	}
	return errkind.Conflict.Errorf("it is not the key of %q, so nothing was imported; name that one's private key, or move it away if no minion trusts it", traces[0].Path)
}

// signersOf returns the traces of any signing key but own.
func signersOf(sources []Source, own string) (traces []saltconfig.Trace, err error) {
	for _, source := range sources {
		settings, err := saltconfig.MasterAt(source.dir.Path(), "")
		if err != nil {
			return nil, err
		}
		traces = append(traces, settings.OtherSigners(own)...)
	}
	return traces, nil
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

// findSigningKey returns the file with the signing key that the sources' minions may trust, or
// nothing if the authority has all such keys. It fails where it would have to guess.
func (r *Imported) findSigningKey(ctx context.Context, admin pb.AdminServiceClient, sources []Source) (string, error) {
	masters, err := admin.ListMasters(ctx, &pb.ListMastersRequest{})
	if err != nil {
		return "", err
	}
	own := masters.GetSigning().GetPublicKey()
	traces, err := signersOf(sources, own)
	if err != nil {
		return "", err
	}
	// A signature alone leaves no key to take. The frontend beside that master keeps it, and asks for the key.
	if i := slices.IndexFunc(traces, func(t saltconfig.Trace) bool { return t.Signature }); i >= 0 {
		r.SignedElsewhere = traces[i].Path
	}
	if traces = slices.DeleteFunc(traces, func(t saltconfig.Trace) bool { return t.Signature }); len(traces) == 0 {
		return "", nil
	}
	usable := slices.IndexFunc(traces, func(t saltconfig.Trace) bool { return t.Private && t.Named })
	rival := slices.IndexFunc(traces, func(t saltconfig.Trace) bool { return usable >= 0 && t.Key != nil && !t.Key.Equal(traces[usable].Key) })
	var cause string
	switch {
	case own != "":
		cause = fmt.Sprintf("%q shows that minions may trust another signing key than the authority's", traces[0].Path)
	case usable < 0:
		cause = fmt.Sprintf("%q shows that minions may trust a signing key, which the authority lacks", traces[0].Path)
	case rival >= 0:
		cause = fmt.Sprintf("%q and %q are different signing keys, and the authority keeps only one", traces[usable].Path, traces[rival].Path)
	default:
		return traces[usable].Path, nil
	}
	return "", errkind.Conflict.Errorf("%s, so nothing was imported; name the private key that they trust with --master-sign-key FILE, "+
		"or import only the minions' keys with --no-master-sign-key", cause)
}
