package admission

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/policy"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/state"
)

// maxExtensions bounds what a token or an amendment can have the CA write.
const maxExtensions = 64

// ReadExtensions returns the extensions that are given by short name or OID, in the order of those.
func ReadExtensions(values map[string]string) (extensions []ca.Extension, err error) {
	if len(values) > maxExtensions {
		return nil, errkind.Invalid.Errorf("a host takes %d extensions at most", maxExtensions)
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		e, err := ca.NewExtension(name, values[name])
		if err != nil {
			return nil, errkind.Invalid.Wrap(err)
		}
		if len(overwrite(extensions, e)) == len(extensions) {
			return nil, errkind.Invalid.Errorf("%s is given twice; keep one", e.Name())
		}
		extensions = append(extensions, e)
	}
	return extensions, nil
}

// overwrite returns extensions with each of written in the place of the one with its OID, or else added.
func overwrite(extensions []ca.Extension, written ...ca.Extension) []ca.Extension {
	extensions = slices.Clone(extensions)
	for _, e := range written {
		if i := slices.IndexFunc(extensions, func(held ca.Extension) bool { return held.OID.Equal(e.OID) }); i >= 0 {
			extensions[i] = e
		} else {
			extensions = append(extensions, e)
		}
	}
	return extensions
}

// without returns the extensions that are not among others with the same value.
func without(extensions, others []ca.Extension) []ca.Extension {
	return slices.DeleteFunc(slices.Clone(extensions), func(e ca.Extension) bool {
		return slices.ContainsFunc(others, func(other ca.Extension) bool { return other.OID.Equal(e.OID) && other.Value == e.Value })
	})
}

// write has the CA set extensions, whatever the host asked for.
func (g *grant) write(extensions []ca.Extension) {
	g.written, g.subject.Extensions = extensions, overwrite(g.subject.Extensions, extensions...)
}

// checkProtected keeps a host from choosing the trusted facts that the policy protects.
func (g grant) checkProtected(x Context) error {
	for _, e := range g.added().Extensions {
		// An admin without limits is entitled to every value, but must have looked at this host.
		granted := len(without([]ca.Extension{e}, g.written)) == 0 || g.rule == ruleAdmin && (g.by.Limited() || g.onPurpose != nil)
		if x.Policy.Protects(e) && !granted {
			fix := "take it out of the host's csr_attributes.yaml, or have a rule or a token set it"
			if g.holds || g.rule == ruleAdmin {
				fix = "if that value is right, run `fleetpki sign " + g.subject.Name + "`"
			}
			return ProtectedExtension.Wrap(errkind.Conflict.Errorf("%s asks for %s=%.100q, which the policy protects; %s", g.subject.Name, e.Name(), e.Value, fix))
		}
		if err := checkEntitled(x.Policy, g.by, e); err != nil {
			return err
		}
	}
	return nil
}

// checkEntitled fails if an extension is protected, and by is a limited admin who may not grant that value.
func checkEntitled(p *policy.Policy, by commit.Caller, e ca.Extension) error {
	if !p.Protects(e) || !by.Limited() || slices.ContainsFunc(by.Grant.GetExtensions(), func(entitled *pb.Entitlement) bool {
		return entitled.GetName() == e.Name() && glob.MatchAny(entitled.GetValues(), e.Value)
	}) {
		return nil
	}
	return ProtectedExtension.Wrap(errkind.Forbidden.Errorf("the policy protects %s, and the admin %s is not entitled to the value %.100q; ask an admin who is", e.Name(), by.Grant.GetName(), e.Value))
}

// nextSubject returns what a host is certified as at its next renewal: as now, unless an admin has amended it.
func nextSubject(v *state.View, current *x509.Certificate) (subject ca.Subject, amended bool) {
	subject = ca.SubjectOf(current)
	amendment := v.Amendment(subject.Name)
	if amendment == nil || amendment.GetKeyIdentity() != state.KeyIdentity(subject.PublicKey) {
		return subject, false
	}
	subject.AltNames = ca.SortAltNames(amendment.GetAltNames())
	// An amendment holds only what differs from the certificate, whose own extensions may be older than today's limits.
	subject.Extensions = slices.DeleteFunc(subject.Extensions, func(e ca.Extension) bool { return slices.Contains(amendment.GetRemovedExtensions(), e.Name()) })
	set, _ := ReadExtensions(amendment.GetExtensions()) // Amend has read them once.
	subject.Extensions = overwrite(subject.Extensions, set...)
	return subject, true
}

// amending is an admin's change to what a signed host is certified as. kept is what it would have had.
type amending struct {
	by   commit.Caller
	kept ca.Subject
}

func (f amending) grant(_ *state.View, x Context, c Candidate) (grant, error) {
	g := grant{rule: ruleAdmin, by: f.by, subject: c.subject, kept: f.kept, onPurpose: Names(c.subject), renews: true, allows: ca.Policy{AltNames: true}}
	g.written = g.added().Extensions
	// To take a value away is as much a say over it as to give it.
	for _, e := range without(f.kept.Extensions, c.subject.Extensions) {
		if err := checkEntitled(x.Policy, f.by, e); err != nil {
			return g, err
		}
	}
	return g, f.by.RequireNames(Names(f.kept)...)
}

