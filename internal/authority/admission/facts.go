package admission

import (
	"crypto/x509"
	"errors"
	"slices"
	"time"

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

// retryWindow is how long a renewal that its agent never received is given out again.
const retryWindow = 24 * time.Hour

// Renewal is a live certificate that its agent has used. It gets what it had, and no more.
type Renewal struct{ Peer state.Peer }

// Candidate returns the host that the certificate is for.
func (f Renewal) Candidate() Candidate {
	c := Host(ca.SubjectOf(f.Peer.Certificate))
	c.renews = true
	return c
}

func (f Renewal) grant(v *state.View, x Context, c Candidate) (grant, error) {
	name, shown := c.subject.Name, f.Peer.Issuance
	host := v.Host(name)
	// A name that was cleaned must not renew itself back into existence.
	if shown.GetGrant().GetRole() != pb.Role_ROLE_AGENT || shown.GetGrant().GetName() != name || state.HostState(host) != pb.State_STATE_SIGNED {
		return grant{}, errkind.Conflict.Errorf("%q is not on record as a signed host, so it cannot be renewed; enrol it again", name)
	}
	if err := ca.CheckName(name); err != nil {
		return grant{}, errkind.Conflict.Errorf("this imported certificate cannot be renewed (%w); enrol the host under another certname", err)
	}
	current, err := x509.ParseCertificate(host.GetCertificate())
	if err != nil || !ca.SameKey(current.PublicKey, c.subject.PublicKey) {
		return grant{}, errkind.Conflict.Errorf("%s has since been certified for another key, so this one cannot be renewed; enrol it again", name)
	}
	if err := CheckKey(v, name, c.identity); err != nil {
		return grant{}, err
	}
	if _, amended := nextSubject(v, current); !amended && !current.Equal(f.Peer.Certificate) && x.Earliest.Sub(current.NotBefore.Add(ca.Backdate)) < retryWindow && x.Now.Before(current.NotAfter) {
		return grant{unchanged: true, current: current}, nil
	}
	return renewal(v, x, host, current)
}

// renewal grants a host what its latest certificate has, within the bounds that were recorded with that.
// An older one of the same key does not count, or it would bring back what an admin has amended.
func renewal(v *state.View, x Context, host *pb.Host, current *x509.Certificate) (grant, error) {
	bounds := v.ServedIssuance(host)
	subject, amended := nextSubject(v, current)
	g := grant{rule: bounds.GetRule(), terms: bounds.GetTerms(), subject: subject, kept: subject, renews: true, forFrontend: bounds.GetForFrontend(), current: current}
	if until := bounds.GetGrantedUntil(); until != nil {
		g.until = until.AsTime()
	}
	// An agent asks on every run in its last 30 days. That is no reason for a certificate that would last hardly any longer.
	ttl := g.terms.GetCertTtl().AsDuration()
	atEnd := x.Now.Before(g.until) && g.until.Sub(current.NotAfter) < time.Second
	fresh := ttl > 0 && current.NotAfter.Sub(x.Now) > ttl/10*9
	if g.unchanged = (atEnd || fresh) && !amended && ca.IssuedBy(current, x.Trust.Issuers[0]); g.unchanged {
		return g, nil
	}
	return g, CheckPace(v, &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: host.GetName()}, x.Now, x.Earliest)
}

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
		if _, amended := nextSubject(v, current); !amended && !ca.RenewalDue(current, x.Trust.Issuers[0], x.Now) {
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
	g.spend = func(tx *state.Tx, _ *x509.Certificate) {
		if handedOn != nil {
			handedOn.HandedOn = nil
			tx.PutIssuance(handedOn)
		}
	}
	return g, nil
}
