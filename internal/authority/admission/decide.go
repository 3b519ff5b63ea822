package admission

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/policy"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Candidate is a name and a key that ask to be admitted.
type Candidate struct {
	kind pb.Kind
	// subject is what a Puppet host asks to be certified as. Of a minion it has only the id.
	subject ca.Subject
	// identity is the key's, as [state.KeyIdentity] gives it.
	identity string
	// renews says that the agent renews its own certificate.
	renews bool
	// requestDigest is of the request that a certificate will answer, if there is one.
	requestDigest []byte
}

// Host returns the candidate for a certificate that no request asks for.
func Host(subject ca.Subject) Candidate {
	return Candidate{kind: pb.Kind_KIND_PUPPET, subject: subject, identity: state.KeyIdentity(subject.PublicKey)}
}

// Requester returns the candidate of a Puppet request. digest is the SHA-256 of the request as its agent sent it.
func Requester(request *ca.Request, digest []byte) Candidate {
	c := Host(request.Subject)
	c.renews, c.requestDigest = request.AutoRenew, digest
	return c
}

// Minion returns the candidate for the Salt key with an identity.
func Minion(id, identity string) Candidate {
	return Candidate{kind: pb.Kind_KIND_SALT, subject: ca.Subject{Name: id}, identity: identity}
}

// Outcome is what is to become of a candidate.
type Outcome int

const (
	// Refuse turns the candidate away.
	Refuse Outcome = iota
	// Hold leaves the candidate waiting, for an admin or until it asks again.
	Hold
	// TryLater means that a limit was reached, and the same request may yet succeed.
	TryLater
	// Admit lets the candidate in with the decision's profile.
	Admit
	// Unchanged means that the candidate already has all that it would get.
	Unchanged
)

// These are the codes of a decision's Reason. [rpc.Repeat] and [rpc.TokenRefused] are two more, which clients see.
const (
	// CompromisedKey is a key that was revoked as compromised.
	CompromisedKey errkind.Code = "compromised-key"
	// ReservedName is a name of an authority, a frontend or an admin.
	ReservedName errkind.Code = "reserved-name"
	// ProtectedExtension is one that only a rule, a token or an entitled admin can grant.
	ProtectedExtension errkind.Code = "protected-extension"
	// NameTaken is a name that another key holds or waits for, or that was revoked.
	NameTaken errkind.Code = "name-taken"
	// OutOfBounds is more than the CA, the settings or the admin can grant.
	OutOfBounds errkind.Code = "out-of-bounds"
	// NotGranted means that the facts do not speak for this candidate.
	NotGranted errkind.Code = "not-granted"
)

// Profile is what an admitted host is certified as.
type Profile struct {
	Subject ca.Subject
	TTL     time.Duration
	// Until, if set, is an end that neither this certificate nor any renewal of it passes.
	Until time.Time
}

// Decision is the answer to a candidate.
type Decision struct {
	Outcome Outcome
	// Rule is what admits it: admin, token, policy, autosign or compiler. A renewal keeps the first.
	Rule    string
	Profile Profile
	// Reason says why it is not admitted. It has a code, and names the fix.
	Reason error
	// Certificate is the one that a host has once the outcome is Unchanged, or Admit is committed.
	Certificate *x509.Certificate
	// Limit says why a certificate that is near its end stays Unchanged.
	Limit string

	grant grant
}

// Context is what a decision depends on besides the store.
type Context struct {
	*Config
	Policy *policy.Policy
	Trust  *state.Trust
	// Earliest is before Now while the clock is in doubt. Nothing counts as ended until it has by then.
	Now, Earliest time.Time
}

// Facts are verified evidence about a candidate.
type Facts interface {
	// grant returns the most that these facts allow the candidate, or why they allow nothing.
	grant(*state.View, Context, Candidate) (grant, error)
}

// grant is what some facts allow, before the invariants have been checked.
type grant struct {
	rule string
	// detail goes into the audit trail.
	detail string
	// by is the admin whose limits apply. The zero Caller has none.
	by commit.Caller

	// subject is what to certify. kept is the part of it that the host was granted before, which is not judged again.
	subject, kept ca.Subject
	// written are the extensions of subject that a rule or a token has set, whatever the host asked for.
	written []ca.Extension
	until   time.Time
	terms   *pb.Terms
	// allows says whether the rest may have alt names and authorization extensions.
	allows ca.Policy
	// onPurpose are the names that an admin wrote out. Only those may be reserved ones.
	onPurpose []string

	// renews lets the name's own key have another certificate, displaces drops another
	// key's waiting request, and replaces revokes whatever holds the name.
	renews, displaces, replaces bool
	forFrontend                 bool
	// awaitsUse leaves the host as it is, since the certificate is for a key that it has yet to use.
	awaitsUse bool
	// unchanged says that there is nothing to do. current is then the host's certificate, and limit the decision's.
	unchanged bool
	current   *x509.Certificate
	limit     string

	// holds leaves a candidate waiting where other facts would refuse it.
	holds bool
	// explain, if set, puts a failed invariant in the words of this way in.
	explain func(error) error
	// spend, if set, records that the evidence was used. It is given no certificate for a minion.
	spend func(*state.Tx, *x509.Certificate)
}

