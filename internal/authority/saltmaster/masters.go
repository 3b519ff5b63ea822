package saltmaster

import (
	"context"
	"crypto"
	"crypto/rsa"
	"crypto/x509"
	"errors"
	"net/url"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Masters keeps the keys of the Salt masters, and the key that signs them. It is safe for concurrent use.
type Masters struct {
	db     *state.DB
	clock  *commit.Clock
	commit *commit.Committer
	keys   *signer.Keyring
	signer *signer.Signer
}

// New returns the masters in the store that m commits to.
func New(m *commit.Committer, keys *signer.Keyring, s *signer.Signer) *Masters {
	return &Masters{db: m.DB, clock: m.Clock, commit: m, keys: keys, signer: s}
}

// Register records the key of a frontend's Salt master, and signs it if
// the frontend's token said so. Minions trust a signed key for ever, so each
// join buys one.
func (m *Masters) Register(ctx context.Context, c commit.Caller, text []byte) (*pb.RegisterMasterResponse, error) {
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
		if reply.Signing, err = m.signMaster(ctx, next); err != nil {
			return nil, err
		}
	}
	_, err = m.commit.Change(ctx, c, func(tx *state.Tx) (err error) {
		reply.Master, err = putMaster(tx, next, reply.GetSigning())
		return err
	})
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

// signMaster fills in the signatures, and returns the key that made them.
func (m *Masters) signMaster(ctx context.Context, master *pb.Master) (*pb.MasterSigning, error) {
	signing, err := state.Read(ctx, m.db, (*state.View).MasterSigning)
	if err != nil {
		return nil, err
	}
	private, err := m.keys.MasterSigner(signing)
	if err != nil {
		return nil, err
	}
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

// List returns the keys of the Salt masters, and the key that signs them.
func (m *Masters) List(ctx context.Context, c commit.Caller) (*pb.ListMastersResponse, error) {
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return nil, err
	}
	return state.Read(ctx, m.db, func(v *state.View) *pb.ListMastersResponse {
		return &pb.ListMastersResponse{Signing: v.MasterSigning(), Masters: v.LiveMasters(m.clock.Now())}
	})
}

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

// EnsureSigning makes a master_sign key if there is none.
func (m *Masters) EnsureSigning(ctx context.Context, c commit.Caller) error {
	if held, err := state.Read(ctx, m.db, (*state.View).MasterSigning); held != nil || err != nil {
		return err
	}
	private, err := m.keys.Store.Generate(ca.RSA3072, "master_sign")
	if err != nil {
		return err
	}
	public, err := masterSigningKey(private)
	if err != nil {
		return err
	}
	if err := m.keys.SaveMasterSigningKey(public, private); err != nil {
		return err
	}
	_, err = m.commit.Change(ctx, c, func(tx *state.Tx) error {
		if tx.MasterSigning() == nil {
			putMasterSigning(tx, pb.Action_ACTION_INITIALIZED, public)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return m.KeepEndorsement(ctx)
}

func putMasterSigning(tx *state.Tx, action pb.Action, public keystore.Key) {
	tx.RevokeAll(pb.Role_ROLE_AUTHORITY, endorsementHolder, state.ReasonSuperseded)
	tx.PutMasterSigning(&pb.MasterSigning{PublicKey: public.Text, Generated: action == pb.Action_ACTION_INITIALIZED})
	tx.Log(&pb.Event{Action: action, Kind: pb.Kind_KIND_SALT, Fingerprint: keystore.Fingerprint(public.Text), Detail: "the master_sign key"})
}

// ImportSigning adopts the master_sign key that a fleet's minions already trust.
func (m *Masters) ImportSigning(ctx context.Context, c commit.Caller, r *pb.ImportMasterSigningRequest) (*pb.ImportMasterSigningResponse, error) {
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
	if err := m.db.View(ctx, check); err != nil || r.GetDryRun() {
		return reply, err
	}
	// Written even if the record stands, so that an import also mends a lost file.
	if err := m.keys.SaveMasterSigningKey(public, private); err != nil {
		return nil, err
	}
	_, err = m.commit.Change(ctx, c, func(tx *state.Tx) error {
		err := check(&tx.View)
		if err == nil && reply.GetChanged() {
			putMasterSigning(tx, pb.Action_ACTION_IMPORTED, public)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return reply, errors.Join(m.signer.RefreshCRLs(ctx), m.KeepEndorsement(ctx))
}

// The holders of endorsements have a space, so that they are no host's name.
const (
	endorsementHolder       = "fleetpki master_sign"
	masterEndorsementHolder = "fleetpki salt master"
)

// endorsementTTL is how long the certificate for such a key lasts.
const endorsementTTL = 365 * 24 * time.Hour

// MasterSigning returns the key by which a new minion is to verify its masters, or nil. Anyone may ask.
func (m *Masters) MasterSigning(ctx context.Context) (*pb.MasterSigning, error) {
	return state.Read(ctx, m.db, func(v *state.View) *pb.MasterSigning { return v.SigningForMinions(m.clock.Now()) })
}

// SoleMaster returns the one key that all Salt masters have, or nil. Anyone may ask.
func (m *Masters) SoleMaster(ctx context.Context) (*pb.Master, error) {
	return state.Read(ctx, m.db, func(v *state.View) *pb.Master { return v.SoleMaster(m.clock.Now()) })
}

// KeepEndorsement keeps a current certificate for the key by which a new minion knows its
// masters: the master_sign key, or else the one key that they all have. The minion needs
// such a certificate, since any node's could front the server that it asks.
func (m *Masters) KeepEndorsement(ctx context.Context) error {
	signing, err := m.MasterSigning(ctx)
	if err != nil {
		return err
	}
	if signing == nil {
		return m.endorseMaster(ctx)
	}
	if err := m.withdrawMasterEndorsement(ctx); err != nil || m.endorses(signing.GetCertificate()) {
		return err
	}
	d, err := m.signEndorsement(endorsementHolder, peerid.MasterSign(), signing.GetPublicKey())
	if err != nil {
		return err
	}
	_, err = m.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		if current := tx.MasterSigning(); current.GetPublicKey() == signing.GetPublicKey() {
			current.Certificate = d.Cert.Raw
			tx.PutMasterSigning(current)
			d.Record(tx, pb.Action_ACTION_SIGNED, "to vouch for the master_sign key")
		}
		return nil
	})
	return err
}

func (m *Masters) endorseMaster(ctx context.Context) error {
	var sole *pb.Master
	sound, today := false, 0
	if err := m.db.View(ctx, func(v *state.View) error {
		sole = v.SoleMaster(m.clock.Now())
		sound = m.endorses(sole.GetCertificate()) && m.signer.StillHolds(v, sole.GetCertificate())
		today = len(slices.DeleteFunc(v.IssuedTo(pb.Role_ROLE_AUTHORITY, masterEndorsementHolder), func(i *pb.Issuance) bool {
			return m.clock.Earliest().Sub(i.GetNotBefore().AsTime()) > 2*ca.Backdate
		}))
		return nil
	}); err != nil || sound {
		return err
	}
	// A frontend chooses its master's key, so it must not be able to fill the CRL by changing that.
	if sole == nil || today >= admission.MaxDailyIssues {
		return m.withdrawMasterEndorsement(ctx)
	}
	d, err := m.signEndorsement(masterEndorsementHolder, peerid.SaltMaster(), sole.GetText())
	if err != nil {
		return err
	}
	return m.signer.ChangeAndRefresh(ctx, commit.Itself, func(tx *state.Tx) error {
		if current := tx.SoleMaster(tx.Now()); current.GetIdentity() == sole.GetIdentity() && slices.Equal(current.GetCertificate(), sole.GetCertificate()) {
			tx.RevokeAll(pb.Role_ROLE_AUTHORITY, masterEndorsementHolder, state.ReasonSuperseded)
			current.Certificate = d.Cert.Raw
			tx.PutMaster(current)
			d.Record(tx, pb.Action_ACTION_SIGNED, "to vouch for the Salt master's key")
		}
		return nil
	})
}

func (m *Masters) withdrawMasterEndorsement(ctx context.Context) error {
	live, err := state.Read(ctx, m.db, func(v *state.View) bool {
		return len(v.LiveCertificates(pb.Role_ROLE_AUTHORITY, masterEndorsementHolder, m.clock.Now())) > 0
	})
	if !live {
		return err
	}
	return m.signer.ChangeAndRefresh(ctx, commit.Itself, func(tx *state.Tx) error {
		tx.RevokeAll(pb.Role_ROLE_AUTHORITY, masterEndorsementHolder, state.ReasonSuperseded)
		return nil
	})
}

// endorses reports whether a certificate is the active issuer's, and not due for renewal.
func (m *Masters) endorses(der []byte) bool {
	trust := m.db.Trust()
	held, err := x509.ParseCertificate(der)
	return err == nil && trust.Issuers[0].Equal(trust.Chain.IssuerOf(held)) && !ca.RenewalDue(held, trust.Issuers[0], m.clock.Now())
}

// signEndorsement gives the key no host name and no use as a client, so that its holder gains nothing by it.
func (m *Masters) signEndorsement(holder string, uri *url.URL, text string) (signer.Unrecorded, error) {
	public, err := keystore.ParseKey([]byte(text))
	if err != nil {
		return signer.Unrecorded{}, err
	}
	return m.signer.Sign(ca.Subject{Name: holder, PublicKey: public.Public(), URI: uri}, ca.Server, &pb.Grant{Role: pb.Role_ROLE_AUTHORITY, Name: holder}, endorsementTTL)
}
