package saltmaster

import (
	"context"
	"crypto"
	"errors"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	noOrder    = pb.MasterOrder_MASTER_ORDER_UNSPECIFIED
	signOrder  = pb.MasterOrder_MASTER_ORDER_SIGN
	rekeyOrder = pb.MasterOrder_MASTER_ORDER_REKEY
)

var errMeanwhile = errkind.Unavailable.Errorf("the keys of the Salt masters have just changed; try again")

func isSigned(master *pb.Master) bool { return master.GetSignatureSha1() != "" }

// Register records the key of a frontend's Salt master. Minions trust a signed key for ever,
// so one is signed only for the frontend's token, and for each order of an admin.
func (m *Masters) Register(ctx context.Context, c commit.Caller, r *pb.RegisterMasterRequest) (*pb.RegisterMasterResponse, error) {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return nil, err
	}
	key, err := keystore.ParseKey(r.GetPublicKey())
	if err != nil {
		return nil, errkind.Invalid.Errorf("master.pub: %w", err)
	}
	offered := &pb.Master{Frontend: c.Grant.GetName(), Identity: key.Identity}
	if offered.Text, err = keystore.MasterText(key); err != nil {
		return nil, err
	}
	if words := strings.Fields; !slices.Equal(words(key.Text), words(offered.GetText())) {
		offered.Spelling = key.Text
	}
	reply, err := m.register(ctx, c, offered, r.GetOrder())
	if errkind.Of(err) == errkind.Conflict {
		return nil, m.commit.Refuse(ctx, c, pb.Kind_KIND_FRONTEND, c.Grant.GetName(), err)
	}
	if err != nil {
		return nil, err
	}
	if err := m.KeepEndorsement(ctx); err != nil {
		m.commit.Log.Error("cannot vouch for the Salt master's key, and will try again in a minute", "error", err)
	}
	return reply, nil
}

// register signs outside the write lock, and commits only if nothing has changed meanwhile.
func (m *Masters) register(ctx context.Context, c commit.Caller, offered *pb.Master, answers pb.MasterOrder) (*pb.RegisterMasterResponse, error) {
	var held *pb.Master
	var signing *pb.MasterSigning
	if err := m.db.View(ctx, func(v *state.View) error {
		held = v.Master(offered.GetFrontend())
		signing = v.SigningOf(held)
		return nil
	}); err != nil {
		return nil, err
	}
	record, signs, err := withKey(held, offered, answers, c.Grant.GetSaltMaster())
	if err == nil && signs {
		err = m.sign(offered, signing.GetPublicKey())
	}
	if err != nil {
		return nil, err
	}
	reply := &pb.RegisterMasterResponse{Master: record}
	_, err = m.commit.Change(ctx, c, func(tx *state.Tx) error {
		if !proto.Equal(held, tx.Master(offered.GetFrontend())) || signing.GetPublicKey() != tx.SigningOf(held).GetPublicKey() {
			return errMeanwhile
		}
		if signs && !isOrdered(held, answers) {
			if err := spendPoolSignature(tx, c.Grant.GetPool(), offered); err != nil {
				return err
			}
		}
		if !proto.Equal(held, record) {
			offered.Since = timestamppb.New(tx.Now())
			putMaster(tx, record, offered, signing)
		}
		if isSigned(record) {
			reply.Signing = tx.SigningOf(record)
		}
		return nil
	})
	return reply, err
}

func isOrdered(held *pb.Master, answers pb.MasterOrder) bool {
	return answers != noOrder && answers == held.GetOrder()
}

// spendPoolSignature keeps a pool's token to one key, which its masters share. Otherwise
// each master that has come and gone would leave a key behind that minions trust for ever.
func spendPoolSignature(tx *state.Tx, pool *pb.Pool, offered *pb.Master) error {
	if pool == nil {
		return nil
	}
	t := tx.Token(pool.GetTokenId())
	if t.GetSignedMaster() == offered.GetIdentity() {
		return nil
	}
	if t == nil || t.GetRevoked() || t.GetSignedMaster() != "" {
		return errkind.Conflict.Errorf("the token %s has only one master key signed, which all masters of its pool must share, and pays for no signature of the key %s beside %s",
			pool.GetTokenId(), keystore.Fingerprint(offered.GetText()), offered.GetFrontend())
	}
	t.SignedMaster = offered.GetIdentity()
	tx.PutToken(pool.GetTokenId(), t)
	return nil
}

// withKey returns the record that follows from held once a key is offered, and whether that key is to be
// signed first. answers is the order that the frontend has seen, and granted says that its token pays for a signature.
func withKey(held, offered *pb.Master, answers pb.MasterOrder, granted bool) (record *pb.Master, signs bool, err error) {
	ordered, same := isOrdered(held, answers), held.GetIdentity() == offered.GetIdentity()
	record = proto.CloneOf(held)
	switch staged := held.GetNext().GetIdentity() == offered.GetIdentity(); {
	case answers == rekeyOrder && (staged || same):
		// This is a repeat, which needs no further signature.
	case answers == rekeyOrder && ordered:
		record.Next, signs = offered, true
	case answers == rekeyOrder:
		return nil, false, errkind.Conflict.Errorf("no admin has asked for a new key for the master beside %s; run `%s`", offered.GetFrontend(), command("rekey", offered.GetFrontend()))
	case staged:
		record = record.GetNext()
	case same && isSigned(held):
		if ordered {
			record.Next = nil
		}
	case ordered || granted && !isSigned(held):
		record, signs, offered.Moved = offered, true, held.GetMoved()
	case isSigned(held):
		return nil, false, errkind.Conflict.Errorf("the master beside %s has the key %s, but the one that is signed is %s",
			offered.GetFrontend(), keystore.Fingerprint(offered.GetText()), keystore.Fingerprint(held.GetText()))
	case !same || held.GetSpelling() != offered.GetSpelling():
		record = offered
	}
	if record.Order = held.GetOrder(); ordered {
		record.Order = noOrder
	}
	return record, signs, nil
}

// sign fills in the signatures of a master's key.
func (m *Masters) sign(master *pb.Master, signingKey string) error {
	private, err := m.keys.MasterSigner(signingKey)
	if err != nil {
		return err
	}
	var sha1Err, sha224Err error
	master.SignatureSha1, sha1Err = keystore.SignMaster(private, master.GetText(), crypto.SHA1)
	master.SignatureSha224, sha224Err = keystore.SignMaster(private, master.GetText(), crypto.SHA224)
	return errors.Join(sha1Err, sha224Err)
}

// putMaster stores a record that the key offered has changed. That key has signatures only if they were just made, by signing.
func putMaster(tx *state.Tx, record, offered *pb.Master, signing *pb.MasterSigning) {
	event := &pb.Event{
		Action: pb.Action_ACTION_MASTER_REGISTERED, Kind: pb.Kind_KIND_FRONTEND, Name: record.GetFrontend(),
		Fingerprint: keystore.Fingerprint(offered.GetText()),
	}
	if isSigned(offered) {
		event.Action, event.Detail = pb.Action_ACTION_MASTER_SIGNED, "by the master_sign key "+keystore.Fingerprint(signing.GetPublicKey())
		held := tx.MasterSigning()
		held.Used = true
		tx.PutMasterSigning(held)
	}
	tx.PutMaster(record)
	tx.Log(event)
}

func command(words ...string) string {
	return display.Shell(append([]string{"fleetpki", "master"}, words...)...)
}
