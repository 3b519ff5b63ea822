package admission

import (
	"cmp"
	"crypto"
	"crypto/x509"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// retryWindow is how long a renewal that its agent never received is given out again.
const retryWindow = 24 * time.Hour

// Renewal is a live certificate that its agent has used. It gets what it had, and no more.
type Renewal struct{ Peer state.Peer }

// Renewing returns the candidate of a host that asks for a certificate in place of this one.
func Renewing(cert *x509.Certificate) Candidate {
	c := Host(ca.SubjectOf(cert))
	c.renews = true
	return c
}

func (f Renewal) grant(v *state.View, x Context, c Candidate) (grant, error) {
	if holder := f.Peer.Issuance.GetGrant(); holder.GetRole() != pb.Role_ROLE_AGENT || holder.GetName() != c.subject.Name {
		return grant{}, errNotSigned(c.subject.Name)
	}
	host, current, err := renewable(v, c)
	if err != nil {
		return grant{}, err
	}
	if !current.Equal(f.Peer.Certificate) && x.Earliest.Sub(ca.SignedAt(current.NotBefore)) < retryWindow && x.Now.Before(current.NotAfter) {
		if _, outdated := successor(v, x, host, current); !outdated {
			return grant{unchanged: true, current: current}, nil
		}
	}
	return renewal(v, x, host, current)
}

func errNotSigned(name string) error {
	return errkind.Conflict.Errorf("%q is not on record as a signed host, so it cannot be renewed; enrol it again", name)
}

// renewable returns the host whose name the candidate's key holds, with its latest certificate.
func renewable(v *state.View, c Candidate) (*pb.Host, *x509.Certificate, error) {
	name := c.subject.Name
	host := v.Host(name)
	// A name that was cleaned must not renew itself back into existence.
	if state.HostState(host) != pb.State_STATE_SIGNED {
		return nil, nil, errNotSigned(name)
	}
	if err := ca.CheckName(name); err != nil {
		return nil, nil, errkind.Conflict.Errorf("this imported certificate cannot be renewed (%w); enrol the host under another certname", err)
	}
	current, err := x509.ParseCertificate(host.GetCertificate())
	if err != nil || !ca.SameKey(current.PublicKey, c.subject.PublicKey) {
		return nil, nil, errkind.Conflict.Errorf("%s has since been certified for another key, so this one cannot be renewed; enrol it again", name)
	}
	return host, current, CheckKey(v, name, c.identity)
}

// renewal grants a host what its latest certificate has, within the bounds that were recorded with that.
// An older one of the same key does not count, or it would bring back what an admin has amended.
func renewal(v *state.View, x Context, host *pb.Host, current *x509.Certificate) (grant, error) {
	g, outdated := successor(v, x, host, current)
	// An agent asks on every run in its last 30 days. That is no reason for a certificate that would last hardly any longer.
	ttl := g.terms.GetCertTtl().AsDuration()
	fresh := ttl > 0 && current.NotAfter.Sub(x.Now) > ttl/10*9
	if g.unchanged = (g.atEnd(x) || fresh) && !outdated; g.unchanged {
		return g, nil
	}
	return g, checkHostPace(v, x, host.GetName())
}

// successor returns the grant of a host's next certificate. outdated says that the host was amended, or that its issuer is being replaced.
func successor(v *state.View, x Context, host *pb.Host, current *x509.Certificate) (g grant, outdated bool) {
	bounds := v.ServedIssuance(host)
	subject, amended := nextSubject(v, current)
	g = grant{rule: bounds.GetRule(), terms: bounds.GetTerms(), subject: subject, kept: subject, renews: true, forFrontend: bounds.GetForFrontend(), current: current}
	if until := bounds.GetGrantedUntil(); until != nil {
		g.until = until.AsTime()
	}
	return g, amended || !ca.IssuedBy(current, x.Trust.SignerFor(host.GetName()))
}

// atEnd reports whether the current certificate already lasts until the end that an admin gave the host, which has yet to come.
func (g grant) atEnd(x Context) bool {
	return x.Now.Before(g.until) && g.until.Sub(g.current.NotAfter) < time.Second
}

func checkHostPace(v *state.View, x Context, name string) error {
	return CheckPace(v, &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: name}, x.Now, x.Earliest)
}

// CheckIn is a statement that a host's key has signed. Unlike a Renewal it gets a certificate only when one
// is due, and also for a while after the last one has ended.
type CheckIn struct {
	Within time.Duration
	// NewKey, if set, is to take the place of the host's.
	NewKey crypto.PublicKey
}

func (f CheckIn) grant(v *state.View, x Context, c Candidate) (grant, error) {
	host, current, err := renewable(v, c)
	if err != nil {
		return grant{}, err
	}
	name := host.GetName()
	g, outdated := successor(v, x, host, current)
	again := fmt.Sprintf("run `fleetpki clean --kind puppet %s`, and enrol it again", name)
	switch served := v.ServedIssuance(host); {
	case served == nil || served.GetRevocation() != nil:
		return g, errkind.Conflict.Errorf("the certificate of %s was revoked, or its CA retired; %s", name, again)
	case x.Earliest.After(current.NotAfter.Add(x.RenewalGrace)):
		return g, errkind.Conflict.Errorf("the certificate of %s ended at %s, and the grace for renewing it is over; %s", name, current.NotAfter.Format(time.RFC3339), again)
	case f.NewKey == nil && !outdated && !f.endIsNear(v, x, &g):
		g.unchanged = true
		return g, nil
	case x.NoRenewal:
		return g, errkind.Conflict.Errorf("%s is due a new certificate, but renewal is off on this authority; start that without --no-renewal, or %s", name, again)
	case f.NewKey != nil:
		return f.rekey(v, x, g)
	case x.Now.After(current.NotAfter):
		return g, cmp.Or(checkNoLostRevocation(v, name), checkHostPace(v, x, name))
	default:
		return g, checkHostPace(v, x, name)
	}
}