// Decide is the admission decision. It reads v, and has no effect.
func Decide(v *state.View, x Context, c Candidate, facts Facts) Decision {
	g, err := facts.grant(v, x, c)
	if err == nil && g.unchanged {
		return Decision{Outcome: Unchanged, Rule: g.rule, Certificate: g.current, Limit: g.limit}
	}
	// A broken invariant says more to a waiting host's admin than that autosign did not apply.
	if err == nil || g.holds {
		err = cmp.Or(g.checkInvariants(v, x, c), err)
	}
	if err == nil {
		profile := Profile{Subject: g.subject, TTL: x.lifetime(c.renews, g.until, g.terms.GetCertTtl().AsDuration()), Until: g.until}
		return Decision{Outcome: Admit, Rule: g.rule, Profile: profile, grant: g}
	}
	if errkind.CodeOf(err) == "" {
		err = NotGranted.Wrap(err)
	}
	switch code := errkind.CodeOf(err); {
	case errkind.Of(err) == errkind.Exhausted:
		return Decision{Outcome: TryLater, Reason: err}
	case g.holds && code != NameTaken && code != rpc.Repeat:
		return Decision{Outcome: Hold, Reason: err}
	case g.explain != nil:
		err = g.explain(err)
	}
	return Decision{Outcome: Refuse, Reason: err}
}

func (g grant) checkInvariants(v *state.View, x Context, c Candidate) error {
	if err := CheckKey(v, c.subject.Name, c.identity); err != nil {
		return err
	}
	if err := g.by.RequireNames(Names(g.subject)...); err != nil {
		return OutOfBounds.Wrap(err)
	}
	if c.kind == pb.Kind_KIND_SALT {
		return g.checkMinionID(v, c)
	}
	return cmp.Or(g.checkCertname(v, x, c), OutOfBounds.Wrap(g.checkSubject(x)), g.checkProtected(x), g.checkReserved(v, x))
}

// CheckKey refuses a key that was revoked as compromised. It does not say whose
// it was, since anyone can ask about any public key.
func CheckKey(v *state.View, name, identity string) error {
	if v.Compromised(identity) {
		return CompromisedKey.Wrap(errkind.Conflict.Errorf("this key was revoked as compromised, and is never admitted again; "+
			"remove Puppet's ssldir, or Salt's minion.pem and minion.pub, so that the host makes a new one, run `%s` if the name is listed, and enrol it again",
			display.Shell("fleetpki", "clean", name)))
	}
	return nil
}

// Names returns every name and address that a certificate for s would hold.
func Names(s ca.Subject) []string {
	return append(ca.SortAltNames(s.AltNames.Plain()).Plain(), s.Name)
}

// added returns the subject without the alt names and extensions that the host had before.
func (g grant) added() ca.Subject {
	kept := Names(g.kept)
	return ca.Subject{
		Name:       g.subject.Name,
		AltNames:   ca.SortAltNames(slices.DeleteFunc(ca.SortAltNames(g.subject.AltNames.Plain()).Plain(), func(name string) bool { return slices.Contains(kept, name) })),
		Extensions: without(g.subject.Extensions, g.kept.Extensions),
	}
}

// checkSubject holds a host against its end date, the CA's name constraints, which nobody can waive, and then against what is allowed.
func (g grant) checkSubject(x Context) error {
	if !g.until.IsZero() && !x.Now.Before(g.until) {
		return errkind.Conflict.Errorf("an admin signed %s only until %s; to let it enrol again, run `fleetpki clean --kind puppet %[1]s`", g.subject.Name, g.until.Format(time.RFC3339))
	}
	added := g.added()
	asked := ca.Subject{Name: added.Name, AltNames: added.AltNames, Extensions: without(added.Extensions, g.written)}
	if err := cmp.Or(x.Trust.Chain.CheckNames(x.Trust.SignerFor(g.subject.Name), g.subject), g.allows.Check(asked)); err != nil {
		return errkind.Invalid.Wrap(err)
	}
	// Such a certificate can match rules in Puppet's auth.conf, and so grant more than the admin itself has.
	if g.by.Limited() && slices.ContainsFunc(added.Extensions, ca.Extension.IsAuthorization) {
		return g.by.RequireFullAdmin()
	}
	return nil
}

