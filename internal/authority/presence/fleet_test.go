package presence_test

import (
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/identity"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/statement"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const puppet, salt = pb.Kind_KIND_PUPPET, pb.Kind_KIND_SALT

var (
	admin  = authority.Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice"}}
	anyone = commit.Anyone("127.0.0.1")
)

// fleet is an authority without listeners, in a bubble where sleeping takes no time.
type fleet struct {
	*authority.Authority
	t      *testing.T
	dir    string
	issuer *fleettest.Issuer
	// ahead is how far the authority's clock has jumped.
	ahead atomic.Int64
	stop  func()
}

func inFleet(t *testing.T, terms string, test func(*testing.T, *fleet)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := &fleet{t: t, dir: filepath.Join(t.TempDir(), "authority"), issuer: fleettest.NewIssuer(t, "https://issuer.example.com")}
		_, err := offline.Init(t.Context(), offline.InitOptions{Dir: f.dir, KeyType: ca.ECP256})
		require.NoError(t, err)
		f.start()
		defer func() { f.stop() }()
		f.setRule("web", terms)
		test(t, f)
	})
}

func (f *fleet) start() {
	a, err := authority.Open(f.t.Context(), authority.Options{Dir: f.dir, Now: func() time.Time { return time.Now().Add(time.Duration(f.ahead.Load())) }})
	require.NoError(f.t, err)
	end := background(f.t, a.Maintain)
	f.Authority, f.stop = a, sync.OnceFunc(func() {
		end()
		require.NoError(f.t, a.Close())
	})
}

func background(t *testing.T, run func(context.Context)) (end func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var job sync.WaitGroup
	job.Go(func() { run(ctx) })
	return func() {
		cancel()
		job.Wait()
	}
}

func (f *fleet) setRule(name, terms string) {
	_, err := f.Admission().SetPolicy(f.t.Context(), admin, fmt.Sprintf(
		"identities: {lab: {issuer: %q, jwks: '%s'}}\nrules: [{name: %s, identity: lab, claims: {sub: '${id}'}, names: ['${id}'], %s}]",
		f.issuer.URL, f.issuer.JWKS(), name, terms), false)
	require.NoError(f.t, err)
}

func (f *fleet) jwt(name string, claim token.Claim) string {
	return f.issuer.Sign(identity.Audiences(f.Trust(), claim)[0], fleettest.Claims{"sub": name})
}

type host struct {
	kind pb.Kind
	name string
	key  crypto.Signer
	cert *x509.Certificate
}

func (f *fleet) enrol(name string) host { return f.enrolKey(name, fleettest.NewKey(f.t)) }

func (f *fleet) enrolKey(name string, key crypto.Signer) host {
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	require.NoError(f.t, err)
	return f.submit(name, key, token.EncodeIdentity(f.jwt(name, token.PuppetClaim(name, public))))
}

func (f *fleet) submit(name string, key crypto.Signer, password string) host {
	block, _ := pem.Decode(fleettest.CSR(f.t, name, key))
	der, err := ca.AddAttributes(block.Bytes, []ca.Extension{{OID: asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 9, 7}, Value: password}}, key)
	require.NoError(f.t, err)
	require.NoError(f.t, f.Submit(f.t.Context(), anyone, name, ca.EncodeRequest(der)))
	held, err := f.Host(f.t.Context(), name)
	require.NoError(f.t, err)
	cert, err := x509.ParseCertificate(held.GetCertificate())
	require.NoError(f.t, err)
	require.True(f.t, ca.SameKey(cert.PublicKey, key.Public()))
	return host{puppet, name, key, cert}
}

func (f *fleet) enrolMinion(id, text string) {
	block, _ := pem.Decode([]byte(text))
	reply, err := f.EnrolMinion(f.t.Context(), anyone, &pb.EnrolMinionRequest{Id: id, PublicKey: text, Identity: f.jwt(id, token.SaltClaim(id, block.Bytes))})
	require.NoError(f.t, err)
	require.Equal(f.t, pb.State_STATE_ACCEPTED, reply.GetState())
}

func (f *fleet) visit(h host) {
	_, err := f.Identify(f.t.Context(), &tls.ConnectionState{PeerCertificates: []*x509.Certificate{h.cert}})
	require.NoError(f.t, err)
}

// farewell returns a host's signed request to leave.
func (f *fleet) farewell(h host) *pb.LeaveRequest {
	request := &pb.LeaveRequest{Kind: h.kind, Name: h.name, KeyIdentity: state.KeyIdentity(h.key.Public())}
	reply, err := f.Leave(f.t.Context(), anyone, request)
	require.NoError(f.t, err)
	request.Signature, err = statement.Leave(request, reply.GetEnrolment()).Sign(h.key)
	require.NoError(f.t, err)
	return request
}

func (f *fleet) list(r *pb.ListRequest) (all []*pb.Entry) {
	require.NoError(f.t, f.List(f.t.Context(), admin, r, func(page []*pb.Entry) error {
		all = append(all, page...)
		return nil
	}))
	return all
}

func (f *fleet) names() (names []string) {
	for _, e := range f.list(&pb.ListRequest{}) {
		names = append(names, e.GetName())
	}
	return names
}

// notSeen returns what is selected, and why the rest was passed over.
func (f *fleet) notSeen(d time.Duration) (gone []string, unknown string) {
	for _, e := range f.list(&pb.ListRequest{NotSeen: durationpb.New(d)}) {
		if unknown += e.GetUnknown(); e.GetUnknown() == "" {
			gone = append(gone, e.GetName())
		}
	}
	return gone, unknown
}

func (f *fleet) token(r *pb.CreateTokenRequest) token.Token {
	reply, err := f.CreateToken(f.t.Context(), admin, r)
	require.NoError(f.t, err)
	secret, err := token.Parse(reply.GetToken())
	require.NoError(f.t, err)
	return secret
}

// join admits the frontend fe1.
func (f *fleet) join() {
	key := fleettest.NewKey(f.t)
	csr, err := keyfile.Request(key)
	require.NoError(f.t, err)
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	require.NoError(f.t, err)
	secret := f.token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"}})
	_, err = f.Join(f.t.Context(), anyone, &pb.JoinRequest{Role: pb.Role_ROLE_FRONTEND, Csr: csr, Proof: secret.Prove(token.JoinClaim(pb.Role_ROLE_FRONTEND, public))})
	require.NoError(f.t, err)
}

// watch reports as fe1 would, each second. Its master lists the minions as present.
func (f *fleet) watch(present ...string) (end func()) {
	caller, began := authority.Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"}}, time.Now()
	return background(f.t, func(ctx context.Context) {
		var after *timestamppb.Timestamp
		for again := true; again; again = flow.Sleep(ctx, time.Second) {
			unbroken := durationpb.New(time.Since(began))
			request := &pb.ReportSightingsRequest{After: after, Lookouts: []*pb.Lookout{{Kind: puppet, Unbroken: unbroken}, {Kind: salt, Unbroken: unbroken}}}
			for _, id := range present {
				request.Sightings = append(request.Sightings, &pb.Sighting{Kind: salt, Name: id, Listed: true})
			}
			reply, _ := f.Presence().Report(ctx, caller, request)
			after = reply.GetTime()
		}
	})
}

func (f *fleet) revoke(name string, kind pb.Kind) {
	decision, err := f.Revoke(f.t.Context(), admin, &pb.Selection{Targets: []*pb.Target{{Name: name, Kind: kind}}}, 0)
	require.NoError(f.t, err)
	require.Equal(f.t, pb.Result_RESULT_CHANGED, decision.GetOutcomes()[0].GetResult())
}
