package presence

import (
	"context"
	"crypto"
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/policy"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/statement"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Leave cleans a host that has signed the request, if its rule allows that. To a request without
// a signature it says what to sign. Refusals are Conflicts, which a frontend passes on as they are.
func (p *Presence) Leave(ctx context.Context, c commit.Caller, r *pb.LeaveRequest) (*pb.LeaveResponse, error) {
	if !slices.Contains(kinds, r.GetKind()) || keystore.CheckID(r.GetName()) != nil || len(r.GetKeyIdentity()) != 2*sha256.Size {
		return nil, errkind.Invalid.Errorf("a request to leave needs a kind, a name and the identity of a key; send it with `fleetpki leave`")
	}
	// Anyone may call, so only a request that holds takes the write lock.
	var leaver *part
	if err := p.db.View(ctx, func(v *state.View) (err error) {
		leaver, err = p.leaver(v, r)
		return err
	}); err != nil {
		return nil, err
	}
	switch {
	case leaver == nil:
		return &pb.LeaveResponse{}, nil
	case len(r.GetSignature()) == 0:
		return &pb.LeaveResponse{Enrolment: leaver.enrolment()}, nil
	}
	c.Grant = &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: r.GetName()}
	err := p.signer.ChangeAndRefresh(ctx, c, func(tx *state.Tx) (err error) {
		if leaver, err = p.leaver(&tx.View, r); leaver == nil {
			return err
		}
		return leaver.clean(tx, "it left, as its rule allows")
	})
	if err != nil {
		return nil, err
	}
	return &pb.LeaveResponse{Cleaned: leaver != nil}, nil
}

// leaver returns the part that a request is about, or nil if its key does not hold the name. It
// fails if the name is revoked, or if the request is signed and does not entitle the host to leave.
func (p *Presence) leaver(v *state.View, r *pb.LeaveRequest) (*part, error) {
	name := r.GetName()
	part := admitted(v, r.GetKind(), name)
	if part == nil && len(v.History(name, 1)) == 0 {
		// A host that has left already is a success, but one that gives a wrong name must not think so.
		return nil, errkind.Conflict.Errorf("no host was ever enrolled as %s; check --name, in which letter case matters for Salt", display.Name(name))
	}
	if part == nil {
		return nil, p.gate.CheckUnrevoked(v, name)
	}
	if part.identity != r.GetKeyIdentity() {
		return nil, nil
	}
	if len(r.GetSignature()) == 0 {
		return part, nil
	}
	if !statement.Leave(r, part.enrolment()).Verify(part.publicKey(), r.GetSignature()) {
		return nil, errkind.Conflict.Errorf("the request is not signed by the key of %s for its present enrolment; run `fleetpki leave` on that host again", display.Name(name))
	}
	rules, err := p.gate.Policy(v)
	if err != nil {
		return nil, err
	}
	if !rules.Rule(part.terms(v).GetPolicyRule()).May(policy.Leave) {
		return nil, errkind.Conflict.Errorf("%s was not admitted by a rule that has `may: [leave]`; have an admin run `%s`", display.Name(name), display.Shell("fleetpki", "clean", name))
	}
	if err := p.gate.CheckDeparture(v, name); err != nil {
		return nil, err
	}
	return part, nil
}

// enrolment differs for each admission and renewal, also of the same key.
func (p *part) enrolment() []byte {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s %d %x", p.identity, p.since.UnixNano(), p.host.GetCertificate()))
	return sum[:]
}

// publicKey is nil if it cannot be read, and then verifies nothing.
func (p *part) publicKey() crypto.PublicKey {
	if cert, err := x509.ParseCertificate(p.host.GetCertificate()); err == nil {
		return cert.PublicKey
	}
	if key, err := keystore.ParseKey([]byte(p.key.GetText())); err == nil {
		return key.Public()
	}
	return nil
}
