package saltmaster

import (
	"context"
	"crypto"
	"crypto/rsa"
	"crypto/x509"
	"errors"
	"net/url"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/cluster"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/feed"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Masters keeps the keys of the Salt masters, and the key that signs them. It is safe for concurrent use.
type Masters struct {
	db      *state.DB
	clock   *commit.Clock
	commit  *commit.Committer
	keys    *signer.Keyring
	signer  *signer.Signer
	feed    *feed.Feed
	cluster *cluster.Cluster
}

// New returns the masters in the store that m commits to.
func New(m *commit.Committer, keys *signer.Keyring, s *signer.Signer, f *feed.Feed, c *cluster.Cluster) *Masters {
	return &Masters{db: m.DB, clock: m.Clock, commit: m, keys: keys, signer: s, feed: f, cluster: c}
}

// List returns the keys of the Salt masters, and the key that signs them.
func (m *Masters) List(ctx context.Context, c commit.Caller) (*pb.ListMastersResponse, error) {
	if err := c.RequireReader(); err != nil {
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

// generate makes a master_sign key, and returns its public half once the private one is durable.
func (m *Masters) generate() (keystore.Key, error) {
	private, err := m.keys.Store.Generate(ca.RSA3072, "master_sign")
	if err != nil {
		return keystore.Key{}, err
	}
	public, err := masterSigningKey(private)
	if err != nil {
		return public, err
	}
	return public, m.keys.SaveMasterSigningKey(public, private)
}

// EnsureSigning makes a master_sign key if there is none.
func (m *Masters) EnsureSigning(ctx context.Context, c commit.Caller) error {
	if held, err := state.Read(ctx, m.db, (*state.View).MasterSigning); held != nil || err != nil {
		return err
	}
	public, err := m.generate()
	if err != nil {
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
		if reply.Changed = !slices.Contains(signer.MasterSigningKeys(held), public.Text); !reply.GetChanged() {
			reply.Signing = held
		} else if held.GetUsed() || held.GetRotated() != nil {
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
			return m.clock.Earliest().Sub(ca.SignedAt(i.GetNotBefore().AsTime())) > 24*time.Hour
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