// checkReserved keeps a certificate from passing for one of our servers, or for an admin.
func (g grant) checkReserved(v *state.View, x Context) error {
	for _, name := range Names(g.added()) {
		if name == g.kept.Name || !g.by.Limited() && slices.Contains(g.onPurpose, name) {
			continue
		}
		holder := x.reservedFor(v, name)
		if holder == "" {
			continue
		}
		kind := errkind.Conflict
		if g.by.Limited() {
			kind = errkind.Forbidden
		}
		fix := "run `fleetpki sign " + g.subject.Name + "`"
		if g.rule != ruleAdmin && !g.holds {
			fix = "have such an admin make a token that spells it out"
		} else if len(g.subject.AltNames.Besides(g.subject.Name).Plain()) > 0 {
			fix = "run `fleetpki sign --allow-alt-names " + g.subject.Name + "`"
		}
		return ReservedName.Wrap(kind.Errorf("%s is a name of %s, which only an admin without limits grants, and only on purpose; if this host is to have it, %s", name, holder, fix))
	}
	return nil
}

// reservedFor says whose name this is, unless any host may have it.
func (x Context) reservedFor(v *state.View, name string) string {
	switch {
	case slices.Contains(x.OwnNames, name), v.IsServerName(name, x.Earliest):
		return "an authority or a frontend"
	case slices.Contains(x.PuppetAdmins, name), len(v.LiveCertificates(pb.Role_ROLE_ADMIN, name, x.Earliest)) > 0:
		return "an admin"
	case v.ReservedUntil(name).After(x.Earliest):
		return "a frontend or an admin that has yet to join, or another authority's admin"
	default:
		return ""
	}
}

// checkCertname says why the candidate cannot have its name, if something else holds that.
func (g grant) checkCertname(v *state.View, x Context, c Candidate) error {
	host := v.Host(c.subject.Name)
	switch s := state.HostState(host); {
	case g.replaces:
		return OutOfBounds.Wrap(CheckFreeing(v, g.by, host, x.Earliest))
	case s == pb.State_STATE_REQUESTED && (g.displaces || c.isKeyOf(host)):
		return nil
	case s == pb.State_STATE_SIGNED && g.renews && c.isKeyOf(host):
		return nil
	case host == nil && g.forFrontend:
		return nil // The frontend's token has named the host, whatever serials an import has left.
	default:
		return c.checkFree(v, x.Earliest)
	}
}

// checkFree says why a name cannot take a new request, if it cannot.
func (c Candidate) checkFree(v *state.View, now time.Time) error {
	host := v.Host(c.subject.Name)
	conflict := func(code errkind.Code, format string) error {
		return code.Wrap(errkind.Conflict.Errorf(format, c.subject.Name))
	}
	switch s := state.HostState(host); {
	case s == pb.State_STATE_REQUESTED && c.isKeyOf(host):
		return conflict(rpc.Repeat, "%s already has a requested certificate (the same key has asked before); it waits for `fleetpki sign %[1]s`")
	case s == pb.State_STATE_REQUESTED:
		return conflict(NameTaken, "%s already has a requested certificate, for another key; if the host was rebuilt, run `fleetpki reject --kind puppet %[1]s` and let it ask again")
	case s == pb.State_STATE_SIGNED && c.isKeyOf(host):
		return conflict(rpc.Repeat, "%s already has a signed certificate (the same key has asked before); fetch it")
	case s == pb.State_STATE_SIGNED:
		return conflict(NameTaken, "%s already has a signed certificate, for another key; if the host was rebuilt, run `fleetpki clean %[1]s` and let it ask again")
	case s == pb.State_STATE_REVOKED:
		return conflict(NameTaken, "%s already has a revoked certificate; to let it enrol again, run `fleetpki clean %[1]s`")
	case v.HoldsSerials(c.subject.Name, now):
		return conflict(NameTaken, "%s already has a signed certificate, of which this authority has only the serial; if the host was rebuilt, run `fleetpki clean %[1]s` and let it ask again")
	default:
		return nil
	}
}

