package admission

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/identity"
	"github.com/fleetpki/fleetpki/internal/authority/policy"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// maxReason bounds the text that is stored with a decision.
const maxReason = 600

// Gate carries out what Decide admits. It alone signs hosts and accepts Salt keys. It is safe for concurrent use.
type Gate struct {
	commit   *commit.Committer
	signer   *signer.Signer
	now      func() time.Time
	config   func() *Config
	queue    policyQueue
	salt     saltQuestions
	stored   policy.Stored
	verifier *identity.Verifier
}

// NewGate returns a gate. config gives the one in force.
func NewGate(committer *commit.Committer, s *signer.Signer, now func() time.Time, config func() *Config) *Gate {
	g := &Gate{commit: committer, signer: s, now: now, config: config, verifier: identity.NewVerifier(now)}
	g.salt.working, g.salt.stop = context.WithCancel(context.Background())
	return g
}

// Verifier returns what checks JWTs, so that hosts and people share their issuers' keys.
func (g *Gate) Verifier() *identity.Verifier { return g.verifier }

// Policy returns the policy file as v has it.
func (g *Gate) Policy(v *state.View) (*policy.Policy, error) { return g.stored.In(v) }

func (g *Gate) context(v *state.View) (Context, error) {
	p, err := g.Policy(v)
	return Context{Config: g.config(), Policy: p, Trust: g.commit.DB.Trust(), Now: g.now(), Earliest: g.commit.Clock.Earliest()}, err
}

func (g *Gate) decide(v *state.View, c Candidate, facts Facts) Decision {
	x, err := g.context(v)
	if err != nil {
		return Decision{Outcome: TryLater, Reason: err}
	}
	return Decide(v, x, c, facts)
}

// Signing is a host's admission between the signature and the commit.
type Signing struct {
	Decision
	gate      *Gate
	candidate Candidate
	facts     Facts
	signed    signer.Unrecorded
}

// Prepare decides on a host, outside the write lock.
func (g *Gate) Prepare(ctx context.Context, c Candidate, facts Facts) (*Signing, error) {
	d, err := state.Read(ctx, g.commit.DB, func(v *state.View) Decision { return g.decide(v, c, facts) })
	return &Signing{Decision: d, gate: g, candidate: c, facts: facts}, err
}

// Sign signs the certificate, if the host is admitted. Nobody sees it until Commit.
func (s *Signing) Sign() (err error) {
	if s.Outcome == Admit {
		s.signed, err = s.gate.signer.SignHost(s.Profile.Subject, s.Profile.TTL, s.Profile.Until)
	}
	return err
}

