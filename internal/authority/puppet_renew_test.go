package authority_test

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func renew(t *testing.T, via pb.FrontendServiceClient, cert *x509.Certificate) (*x509.Certificate, error) {
	reply, err := via.RenewHost(t.Context(), &pb.RenewHostRequest{Certificate: cert.Raw})
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(reply.GetCertificate())
}

func certifyCompiler(t *testing.T, via pb.FrontendServiceClient, key crypto.Signer) (*x509.Certificate, error) {
	csr, err := keyfile.Request(key)
	require.NoError(t, err)
	reply, err := via.CertifyCompiler(t.Context(), &pb.CertifyCompilerRequest{Csr: csr})
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(reply.GetCertificate())
}

func TestRenewalKeepsTheSubjectAndRevocationCoversBoth(t *testing.T) {
	a := fleettest.StartAuthority(t)
	via := frontend(a, "fe1")
	old := a.Enrol("web1", withAltNames("www"), func(r *x509.CertificateRequest) {
		r.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1, 1, 13}, Value: []byte("web")}}
	}).Leaf

	renewed, err := renew(t, via, old)
	require.NoError(t, err)
	assert.Equal(t, ca.SubjectOf(old), ca.SubjectOf(renewed))
	assert.NotEqual(t, old.SerialNumber, renewed.SerialNumber)
	assert.WithinDuration(t, old.NotAfter, renewed.NotAfter, time.Hour)

	retried, err := renew(t, via, old)
	require.NoError(t, err)
	assert.Equal(t, renewed.Raw, retried.Raw, "a retry signs nothing new")

	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")}))
	assert.True(t, a.Puppet().Lists(old))
	assert.True(t, a.Puppet().Lists(renewed))
}

func TestOnlyAnAdminShortensTheLifeOfAnAgentThatRenews(t *testing.T) {
	csr, err := os.ReadFile("../../ca/testdata/ec.pem") // from Puppet 8
	require.NoError(t, err)
	const name = "ec01.example.test"
	for _, tt := range []struct {
		name             string
		renewalTTL, want time.Duration
		chosen           *durationpb.Duration
	}{
		{name: "by default", want: 5 * 365 * day},
		{name: "serve --renewal-ttl", renewalTTL: 60 * day, want: 60 * day},
		{name: "sign --ttl", chosen: durationpb.New(7 * day), want: 7 * day},
	} {
		t.Run(tt.name, func(t *testing.T) {
			a := fleettest.StartAuthority(t, func(o *authority.Options) { o.RenewalTTL = tt.renewalTTL })
			via := frontend(a, "fe1")
			a.Puppet().Submit(name, csr)
			outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names(name), Ttl: tt.chosen}))
			cert := a.Puppet().Certificate(name)
			for range 3 {
				assert.WithinDuration(t, time.Now().Add(tt.want), cert.NotAfter, time.Hour)
				cert, err = renew(t, via, cert)
				require.NoError(t, err)
			}
		})
	}
}

func TestWhatCannotBeRenewed(t *testing.T) {
	var c clock
	a := fleettest.StartAuthority(t, c.install, func(o *authority.Options) { o.CertTTL = day })
	via := frontend(a, "fe1")
	expired := a.Enrol("old1").Leaf
	c.advance(36 * time.Hour)
	cleaned := a.Enrol("web1").Leaf
	outcomes(t)(a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: fleettest.Names("web1")}))

	for want, cert := range map[string]*x509.Certificate{
		"expired":       expired,
		"revoked":       cleaned,
		"not issued by": fleettest.StartAuthority(t).Enrol("web2").Leaf,
		"not on record": fleettest.Credentials(t, a.Dir, pb.Role_ROLE_ADMIN).Leaf,
		"current CA":    a.Puppet().Certificate("ca"),
	} {
		_, err := renew(t, via, cert)
		requireKind(t, err, errkind.Conflict, want)
	}
	assert.Equal(t, []string{"old1 SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{})))
}

func TestExpiredEntriesLeaveTheCRL(t *testing.T) {
	var c clock
	a := fleettest.StartAuthority(t, c.install, func(o *authority.Options) { o.CertTTL = day })
	cert := a.Enrol("web1").Leaf
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")}))
	a.Stop()
	for _, listed := range []bool{true, false} {
		c.advance(31 * day)
		// It does not serve, since its server certificate would be from a client's future.
		later, err := authority.Open(t.Context(), confirmed(a.Options))
		require.NoError(t, err)
		assert.Equal(t, listed, bytes.Contains(later.Trust().Lists[ca.IssuerID(later.Trust().Issuers[0])].Raw(), cert.SerialNumber.Bytes()))
		require.NoError(t, later.Close())
	}
}

func TestCompilerCertificate(t *testing.T) {
	a := fleettest.StartAuthority(t)
	submit(t, a, "c1")
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "c1", AltNames: []string{"puppet"}})
	via, key := pb.NewFrontendServiceClient(conn), fleettest.NewKey(t)

	cert, err := certifyCompiler(t, via, key)
	require.NoError(t, err, "an unauthenticated request does not hold the name")
	assert.ElementsMatch(t, []string{"c1", "puppet"}, cert.DNSNames)
	again, err := certifyCompiler(t, via, key)
	require.NoError(t, err)
	assert.Equal(t, cert.Raw, again.Raw)
	_, err = certifyCompiler(t, via, fleettest.NewKey(t))
	requireKind(t, err, errkind.Conflict, "another key")

	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("c1")}))
	_, err = certifyCompiler(t, via, key)
	requireKind(t, err, errkind.Conflict, "revoked")
}

