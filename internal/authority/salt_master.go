package authority

import (
	"context"
	"crypto"
	"errors"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// RegisterMaster records the key of a frontend's Salt master, and signs it if
// the frontend's token said so. Minions trust a signed key for ever, so each
// join buys one.
func (a *Authority) RegisterMaster(ctx context.Context, c Caller, text []byte) (*pb.RegisterMasterResponse, error) {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return nil, err
	}
	key, err := keystore.ParseKey(text)
	if err != nil {
		return nil, errkind.Invalid.Errorf("master.pub: %w", err)
	}
	next := &pb.Master{Frontend: c.Grant.GetName(), Identity: key.Identity}
	if next.Text, err = keystore.MasterText(key); err != nil {
		return nil, err
	}
	if words := strings.Fields; !slices.Equal(words(key.Text), words(next.GetText())) {
		next.Spelling = key.Text
	}
	reply := &pb.RegisterMasterResponse{Master: next}
	if c.Grant.GetSaltMaster() {
		if reply.Signing, err = a.signMaster(ctx, next); err != nil {
			return nil, err
		}
	}
	_, err = a.commit.Change(ctx, c, func(tx *state.Tx) (err error) {
		reply.Master, err = putMaster(tx, next, reply.GetSigning())
		return err
	})
	if errkind.Of(err) == errkind.Conflict {
		return nil, a.commit.Refuse(ctx, c, pb.Kind_KIND_FRONTEND, c.Grant.GetName(), err)
	}
	if err != nil {
		return nil, err
	}
	if err := a.keepEndorsement(ctx); err != nil {
		a.log.Error("cannot vouch for the Salt master's key, and will try again in a minute", "error", err)
	}
	return reply, nil
}

// signMaster fills in the signatures, and returns the key that made them.
func (a *Authority) signMaster(ctx context.Context, master *pb.Master) (*pb.MasterSigning, error) {
	signing, err := state.Read(ctx, a.db, (*state.View).MasterSigning)
	if err != nil {
		return nil, err
	}
	private, err := a.readMasterSigningKey(signing)
	if err != nil {
		return nil, a.keys.Failed(err)
	}
	private = a.keys.Watched(private)
	var sha1Err, sha224Err error
	master.SignatureSha1, sha1Err = keystore.SignMaster(private, master.GetText(), crypto.SHA1)
	master.SignatureSha224, sha224Err = keystore.SignMaster(private, master.GetText(), crypto.SHA224)
	return signing, errors.Join(sha1Err, sha224Err)
}

// putMaster returns the record that holds once next, signed by signing if at all, is registered.
func putMaster(tx *state.Tx, next *pb.Master, signing *pb.MasterSigning) (*pb.Master, error) {
	switch held := tx.Master(next.GetFrontend()); {
	case signing != nil && signing.GetPublicKey() != tx.MasterSigning().GetPublicKey():
		return nil, errkind.Unavailable.Errorf("the master_sign key has just been replaced; try again")
	case held.GetIdentity() == next.GetIdentity() && (signing != nil || held.GetSpelling() == next.GetSpelling()):
		return held, nil
	case held.GetSignatureSha1() != "":
		return nil, errkind.Conflict.Errorf("the master beside %s has the key %s, but its token was spent on %s; put that key back, "+
			"or join again with a token from `fleetpki token create --role frontend --name %[1]s --salt-master --replace`",
			next.GetFrontend(), keystore.Fingerprint(next.GetText()), keystore.Fingerprint(held.GetText()))
	}
	next.Since = timestamppb.New(tx.Now())
	event := &pb.Event{
		Action: pb.Action_ACTION_MASTER_REGISTERED, Kind: pb.Kind_KIND_FRONTEND, Name: next.GetFrontend(),
		Fingerprint: keystore.Fingerprint(next.GetText()),
	}
	if signing != nil {
		event.Action, event.Detail = pb.Action_ACTION_MASTER_SIGNED, "by the master_sign key "+keystore.Fingerprint(signing.GetPublicKey())
		held := tx.MasterSigning()
		held.Used, signing.Used = true, true
		tx.PutMasterSigning(held)
	}
	tx.PutMaster(next)
	tx.Log(event)
	return next, nil
}

// Masters returns the keys of the Salt masters, and the key that signs them.
func (a *Authority) Masters(ctx context.Context, c Caller) (*pb.ListMastersResponse, error) {
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return nil, err
	}
	return state.Read(ctx, a.db, func(v *state.View) *pb.ListMastersResponse {
		return &pb.ListMastersResponse{Signing: v.MasterSigning(), Masters: v.LiveMasters(a.now())}
	})
}
