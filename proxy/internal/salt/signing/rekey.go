package signing

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/proxy/internal/files"
	"github.com/fleetpki/fleetpki/proxy/internal/salt/bus"
)

const (
	noOrder    = pb.MasterOrder_MASTER_ORDER_UNSPECIFIED
	signOrder  = pb.MasterOrder_MASTER_ORDER_SIGN
	rekeyOrder = pb.MasterOrder_MASTER_ORDER_REKEY

	// startTime is how long a master that was started with the frontend, as at boot, may have read its key and not yet opened its bus.
	startTime = 20 * time.Second
)

var (
	rekeyWaitsCheck  = finding.Check{Code: "salt-rekey-waiting", Level: finding.Warning, Fix: "restart salt-master while the frontend runs"}
	rekeyFailedCheck = finding.Check{Code: "salt-rekey", Level: finding.Fault, Fix: "see that the disk has room, and that the frontend's user may write to the pki_dir"}

	errRekeyWaits = errors.New("the Salt master has a new key, which is put in place when it next stops")
)

// rekeyObstacle says why a master cannot be given a new key, if so.
func rekeyObstacle(master bus.State) string {
	switch settings := master.Settings; {
	case settings.File == "":
		return "its config is not known, and so neither is whether it signs; start its frontend with --salt-config"
	case !settings.SendsSignature:
		return "it does not send the signature of its key, so its minions would be locked out; once they verify signatures, set master_sign_pubkey and master_use_pubkey_signature to True, and restart it"
	case settings.Bus.Network != "unix":
		return "nobody knows when it started, and so whether it signs; remove ipc_mode from its config, and restart it and the frontend"
	case master.Alive && settings.SigningSince.After(master.Started):
		return "the file that has it sign was changed after it started, so it may not be signing; restart it first"
	case filepath.Base(settings.Pair) != "master":
		return "the masters of a cluster share their key; stop them all, replace cluster.pem and cluster.pub, and run `fleetpki master sign` for each"
	case settings.KeySize == 0:
		return "key_pass asks for an encrypted key, which only Salt can make; stop it, put in a new pair, and run `fleetpki master sign` for it"
	default:
		return ""
	}
}

// rekey follows an order for a new key. It returns an error only if it should be tried again.
func (s *Signer) rekey(ctx context.Context, known *pb.RegisterMasterResponse) error {
	err := s.advanceRekey(ctx, known)
	switch kind := errkind.Of(err); {
	case errors.Is(err, errRekeyWaits):
		s.problems.SetAmong([]finding.Check{rekeyFailedCheck}, rekeyWaitsCheck, err)
		return nil
	case kind != errkind.Unavailable && kind != errkind.Unauthenticated && ctx.Err() == nil:
		s.problems.SetAmong([]finding.Check{rekeyWaitsCheck}, rekeyFailedCheck, err)
	}
	return err
}

// advanceRekey goes by the files and the replica alone, so it carries on wherever a kill has left it.
func (s *Signer) advanceRekey(ctx context.Context, known *pb.RegisterMasterResponse) error {
	own, record, master := s.opts.Files, known.GetMaster(), s.opts.Master.State()
	if master.Alive {
		s.trustsStop = time.Time{}
	}
	if record.GetOrder() == rekeyOrder && !durable.Exists(own.staged()) {
		if err := own.generate(own.staged()); err != nil {
			return fmt.Errorf("cannot make a new key for the Salt master: %w", err)
		}
	}
	text, err := publicOf(own.staged())
	if errors.Is(err, fs.ErrNotExist) {
		if inUse, _ := readKey(own.public()); record.GetNext() == nil || record.GetNext().GetIdentity() == inUse.Identity {
			return nil
		}
		return errkind.WithFix("have an admin run `"+s.command("rekey")+"` again", "%s, the Salt master's new key, is gone", own.staged())
	}
	if err != nil {
		return errkind.WithFix("remove it", "cannot read the Salt master's new key: %w", err)
	}
	key, err := keystore.ParseKey([]byte(text))
	if err != nil {
		return err
	}
	signed := record.GetNext().GetIdentity() == key.Identity
	switch inUse, _ := publicOf(own.private()); {
	case inUse == text: // A kill came halfway, and a master cannot run on half a pair.
	case record.GetOrder() == rekeyOrder:
		_, err := s.register(ctx, key, rekeyOrder)
		return err
	case !signed: // It was called off.
		return os.Remove(own.staged())
	case record.GetOrder() == signOrder:
		return nil
	// A running master has its key in memory, but also reads these files at each sign-in. With two keys it would let nobody in.
	case !master.Stopped || time.Now().Before(s.trustsStop):
		return errRekeyWaits
	case rekeyObstacle(master) != "":
		return errkind.WithFix("mend that, or call the change off with `"+s.command("sign")+"`", "the Salt master keeps its old key: %s", rekeyObstacle(master))
	}
	if err := s.swap(text, known, signed); err != nil {
		return fmt.Errorf("cannot put the Salt master's new key in place: %w", err)
	}
	return nil
}

