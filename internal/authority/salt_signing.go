package authority

import (
	"context"
	"crypto"
	"crypto/rsa"
	"errors"
	"fmt"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// masterSigningName comes from the key, so that none is ever overwritten.
func masterSigningName(public keystore.Key) string { return "master_sign-" + public.Identity[:32] }

func masterSigningKey(private crypto.Signer) (keystore.Key, error) {
	public, ok := private.Public().(*rsa.PublicKey)
	if !ok {
		return keystore.Key{}, errors.New("it is not an RSA key, and minions verify no other")
	}
	text, err := keystore.PublicText(public)
	if err != nil {
		return keystore.Key{}, err
	}
	return keystore.ParseKey([]byte(text))
}

func (a *Authority) readMasterSigningKey(signing *pb.MasterSigning) (crypto.Signer, error) {
	public, err := keystore.ParseKey([]byte(signing.GetPublicKey()))
	if err != nil {
		return nil, fmt.Errorf("the stored master_sign key: %w", err)
	}
	name := masterSigningName(public)
	private, err := a.keys.Store.Load(name)
	if err != nil {
		return nil, errkind.WithFix(signer.FixLostKey, "no Salt master's key can be signed without the master_sign key: %w", err)
	}
	if !ca.SameKey(private.Public(), public.Public()) {
		return nil, errkind.WithFix(signer.FixLostKey, "%s is not the master_sign key that minions trust", custody.Path(a.dir, name))
	}
	return private, nil
}

func (a *Authority) ensureMasterSigning(ctx context.Context, c Caller) error {
	if held, err := state.Read(ctx, a.db, (*state.View).MasterSigning); held != nil || err != nil {
		return err
	}
	private, err := a.keys.Store.Generate(ca.RSA3072, "master_sign")
	if err != nil {
		return err
	}
	public, err := masterSigningKey(private)
	if err != nil {
		return err
	}
	if err := a.keys.Store.Save(masterSigningName(public), private); err != nil {
		return err
	}
	_, err = a.commit.Change(ctx, c, func(tx *state.Tx) error {
		if tx.MasterSigning() == nil {
			putMasterSigning(tx, pb.Action_ACTION_INITIALIZED, public)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return a.keepEndorsement(ctx)
}

func putMasterSigning(tx *state.Tx, action pb.Action, public keystore.Key) {
	tx.RevokeAll(pb.Role_ROLE_AUTHORITY, endorsementHolder, state.ReasonSuperseded)
	tx.PutMasterSigning(&pb.MasterSigning{PublicKey: public.Text, Generated: action == pb.Action_ACTION_INITIALIZED})
	tx.Log(&pb.Event{Action: action, Kind: pb.Kind_KIND_SALT, Fingerprint: keystore.Fingerprint(public.Text), Detail: "the master_sign key"})
}

// ImportMasterSigning adopts the master_sign key that a fleet's minions already trust.
func (a *Authority) ImportMasterSigning(ctx context.Context, c Caller, r *pb.ImportMasterSigningRequest) (*pb.ImportMasterSigningResponse, error) {
	if err := c.RequireFullAdmin(); err != nil {
		return nil, err
	}
	private, err := keyfile.Parse(r.GetPrivateKey())
	var public keystore.Key
	if err == nil {
		public, err = masterSigningKey(private)
	}
	if err != nil {
		return nil, errkind.Invalid.Errorf("the master_sign key: %w", err)
	}
	reply := &pb.ImportMasterSigningResponse{Signing: &pb.MasterSigning{PublicKey: public.Text}}
	check := func(v *state.View) error {
		held := v.MasterSigning()
		if reply.Changed = held.GetPublicKey() != public.Text; !reply.GetChanged() {
			reply.Signing = held
		} else if held.GetUsed() {
			return errkind.Conflict.Errorf("a master's key is already signed with the master_sign key %s, and minions trust only one; "+
				"give them the one that `fleetpki master signing-key` prints", keystore.Fingerprint(held.GetPublicKey()))
		}
		return nil
	}
	if err := a.db.View(ctx, check); err != nil || r.GetDryRun() {
		return reply, err
	}
	// Written even if the record stands, so that an import also mends a lost file.
	if err := a.keys.Store.Save(masterSigningName(public), private); err != nil {
		return nil, err
	}
	_, err = a.commit.Change(ctx, c, func(tx *state.Tx) error {
		err := check(&tx.View)
		if err == nil && reply.GetChanged() {
			putMasterSigning(tx, pb.Action_ACTION_IMPORTED, public)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return reply, errors.Join(a.signer.RefreshCRLs(ctx), a.keepEndorsement(ctx))
}