// isKeyOf reports whether a host's request or certificate is for the candidate's key.
func (c Candidate) isKeyOf(host *pb.Host) bool {
	if waiting := host.GetRequest(); waiting != nil {
		held, err := ca.DecodeRequest(waiting.GetDer())
		return err == nil && ca.SameKey(held.PublicKey, c.subject.PublicKey)
	}
	held, err := x509.ParseCertificate(host.GetCertificate())
	return err == nil && ca.SameKey(held.PublicKey, c.subject.PublicKey)
}

// CheckRevoking fails unless an admin covers every name in a host's certificate.
func CheckRevoking(by commit.Caller, host *pb.Host) error {
	if !by.Limited() {
		return nil
	}
	if cert, err := x509.ParseCertificate(host.GetCertificate()); err == nil {
		return by.RequireNames(Names(ca.SubjectOf(cert))...)
	}
	return nil
}

// CheckFreeing fails unless an admin may end a host's hold on its name, by cleaning or replacing it.
// That undoes any revocation of the name, so the admin must be one who could have made it.
func CheckFreeing(v *state.View, by commit.Caller, host *pb.Host, now time.Time) error {
	// A compiler is revoked with its frontend, and that is beyond any limited admin.
	const frontend = pb.Role_ROLE_FRONTEND
	if name := host.GetName(); by.Limited() && host.GetRevoked() && v.HasIssued(frontend, name) && len(v.LiveCertificates(frontend, name, now)) == 0 {
		return fmt.Errorf("%s was revoked as a frontend, and %w", name, by.RequireFullAdmin())
	}
	return CheckRevoking(by, host)
}

// checkMinionID is checkCertname for Salt. Keys that only wait hold no id.
func (g grant) checkMinionID(v *state.View, c Candidate) error {
	minion := v.Minion(c.subject.Name)
	if !g.replaces && holdsID(minion) {
		return NameTaken.Wrap(errkind.Conflict.Errorf("another key has or had the id %q; if the host was rebuilt, run `%s` and let it ask again",
			c.subject.Name, display.Shell("fleetpki", "clean", "--kind", "salt", c.subject.Name)))
	}
	return OutOfBounds.Wrap(CheckReinstating(v, g.by, minion))
}

func holdsID(minion *pb.Minion) bool {
	return slices.ContainsFunc(minion.GetKeys(), func(key *pb.SaltKey) bool {
		return key.GetState() == pb.State_STATE_ACCEPTED || key.GetState() == pb.State_STATE_REJECTED
	})
}

// CheckReinstating keeps a caller who could not have revoked a Salt key from accepting or deleting
// anything under its id. With the record of the revocation gone, that key could be accepted again.
func CheckReinstating(v *state.View, by commit.Caller, minion *pb.Minion) error {
	if by.MayReinstate() || !slices.ContainsFunc(minion.GetKeys(), func(key *pb.SaltKey) bool { return mayBeRevoked(v, minion, key) }) {
		return nil
	}
	return errkind.Forbidden.Errorf("a key of %q was revoked, and %s could not have done that, so cannot undo it; ask an admin", minion.GetId(), by.Grant.GetName())
}

// mayBeRevoked is true of a rejected key, unless it is known never to have been accepted. Of an imported one that is not known.
func mayBeRevoked(v *state.View, minion *pb.Minion, key *pb.SaltKey) bool {
	return key.GetState() == pb.State_STATE_REJECTED && v.ReachedStateBy(minion.GetId(), key) != pb.Action_ACTION_REJECTED
}

// revokedSince reports whether a machine stands revoked by a decision after since: in Puppet or in Salt, in any letter case.
func revokedSince(v *state.View, name string, since, now time.Time) bool {
	later := func(t *timestamppb.Timestamp) bool { return t != nil && t.AsTime().After(since) }
	for _, certname := range v.CertnameSpellings(name) {
		host := v.Host(certname)
		if host.GetRevoked() && later(host.GetSince()) {
			return true
		}
		// An import may have left only serials under the name.
		if host == nil && v.HoldsSerials(certname, now) && slices.ContainsFunc(v.IssuedTo(pb.Role_ROLE_AGENT, certname), func(i *pb.Issuance) bool { return later(i.GetRevocation().GetTime()) }) {
			return true
		}
	}
	return slices.ContainsFunc(v.MinionSpellings(name), func(id string) bool {
		minion := v.Minion(id)
		return state.AcceptedKey(minion) == nil && slices.ContainsFunc(minion.GetKeys(), func(key *pb.SaltKey) bool { return later(key.GetSince()) && mayBeRevoked(v, minion, key) })
	})
}