// staged is where a new key waits. No release of Salt takes that name for a key.
func (f *Files) staged() string { return f.private() + ".next" }

// swap puts the staged key in place. That file goes last, since it tells the next run to finish the work.
func (s *Signer) swap(public string, known *pb.RegisterMasterResponse, signed bool) error {
	own := s.opts.Files
	private, err := read(own.staged())
	if err != nil {
		return err
	}
	privatePaths, privateErr := own.copies(".pem", s.opts.Settings.ID)
	publicPaths, publicErr := own.copies(".pub", s.opts.Settings.ID)
	if err := errors.Join(privateErr, publicErr); err != nil {
		return err
	}
	var kept string
	for _, path := range privatePaths {
		if old, err := read(path); err == nil && !bytes.Equal(old, private) {
			if kept, err = files.AsideIn(filepath.Dir(own.Pair), "master", own.Owner).Copy(path, old); err != nil {
				return err
			}
		}
	}
	// Without its signature, a master that is started halfway ends, instead of showing minions a key that they must refuse.
	for _, path := range own.Signatures {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	for _, path := range slices.Concat(privatePaths, publicPaths) {
		file := durable.File{Path: path, Data: []byte(public), Mode: 0o644, Owner: own.Owner}
		if slices.Contains(privatePaths, path) {
			file.Data, file.Mode = private, 0o400
		}
		if err := file.Write(); err != nil {
			return err
		}
	}
	if signed {
		next := &pb.RegisterMasterResponse{Master: known.GetMaster().GetNext(), Signing: known.GetSigning()}
		if _, err := own.install(next, s.opts.Hash, s.opts.Logger); err != nil {
			return err
		}
	}
	s.opts.Logger.Info("the Salt master has its new key; minions still trust the old one, so destroy that", "fingerprint", keystore.Fingerprint(public), "old_key", kept)
	return errors.Join(os.Remove(own.staged()), durable.SyncDir(filepath.Dir(own.Pair)))
}

// copies returns the files that hold one half of the master's pair, with that behind master.pem or master.pub first.
// Salt 3008 reads files that are named after the master's id, and leaves links to them, of which a restore may have made copies.
// The master's user controls those links and we may be root, so none may lead to another directory.
func (f *Files) copies(suffix, id string) (paths []string, err error) {
	dir, err := filepath.EvalSymlinks(filepath.Dir(f.Pair))
	if err != nil {
		return nil, err
	}
	for i, name := range []string{filepath.Base(f.Pair), filepath.Base(strings.TrimSuffix(id, "_master"))} {
		named := filepath.Join(dir, name+suffix)
		path, err := filepath.EvalSymlinks(named)
		switch {
		case errors.Is(err, fs.ErrNotExist) && i == 0:
			paths = append(paths, named)
		case errors.Is(err, fs.ErrNotExist), name == filepath.Base(f.SigningPair):
		case err != nil:
			return nil, err
		case filepath.Dir(path) != dir:
			return nil, errkind.WithFix("put a copy in place of the link", "%s leads out of its directory, to %s, which is not rewritten", named, path)
		case !slices.Contains(paths, path):
			paths = append(paths, path)
		}
	}
	return paths, nil
}