// checkNoLostRevocation fails while a restore may have lost the revocation of a host. Made again, that reaches
// the renewals of a live certificate, but neither a new key nor what follows a certificate that had ended.
func checkNoLostRevocation(v *state.View, name string) error {
	if v.Epoch() == nil {
		return nil
	}
	if frontend := v.AwaitedHandOver(); frontend != "" {
		return errkind.Conflict.Errorf("the authority was restored from a backup, and the frontend %s has yet to say which hosts were revoked after that; have an admin see `fleetpki status`, and try again", frontend)
	}
	if hasLoss(v, name, func(loss *pb.Loss) bool {
		return loss.GetIssuance().GetRevocation() != nil && !v.Resolved(loss, time.Time{})
	}) {
		return errkind.Conflict.Errorf("a frontend says that a restore lost the revocation of %s; have an admin decide on that with `fleetpki settle`", name)
	}
	return nil
}

// endIsNear reports whether the end of the current certificate calls for another. If none could last longer, g says why.
func (f CheckIn) endIsNear(v *state.View, x Context, g *grant) bool {
	end, signed := g.current.NotAfter, ca.SignedAt(g.current.NotBefore)
	switch {
	case x.Now.After(end):
		return true
	case end.Sub(x.Now) > f.Within:
		return false
	case g.atEnd(x):
		g.limit = "an admin has given the host that end, and no renewal passes it"
	case !x.Trust.SignerFor(g.subject.Name).NotAfter.After(end):
		g.limit = "its CA ends then too; have an admin run `fleetpki ca extend`"
	default:
		// A window that is longer than the lifetime would renew at each tick of the timer, so renewals are kept apart.
		return x.Now.Sub(signed) > min(end.Sub(signed)/10, 24*time.Hour) || len(v.UnrevokedCertificates(pb.Role_ROLE_AGENT, g.subject.Name)) == 1
	}
	return false
}

// rekey grants a certificate for the new key, which changes nothing for the host until FinishRekey.
func (f CheckIn) rekey(v *state.View, x Context, g grant) (grant, error) {
	name, identity := g.subject.Name, state.KeyIdentity(f.NewKey)
	if g.forFrontend {
		return g, errkind.Conflict.Errorf("a frontend keeps the ssldir of %s; to give its compiler a new key, run `fleetpki clean --kind puppet %[1]s`", name)
	}
	if ca.SameKey(f.NewKey, g.current.PublicKey) {
		return g, errkind.Conflict.Errorf("%s has that key already; a rekey takes a new one", name)
	}
	if err := cmp.Or(CheckKey(v, name, identity), checkNoLostRevocation(v, name)); err != nil {
		return g, err
	}
	if waiting := AwaitingUse(v, name, identity); waiting != nil && x.Now.Before(waiting.NotAfter) {
		return grant{unchanged: true, current: waiting}, nil
	}
	g.subject.PublicKey, g.awaitsUse, g.detail = f.NewKey, true, "for a new key, which has yet to be used"
	return g, checkHostPace(v, x, name)
}

// AwaitingUse returns the latest unrevoked certificate that a rekey has given the key with an identity, or nil.
func AwaitingUse(v *state.View, name, identity string) (latest *x509.Certificate) {
	for _, i := range v.UnrevokedCertificates(pb.Role_ROLE_AGENT, name) {
		if i.GetKeyIdentity() != identity || v.ServedIssuance(&pb.Host{Name: name, Certificate: i.GetAwaitsUse()}) == nil {
			continue
		}
		if cert, err := x509.ParseCertificate(i.GetAwaitsUse()); err == nil && (latest == nil || cert.NotAfter.After(latest.NotAfter)) {
			latest = cert
		}
	}
	return latest
}

// FinishRekey makes the certificate that waits for a key the host's, and revokes the host's others.
// The caller has seen that key in use. It is no error that this has been done already.
func FinishRekey(tx *state.Tx, name, identity string) error {
	host := tx.Host(name)
	if state.HostIdentity(host) == identity {
		return nil
	}
	cert := AwaitingUse(&tx.View, name, identity)
	old, err := x509.ParseCertificate(host.GetCertificate())
	if cert == nil || err != nil || host.GetRevoked() {
		return errNotSigned(name)
	}
	// An old key that has leaked may have asked for this one.
	if err := cmp.Or(CheckKey(&tx.View, name, state.KeyIdentity(old.PublicKey)), CheckKey(&tx.View, name, identity)); err != nil {
		return err
	}
	// An admin may have amended the host since the certificate was signed.
	next, _ := nextSubject(&tx.View, old)
	next.PublicKey = cert.PublicKey
	tx.PutAmendment(name, difference(ca.SubjectOf(cert), next))

	host = &pb.Host{Name: name, Certificate: cert.Raw, Since: timestamppb.New(tx.Now())}
	tx.PutHost(host)
	tx.Log(state.HostEvent(pb.Action_ACTION_RENEWED, host, "it has begun to use its new key"))
	served := tx.ServedIssuance(host)
	for _, i := range tx.UnrevokedCertificates(pb.Role_ROLE_AGENT, name) {
		if i.GetIssuerId() == served.GetIssuerId() && string(i.GetSerial()) == string(served.GetSerial()) {
			i.AwaitsUse = nil
			tx.PutIssuance(i)
		} else {
			tx.Revoke(i, state.ReasonSuperseded)
		}
	}
	return nil
}