// Amend changes the extensions and alt names that a signed host gets with its next renewal. It passes the same decision as a signature.
func (g *Gate) Amend(ctx context.Context, caller commit.Caller, r *pb.AmendRequest) (*pb.AmendResponse, error) {
	name := strings.ToLower(r.GetName())
	if err := cmp.Or(caller.Require(pb.Role_ROLE_ADMIN), caller.RequireNames(name)); err != nil {
		return nil, err
	}
	if g.config().NoRenewal {
		return nil, errkind.Conflict.Errorf("renewal is off on this authority, so no host would get the change; start it without --no-renewal, or clean the host and enrol it again")
	}
	var reply *pb.AmendResponse
	_, err := g.commit.Change(ctx, caller, func(tx *state.Tx) error {
		host := tx.Host(name)
		current, err := x509.ParseCertificate(host.GetCertificate())
		if err != nil || host.GetRevoked() || tx.Earliest().After(current.NotAfter) {
			return errkind.NotFound.Errorf("%.300q has no live Puppet certificate; `fleetpki list --all --kind puppet` shows the names", name)
		}
		was, _ := nextSubject(&tx.View, current)
		next, err := amended(was, r)
		if err != nil {
			return err
		}
		if d := g.decide(&tx.View, Host(next), amending{caller, was}); d.Reason != nil {
			return d.Reason
		}
		amendment, detail := difference(ca.SubjectOf(current), next), describeChange(was, next)
		if _, err := ReadExtensions(amendment.GetExtensions()); err != nil {
			return err
		}
		reply = &pb.AmendResponse{
			Changed: detail != "", Pending: amendment != nil, NotAfter: timestamppb.New(current.NotAfter),
			Extensions: state.ExtensionValues(next), AltNames: next.AltNames.Besides(name).Plain(),
		}
		if reply.GetChanged() {
			tx.PutAmendment(name, amendment)
			tx.Log(state.HostEvent(pb.Action_ACTION_AMENDED, host, "from its next renewal: "+detail))
		}
		return nil
	})
	return reply, err
}

// amended returns s with the changes of r. To remove what it lacks is no fault, so that a script can run twice.
func amended(s ca.Subject, r *pb.AmendRequest) (ca.Subject, error) {
	set, err := ReadExtensions(r.GetSetExtensions())
	if err != nil {
		return s, err
	}
	s.Extensions = slices.Clone(s.Extensions)
	for _, name := range r.GetRemoveExtensions() {
		gone, err := ca.NewExtension(name, "")
		if err != nil && !gone.OID.Equal(ca.CLIAuth().OID) {
			return s, errkind.Invalid.Wrap(err)
		}
		s.Extensions = slices.DeleteFunc(s.Extensions, func(e ca.Extension) bool { return e.OID.Equal(gone.OID) })
	}
	s.Extensions = overwrite(s.Extensions, set...)
	for _, name := range r.GetAddAltNames() {
		if err := ca.CheckAltName(name); err != nil {
			return s, errkind.Invalid.Wrap(err)
		}
	}
	removed := ca.SortAltNames(r.GetRemoveAltNames()).Plain()
	if slices.Contains(removed, s.Name) {
		return s, errkind.Invalid.Errorf("%s is the host's certname, which stays; enrol it again to rename it", s.Name)
	}
	names := slices.DeleteFunc(ca.SortAltNames(s.AltNames.Plain()).Plain(), func(name string) bool { return slices.Contains(removed, name) })
	if s.AltNames = ca.SortAltNames(append(names, r.GetAddAltNames()...)); len(s.AltNames.Besides(s.Name).Plain()) > ca.MaxAltNames {
		return s, errkind.Invalid.Errorf("a host takes %d alt names at most", ca.MaxAltNames)
	}
	return s, nil
}

// difference returns the amendment that leads from a certificate's subject to next, or nil if they say the same.
func difference(current, next ca.Subject) *pb.Amendment {
	if describeChange(current, next) == "" {
		return nil
	}
	amendment := &pb.Amendment{
		KeyIdentity: state.KeyIdentity(next.PublicKey), AltNames: next.AltNames.Plain(),
		Extensions: state.ExtensionValues(ca.Subject{Extensions: without(next.Extensions, current.Extensions)}),
	}
	for _, e := range without(current.Extensions, next.Extensions) {
		amendment.RemovedExtensions = append(amendment.RemovedExtensions, e.Name())
	}
	return amendment
}

// describeChange is empty if two subjects have the same names and extensions.
func describeChange(from, to ca.Subject) string {
	var parts []string
	for _, side := range []struct {
		verb        string
		has, others ca.Subject
	}{{"without", from, to}, {"with", to, from}} {
		only := grant{subject: side.has, kept: side.others}.added()
		for _, e := range only.Extensions {
			parts = append(parts, fmt.Sprintf("%s %s=%q", side.verb, e.Name(), e.Value))
		}
		for _, name := range only.AltNames.Plain() {
			parts = append(parts, side.verb+" the alt name "+name)
		}
	}
	return strings.Join(parts, ", ")
}