func TestRevokedFrontendTakesItsCompilerAlong(t *testing.T) {
	a := fleettest.StartAuthority(t)
	obtained, err := certifyCompiler(t, frontend(a, "c1"), fleettest.NewKey(t))
	require.NoError(t, err)
	brought := a.Enrol("c2").Leaf
	frontend(a, "c2")
	neverJoined := a.Enrol("c3").Leaf
	frontendToken(a, "c3")

	selection := fleettest.Names("c1", "c2", "c3")
	for _, target := range selection.GetTargets() {
		target.Kind = pb.Kind_KIND_FRONTEND
	}
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: selection}))
	assert.True(t, a.Puppet().Lists(obtained))
	assert.True(t, a.Puppet().Lists(brought))
	assert.False(t, a.Puppet().Lists(neverJoined))
	assert.Equal(t, []string{"c1 REVOKED", "c2 REVOKED", "c3 SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{})), "the names stay taken")

	_, err = certifyCompiler(t, frontend(a, "c1"), fleettest.NewKey(t))
	require.NoError(t, err, "the next frontend obtains a new certificate")
	next := frontend(a, "c2")
	_, err = certifyCompiler(t, next, fleettest.NewKey(t))
	requireKind(t, err, errkind.Conflict, "fleetpki clean --kind puppet c2")
	outcomes(t)(a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: machines(&pb.Target{Name: "c2", Kind: pb.Kind_KIND_PUPPET})}))
	_, err = certifyCompiler(t, next, fleettest.NewKey(t))
	require.NoError(t, err)
}

func TestReplacedFrontendLosesOnlyWhatItObtained(t *testing.T) {
	a := fleettest.StartAuthority(t)
	obtained, err := certifyCompiler(t, frontend(a, "c1"), fleettest.NewKey(t))
	require.NoError(t, err)
	brought := a.Enrol("c2").Leaf
	frontend(a, "c2")

	for _, name := range []string{"c1", "c2"} {
		replacing := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: name}, Replace: true})
		require.NoError(t, join(t, a, t.TempDir(), pb.Role_ROLE_FRONTEND, replacing))
	}
	assert.True(t, a.Puppet().Lists(obtained))
	assert.False(t, a.Puppet().Lists(brought))
}

func TestACompilerThatKeepsItsKeyKeepsItsFactsWhenItsFrontendIsReplaced(t *testing.T) {
	var c clock
	a := fleettest.StartAuthority(t, c.install, func(o *authority.Options) { o.CertTTL = time.Hour })
	first := a.Enrol("c1", func(r *x509.CertificateRequest) {
		r.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1, 1, 13}, Value: []byte("compiler")}}
	})
	key, via := first.PrivateKey.(crypto.Signer), frontend(a, "c1")
	facts := func(key crypto.Signer) []ca.Extension {
		cert, err := certifyCompiler(t, via, key)
		require.NoError(t, err)
		return ca.SubjectOf(cert).Extensions
	}
	replace := func() {
		dir := t.TempDir()
		replacing := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "c1"}, Replace: true})
		require.NoError(t, join(t, a, dir, pb.Role_ROLE_FRONTEND, replacing))
		conn, err := client.Open(dir, pb.Role_ROLE_FRONTEND, nil)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		via = pb.NewFrontendServiceClient(conn)
	}
	c.advance(40 * time.Minute) // The frontend renews it, and so becomes the one that obtained it.
	want := ca.SubjectOf(first.Leaf).Extensions
	require.NotEmpty(t, want)
	require.Equal(t, want, facts(key))

	replace()
	require.Empty(t, rows(list(t, a.Admin, &pb.ListRequest{})), "the name was freed")
	assert.Equal(t, want, facts(key))
	outcomes(t)(a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: machines(&pb.Target{Name: "c1", Kind: pb.Kind_KIND_PUPPET})}))
	assert.Empty(t, facts(key), "clean drops them")
}