// Commit decides again, since the store may have changed during the signing, and records
// the certificate if the host is still admitted with the same profile. Otherwise it writes nothing.
func (s *Signing) Commit(tx *state.Tx) Decision {
	if s.Outcome != Admit {
		return s.Decision
	}
	c, name := s.candidate, s.candidate.subject.Name
	d := s.gate.decide(&tx.View, c, s.facts)
	if d.Outcome != Admit {
		return d
	}
	if !reflect.DeepEqual(d.Profile, s.Profile) || !s.gate.commit.DB.Trust().IssuesLeaves(s.signed.Issuance.GetIssuerId()) {
		return Decision{Outcome: TryLater, Reason: errkind.Unavailable.Errorf("the certificate of %s changed just now; try again", name)}
	}
	host, action, digest := tx.Host(name), pb.Action_ACTION_SIGNED, c.requestDigest
	waited := host.GetRequest() != nil && c.isKeyOf(host)
	if d.grant.replaces {
		tx.RevokeAll(pb.Role_ROLE_AGENT, name, state.ReasonSuperseded)
	}
	if host.GetRequest() != nil && !waited {
		tx.Log(state.HostEvent(pb.Action_ACTION_REJECTED, host, "another key was admitted "+d.grant.detail))
	}
	if d.grant.renews {
		action, digest = pb.Action_ACTION_RENEWED, host.GetRequestDigest()
	} else if fingerprint := ca.FormatDigest(digest); digest != nil && (!waited || state.HostFingerprint(host) != fingerprint) {
		// The trail shows every request, also one that never waited.
		tx.Log(&pb.Event{Action: pb.Action_ACTION_REQUESTED, Kind: c.kind, Name: name, Fingerprint: fingerprint})
	}
	issuance := s.signed.Issuance
	issuance.Rule, issuance.Terms, issuance.ForFrontend = d.Rule, d.grant.terms, d.grant.forFrontend
	if !d.Profile.Until.IsZero() {
		issuance.GrantedUntil = timestamppb.New(d.Profile.Until)
	}
	d.Certificate = s.signed.Cert
	if d.grant.awaitsUse {
		issuance.AwaitsUse, issuance.KeyIdentity = d.Certificate.Raw, state.KeyIdentity(d.Certificate.PublicKey)
		s.signed.Record(tx, action, d.grant.detail)
		return d
	}
	if tx.Amendment(name) != nil {
		tx.PutAmendment(name, nil) // It is in this certificate, or was for an earlier holder of the name.
	}
	s.signed.Record(tx, action, d.grant.detail)
	tx.PutHost(&pb.Host{Name: name, Certificate: d.Certificate.Raw, Since: timestamppb.New(tx.Now()), RequestDigest: digest})
	if d.grant.spend != nil {
		d.grant.spend(tx, d.Certificate)
	}
	return d
}

// Certify takes one host through Prepare, Sign and Commit. The error is the
// decision's Reason, unless the store or the signing key failed.
func (g *Gate) Certify(ctx context.Context, caller commit.Caller, c Candidate, facts Facts) (Decision, error) {
	s, err := g.Prepare(ctx, c, facts)
	if err == nil {
		err = s.Sign()
	}
	d := s.Decision
	if err == nil && d.Outcome == Admit {
		_, err = g.commit.Change(ctx, caller, func(tx *state.Tx) error {
			d = s.Commit(tx)
			return nil
		})
	}
	if err != nil {
		return Decision{}, err
	}
	return d, d.Reason
}

// AcceptKey decides on the Salt key with an identity among claims. If that is admitted, claims become
// the keys of the id, with that one accepted and the others rejected. Otherwise it writes nothing.
func (g *Gate) AcceptKey(tx *state.Tx, id string, claims keystore.Claims, keyIdentity string, facts Facts) Decision {
	d := g.decide(&tx.View, Minion(id, keyIdentity), facts)
	if d.Outcome != Admit {
		return d
	}
	claims, err := claims.Accept(keyIdentity)
	if err != nil {
		return Decision{Outcome: Refuse, Reason: err}
	}
	old := tx.Minion(id)
	next := tx.WithClaims(id, old, claims)
	if key := state.AcceptedKey(next); state.AcceptedKey(old).GetIdentity() != keyIdentity {
		key.Rule, key.Terms = d.Rule, d.grant.terms
	}
	putKeys(tx, next, d.grant.detail)
	if d.grant.spend != nil {
		d.grant.spend(tx, nil)
	}
	return d
}

// PutKeys makes any change to the keys of a Salt id but the acceptance of one, and logs it with detail.
func PutKeys(tx *state.Tx, next *pb.Minion, detail string) error {
	if key := state.AcceptedKey(next); key != nil && key.GetIdentity() != state.AcceptedKey(tx.Minion(next.GetId())).GetIdentity() {
		return fmt.Errorf("a key of %q would be accepted without the admission decision", next.GetId())
	}
	putKeys(tx, next, detail)
	return nil
}

func putKeys(tx *state.Tx, next *pb.Minion, detail string) {
	old := tx.Minion(next.GetId())
	if proto.Equal(old, next) {
		return
	}
	tx.PutMinion(next)
	for _, event := range state.KeyEvents(old, next) {
		event.Detail = cmp.Or(event.GetDetail(), detail)
		tx.Log(event)
	}
}
