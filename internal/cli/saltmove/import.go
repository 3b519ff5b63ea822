package saltmove

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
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
// travels in one batch, so an import that stops midway has merged each id whole or not at all.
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

// states are in the order in which a master moves a key between its directories, so that a
// listing misses none that a running master accepts meanwhile.
var states = []keystore.State{keystore.Pending, keystore.Denied, keystore.Accepted, keystore.Rejected}

// Progress hears how far a stage has come. A total of zero is unknown.
type Progress func(stage string, done, total int)

// Source is a master's pki_dir, which is only ever read.
type Source struct {
	dir *keystore.PKIDir
	// label includes the host, since every master has the same path.
	label string
}

// OpenSources refuses a path that is no master's pki_dir, and drops one that is named twice.
func OpenSources(paths []string) ([]Source, error) {
	host, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	var sources []Source
	for _, path := range paths {
		dir, err := keystore.OpenPKIDir(path)
		if err != nil {
			return nil, err
		}
		if err := checkMaster(dir); err != nil {
			return nil, err
		}
		if path, err = filepath.Abs(path); err != nil {
			return nil, err
		}
		source := Source{dir: dir, label: strings.ToValidUTF8(host+":"+path, "?")}
		if !slices.ContainsFunc(sources, func(s Source) bool { return s.label == source.label }) {
			sources = append(sources, source)
		}
	}
	return sources, nil
}

func checkMaster(dir *keystore.PKIDir) error {
	for _, s := range states {
		info, err := os.Stat(dir.Dir(s))
		if err == nil && info.IsDir() {
			return nil
		}
		if errors.Is(err, fs.ErrPermission) {
			return withPermissionHint(err)
		}
	}
	for _, below := range []string{"master", "pki", filepath.Join("pki", "master"), ".."} {
		if _, err := os.Stat(filepath.Join(dir.Path(), below, "minions")); err == nil {
			return fmt.Errorf("%q is not a Salt master's pki_dir; did you mean %q?", dir.Path(), filepath.Join(dir.Path(), below))
		}
	}
	return fmt.Errorf("%q is not a Salt master's pki_dir, as it has no minions directory; that is usually /etc/salt/pki/master, or a cluster's cluster_pki_dir", dir.Path())
}

func withPermissionHint(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; run as root or as the master's user", err)
	}
	return err
}

// listIDs returns every id once, in order. Only the names are held in memory.
func listIDs(ctx context.Context, sources []Source, progress Progress) ([]string, error) {
	ids := map[string]struct{}{}
	for _, source := range sources {
		for _, s := range states {
			for id, err := range source.dir.IDs(s) {
				if err = errors.Join(err, ctx.Err()); err != nil {
					return nil, withPermissionHint(err)
				}
				ids[id] = struct{}{}
				progress("Listing", len(ids), 0)
			}
		}
	}
	return slices.Sorted(maps.Keys(ids)), nil
}

// readMinion returns what all masters hold under id, and the files that it skipped.
func readMinion(sources []Source, id string) (*pb.Minion, []*pb.Finding, error) {
	minion := &pb.Minion{Id: id}
	var findings []*pb.Finding
	var rejectedBy []string
	for _, source := range sources {
		for _, s := range states {
			path := filepath.Join(source.dir.Dir(s), id)
			key, err := source.read(s, id)
			switch {
			case errors.Is(err, fs.ErrNotExist):
			case errors.Is(err, keystore.ErrInvalidKey), errors.Is(err, keystore.ErrInvalidID):
				findings = append(findings, &pb.Finding{Code: "skipped", Subject: path, Cause: err.Error(), Action: skipAction(s, err)})
				if s == keystore.Rejected {
					rejectedBy = append(rejectedBy, source.label)
				}
			case err != nil:
				return nil, nil, withPermissionHint(err)
			default:
				minion.Keys = append(minion.Keys, &pb.SaltKey{Text: key.Text, State: state.KeyState(s), SeenBy: []string{source.label}})
				if warning := key.Warning(); warning != "" && s == keystore.Accepted {
					findings = append(findings, &pb.Finding{Code: "spelling", Subject: path, Cause: warning, Action: "it is imported as it is spelled"})
				}
			}
		}
	}
	// A rejected file shuts out its id whatever it holds, so it counts against the keys that others hold.
	for _, key := range minion.GetKeys() {
		for _, label := range rejectedBy {
			minion.Keys = append(minion.Keys, &pb.SaltKey{Text: key.GetText(), State: pb.State_STATE_REJECTED, SeenBy: []string{label}})
		}
	}
	return minion, findings, nil
}

func (s Source) read(in keystore.State, id string) (keystore.Key, error) {
	text, err := s.dir.Read(in, id)
	if err != nil {
		return keystore.Key{}, err
	}
	if err := keystore.CheckID(id); err != nil {
		return keystore.Key{}, err
	}
	return keystore.ParseKey(text)
}

func skipAction(s keystore.State, cause error) string {
	switch {
	case errors.Is(cause, keystore.ErrInvalidID):
		return "skipped"
	case s == keystore.Accepted:
		return "skipped; put the minion's key there as a regular file and import again, or move it away before a frontend starts"
	case s == keystore.Rejected:
		return "skipped; it counts against this id's other keys in this import, but cannot reject the id by itself"
	default:
		return "skipped"
	}
}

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
