package admission

import (
	"crypto/x509"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// The rules that an issuance records.
const (
	ruleAdmin    = "admin"
	ruleAutosign = "autosign"
	ruleToken    = "token"
	rulePolicy   = "policy"
	ruleCompiler = "compiler"
)

// Admin is the word of an admin or a salt-api user.
type Admin struct {
	Caller commit.Caller
	// Named says that the admin wrote out this host's name, and left it neither to a glob nor to "all".
	Named         bool
	AllowAltNames bool
	// Preseeds says that the admin brings a Salt key for an id that it takes to be free.
	Preseeds bool
	// Until, if set, is the end that the admin gives the host.
	Until time.Time
	// Detail goes into the audit trail.
	Detail string
}

func (f Admin) grant(_ *state.View, x Context, c Candidate) (grant, error) {
	g := grant{rule: ruleAdmin, detail: f.Detail, by: f.Caller, subject: c.subject, until: f.Until, allows: x.Allows()}
	g.allows.AltNames = g.allows.AltNames || f.AllowAltNames
	// An admin chooses among the keys of a Salt id, but signs only a request that waits.
	g.replaces = c.kind == pb.Kind_KIND_SALT && !f.Preseeds
	if f.Named {
		g.onPurpose = Names(c.subject)
	}
	return g, f.Caller.Require(pb.Role_ROLE_ADMIN)
}

// Autosign is what the autosign setting, or Salt's autosign list, makes of a candidate.
type Autosign struct {
	Sign bool
	// Reason says which line or program admits it, or why none does.
	Reason string
}

func (f Autosign) grant(_ *state.View, x Context, c Candidate) (grant, error) {
	g := grant{rule: ruleAutosign, detail: commit.Clip(f.Reason, maxReason), subject: c.subject, allows: x.Allows(), holds: true}
	if !f.Sign {
		return g, errors.New(f.Reason)
	}
	return g, nil
}

// minPoolCompilerTTL is longer than a frontend's own certificate in a pool, since each renewal costs the compiler a reload.
const minPoolCompilerTTL = 24 * time.Hour

// Compiler is a frontend that asks for the compiler beside it. The frontend's own token granted the names.
type Compiler struct{ Frontend *pb.Grant }

func (f Compiler) grant(v *state.View, x Context, c Candidate) (g grant, err error) {
	name, subject := c.subject.Name, c.subject
	host := v.Host(name)
	// This is the certificate that a replaced frontend left to the next.
	var handedOn *pb.Issuance
	for _, issuance := range v.IssuedTo(pb.Role_ROLE_AGENT, name) {
		if issuance.GetHandedOn() != nil {
			handedOn = issuance
		}
	}
	switch state.HostState(host) {
	case pb.State_STATE_REVOKED:
		return g, errkind.Conflict.Errorf("the certificate of %s is revoked; to give the compiler a new key and certificate, run `fleetpki clean --kind puppet %[1]s`", name)
	case pb.State_STATE_SIGNED:
		current, err := x509.ParseCertificate(host.GetCertificate())
		if err != nil || !c.isKeyOf(host) {
			return g, errkind.Conflict.Errorf("%s is certified for another key than the one in the compiler's ssldir; put that key back, or run `fleetpki clean --kind puppet %[1]s`", name)
		}
		if _, amended := nextSubject(v, current); !amended && !ca.RenewalDue(current, x.Trust.SignerFor(name), x.Now) {
			return grant{unchanged: true, current: current}, nil
		}
		if g, err = renewal(v, x, host, current); err != nil {
			return g, err
		}
		subject = g.subject
	default:
		g.rule = ruleCompiler
		if former, err := x509.ParseCertificate(handedOn.GetHandedOn()); err == nil && ca.SameKey(former.PublicKey, subject.PublicKey) {
			subject = ca.SubjectOf(former)
		}
	}
	subject.AltNames = ca.SortAltNames(slices.Concat(subject.AltNames.Plain(), x.Trust.ServerNames(f.Frontend).Besides(name).Plain()))
	// Anyone can leave a request under a name, and that must not lock the compiler out.
	g.subject, g.kept, g.displaces, g.forFrontend, g.detail = subject, subject, true, true, "for its compiler"
	if ttl := f.Frontend.GetPool().GetCertTtl(); ttl != nil {
		g.terms = &pb.Terms{CertTtl: durationpb.New(max(ttl.AsDuration(), minPoolCompilerTTL))}
	}
	g.spend = func(tx *state.Tx, _ *x509.Certificate) {
		if handedOn != nil {
			handedOn.HandedOn = nil
			tx.PutIssuance(handedOn)
		}
	}
	return g, nil
}
