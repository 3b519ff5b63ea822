package authority_test

import (
	"crypto/x509"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func (r *rig) submittingToken(name string, replace bool) attempt {
	secret := r.token(pb.Role_ROLE_AGENT, name, replace)
	return r.submitting(name, fleettest.CSRWithPassword(r.t, name, fleettest.NewKey(r.t), secret.Reveal()))
}

func (r *rig) renewing(cert *x509.Certificate) attempt {
	return func() (*x509.Certificate, error) { return r.RenewHost(r.ctx, stranger, cert.Raw) }
}

func hostWrites() []writeCase {
	return []writeCase{
		{name: "submit", events: []string{"REQUESTED web1"}, prepare: func(r *rig) attempt { return r.requesting("web1") }},
		{name: "autosign", events: []string{"REQUESTED auto1", "SIGNED auto1"}, live: 1, prepare: func(r *rig) attempt { return r.requesting("auto1") }},
		{name: "enrol by token", events: []string{"REQUESTED web1", "SIGNED web1"}, live: 1, prepare: func(r *rig) attempt {
			return r.submittingToken("web1", false)
		}},
		{name: "replace by token", events: []string{"REVOKED auto1", "REQUESTED auto1", "SIGNED auto1"}, prepare: func(r *rig) attempt {
			r.must(r.requesting("auto1"))
			return r.submittingToken("auto1", true)
		}},
		{name: "sign", events: []string{"SIGNED web1", "SIGNED web2"}, live: 2, prepare: func(r *rig) attempt {
			r.must(r.requesting("web1"))
			r.must(r.requesting("web2"))
			return r.deciding(r.sign, fleettest.Names("web1", "web2"), unchanged)
		}},
		{name: "reject", events: []string{"REJECTED web1"}, prepare: func(r *rig) attempt {
			r.must(r.requesting("web1"))
			return r.deciding(r.Reject, fleettest.Names("web1"), missing)
		}},
		{name: "renew", events: []string{"RENEWED auto1"}, live: 1, prepare: func(r *rig) attempt {
			return r.renewing(r.must(r.requesting("auto1")))
		}},
		{name: "revoke", events: []string{"REVOKED auto1", "REVOKED auto1"}, live: -2, prepare: func(r *rig) attempt {
			r.must(r.renewing(r.must(r.requesting("auto1"))))
			return r.deciding(r.revoke, fleettest.Names("auto1"), unchanged)
		}},
		{name: "clean", events: []string{"REVOKED auto1", "CLEANED auto1"}, live: -1, prepare: func(r *rig) attempt {
			r.must(r.requesting("auto1"))
			return r.deciding(r.Clean, fleettest.Names("auto1"), missing)
		}},
	}
}

// enrollingMinion brings the nth key as web1, with the proof of a token if one is given.
func (r *rig) enrollingMinion(n int, want pb.State, secrets ...token.Token) attempt {
	key, err := keystore.ParseKey([]byte(fleettest.SaltKey(r.t, n)))
	require.NoError(r.t, err)
	request := &pb.EnrolMinionRequest{Id: "web1", PublicKey: key.Text}
	for _, secret := range secrets {
		request.Proof = secret.Prove(token.SaltClaim("web1", r.spki(key.Public())))
	}
	return func() (*x509.Certificate, error) {
		reply, err := r.EnrolMinion(r.ctx, stranger, request)
		if err == nil {
			require.Equal(r.t, want, reply.GetState())
		}
		return nil, err
	}
}

func (r *rig) acceptingNewKey() attempt {
	return func() (*x509.Certificate, error) {
		return failure(r.AcceptNewKey(r.ctx, r.admin, "web1", fleettest.SaltKey(r.t, 1), false))
	}
}

func saltWrites() []writeCase {
	const pending, accepted = pb.State_STATE_PENDING, pb.State_STATE_ACCEPTED
	web1 := fleettest.Names("web1")
	return []writeCase{
		{name: "offer", events: []string{"OFFERED web1"}, prepare: func(r *rig) attempt {
			via, keys := r.frontend(), []*pb.OfferedKey{{Id: []byte("web1"), Text: []byte(fleettest.SaltKey(r.t, 1))}}
			return func() (*x509.Certificate, error) { return failure(r.Offer(r.ctx, via, keys)) }
		}},
		{name: "enrol a minion", events: []string{"OFFERED web1"}, prepare: func(r *rig) attempt { return r.enrollingMinion(1, pending) }},
		{name: "enrol a minion by token", events: []string{"ACCEPTED web1"}, prepare: func(r *rig) attempt {
			return r.enrollingMinion(1, accepted, r.token(pb.Role_ROLE_AGENT, "web1", false))
		}},
		{name: "replace a minion by token", events: []string{"REVOKED web1", "ACCEPTED web1"}, prepare: func(r *rig) attempt {
			r.must(r.acceptingNewKey())
			return r.enrollingMinion(2, accepted, r.token(pb.Role_ROLE_AGENT, "web1", true))
		}},
		{name: "accept a new key", events: []string{"ACCEPTED web1"}, prepare: (*rig).acceptingNewKey},
		{name: "accept", events: []string{"ACCEPTED web1"}, prepare: func(r *rig) attempt {
			r.must(r.enrollingMinion(1, pending))
			return r.deciding(r.Accept, web1, unchanged)
		}},
		{name: "reject a minion", events: []string{"REJECTED web1"}, prepare: func(r *rig) attempt {
			r.must(r.enrollingMinion(1, pending))
			return r.deciding(r.Reject, web1, unchanged)
		}},
		{name: "revoke a minion", events: []string{"REVOKED web1"}, prepare: func(r *rig) attempt {
			r.must(r.acceptingNewKey())
			return r.deciding(r.revoke, web1, unchanged)
		}},
		{name: "clean a minion", events: []string{"CLEANED web1"}, prepare: func(r *rig) attempt {
			r.must(r.acceptingNewKey())
			return r.deciding(r.Clean, web1, missing)
		}},
	}
}
