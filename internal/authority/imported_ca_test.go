package authority_test

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"math/big"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// These are CAs that Go's own reader gets wrong. test/interop has OpenSSL and Java judge many more.

// newOldIntermediate keeps a CA directory as `puppetserver ca setup` makes one.
func newOldIntermediate(t *testing.T, rootKey crypto.Signer, change ...func(*x509.Certificate)) *fleettest.OldCA {
	root := fleettest.NewOldCA(t, rootKey, func(c *x509.Certificate) { c.Subject.CommonName = "Puppet Root CA: old" })
	o := &fleettest.OldCA{T: t, Path: t.TempDir(), Key: fleettest.NewKey(t), Next: 3}
	o.Cert = root.Issue("Puppet CA: old", o.Key.Public(), append([]func(*x509.Certificate){func(c *x509.Certificate) {
		c.IsCA, c.BasicConstraintsValid, c.NotAfter = true, true, root.Cert.NotAfter
	}}, change...)...)
	o.Put(cadir.BundleFile, ca.EncodeCertificates(o.Cert, root.Cert))
	o.SignCRL()
	var crls []byte
	for _, dir := range []string{o.Path, root.Path} {
		text, err := os.ReadFile(filepath.Join(dir, cadir.CRLFile))
		require.NoError(t, err)
		crls = append(crls, text...)
	}
	o.Put(cadir.CRLFile, crls)
	require.NoError(t, keyfile.Write(filepath.Join(o.Path, cadir.KeyFile), o.Key))
	require.NoError(t, keyfile.Write(filepath.Join(o.Path, cadir.RootKeyFile), rootKey))
	return o
}

func serveImported(t *testing.T, o *fleettest.OldCA, names ...string) (*fleettest.Authority, offline.PuppetImport) {
	t.Helper()
	opts := o.Options(filepath.Join(t.TempDir(), "data"))
	opts.Names = names
	result, err := offline.ImportPuppet(t.Context(), opts)
	require.NoError(t, err)
	return fleettest.ServeAuthority(t, opts.Dir), result
}

func extendWithRootKey(t *testing.T, a *fleettest.Authority, ttl time.Duration) {
	t.Helper()
	chain := chainIn(t, a.Dir)
	key, err := keyfile.Read(datadir.Dir(a.Dir).RootKey())
	require.NoError(t, err)
	root, err := ca.NewIssuer(chain[1], key)
	require.NoError(t, err)
	root, under, err := root.Extend(chain[:1], time.Now(), ttl)
	require.NoError(t, err)
	require.Len(t, under, 1)
	_, err = caService(t, a).ExtendCA(t.Context(), &pb.ExtendCARequest{Signed: &pb.Signed{Certificates: [][]byte{under[0].Raw, root.Certificate().Raw}}})
	require.NoError(t, err)
}

func findingsWith(t *testing.T, a *fleettest.Authority, code string) (texts string) {
	t.Helper()
	status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	for _, f := range status.GetFindings() {
		if f.GetCode() == code {
			texts += f.GetCause() + "; " + f.GetFix()
		}
	}
	return texts
}

func TestAHostThatSpellsItsIssuerOtherwiseIsOurs(t *testing.T) {
	t.Parallel()
	o, key := fleettest.NewOldCA(t, fleettest.NewKey(t)), fleettest.NewKey(t)
	spelled := *o.Cert
	var err error
	spelled.RawSubject, err = asn1.Marshal(pkix.RDNSequence{{{
		Type: asn1.ObjectIdentifier{2, 5, 4, 3}, Value: asn1.RawValue{Tag: asn1.TagUTF8String, Bytes: []byte(" puppet  ca: OLD")},
	}}})
	require.NoError(t, err)
	o.Cert = &spelled
	host := o.Issue("web1", key.Public())
	o.Put("signed/web1.pem", ca.EncodeCertificates(host))
	a, _ := serveImported(t, o)

	config := a.TLS()
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		return &tls.Certificate{Certificate: [][]byte{host.Raw}, PrivateKey: key}, nil
	}
	renew := func() int {
		client := http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "https://"+a.PuppetAddress+"/puppet-ca/v1/certificate_renewal", nil)
		require.NoError(t, err)
		reply, err := client.Do(request)
		require.NoError(t, err)
		require.NoError(t, reply.Body.Close())
		return reply.StatusCode
	}
	assert.Equal(t, http.StatusOK, renew())
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")}))
	assert.Equal(t, http.StatusForbidden, renew())
}

func TestALiveHostKeepsItsNameWhateverBecameOfItsFile(t *testing.T) {
	t.Parallel()
	o := fleettest.NewOldCA(t, fleettest.NewKey(t))
	// Go reads no PrintableString with an underscore. This one has no line in the inventory either.
	unreadable := o.Issue("odd-name", fleettest.NewKey(t).Public())
	o.Put("signed/odd_name.pem", ca.EncodeCertificate(bytes.ReplaceAll(unreadable.Raw, []byte("odd-name"), []byte("odd_name"))))
	o.Inventory = ""
	lost := o.Issue("lost", fleettest.NewKey(t).Public())
	a, _ := serveImported(t, o)

	for name, cert := range map[string]*x509.Certificate{"odd_name": unreadable, "lost": lost} {
		ask := func() fleettest.Reply { return a.Puppet().Submit(name, fleettest.CSR(t, name, fleettest.NewKey(t))) }
		assert.Contains(t, ask().Body, "fleetpki clean "+name)
		outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names(name)}))
		assert.True(t, a.Puppet().Lists(cert))
		assert.Equal(t, http.StatusBadRequest, ask().Status, "a revoked name stays taken")
		outcomes(t)(a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: fleettest.Names(name)}))
		assert.Equal(t, http.StatusOK, ask().Status)
	}
}

func TestNoExtensionStrandsAHostThatNamesItsCAsSerial(t *testing.T) {
	t.Parallel()
	o := newOldIntermediate(t, fleettest.NewKey(t))
	id, err := asn1.Marshal(struct {
		Serial *big.Int `asn1:"tag:2"`
	}{o.Cert.SerialNumber})
	require.NoError(t, err)
	host := o.Sign("web1", func(c *x509.Certificate) {
		c.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 5, 29, 35}, Value: id}}
	})
	a, _ := serveImported(t, o)

	_, err = caService(t, a).ExtendCA(t.Context(), &pb.ExtendCARequest{Signed: outsideRoot(t, a, false, func(*x509.Certificate) {})})
	requireKind(t, err, errkind.Conflict, "with the serial 0x2")
	_, err = caService(t, a).ExtendCA(t.Context(), &pb.ExtendCARequest{Signed: outsideRoot(t, a, false, func(c *x509.Certificate) { c.SerialNumber = big.NewInt(2) })})
	require.NoError(t, err)

	extendWithRootKey(t, a, 30*365*day)
	issuer := chainIn(t, a.Dir)[0]
	assert.True(t, issuer.NotAfter.After(o.Cert.NotAfter))
	assert.Equal(t, o.Cert.SerialNumber, issuer.SerialNumber)
	assert.True(t, ca.PointsAt(host, issuer))
}

func TestAWeakCAIsNamedUntilItIsMended(t *testing.T) {
	t.Parallel()
	weak := func(a *fleettest.Authority) string { return findingsWith(t, a, "ca-weak") }
	a, result := serveImported(t, newOldIntermediate(t, fleettest.NewKey(t), func(c *x509.Certificate) { c.SignatureAlgorithm = x509.ECDSAWithSHA1 }))
	assert.Contains(t, fleettest.FindingCodes(result), "weak-ca")
	assert.Regexp(t, "SHA-1.*`fleetpki ca extend`", weak(a))
	extendWithRootKey(t, a, day)
	assert.Empty(t, weak(a))

	short, err := rsa.GenerateKey(rand.Reader, 1024)
	require.NoError(t, err)
	a, _ = serveImported(t, fleettest.NewOldCA(t, short))
	assert.Regexp(t, "rsa-1024.*make a new CA", weak(a))
}

func TestAnImportStopsAtACAThatWouldLockTheAdminOut(t *testing.T) {
	t.Parallel()
	for want, change := range map[string]func(*x509.Certificate){
		"key usage":          func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth} },
		"is valid only from": func(c *x509.Certificate) { c.NotBefore = time.Now().Add(day) },
		"critical extension": func(c *x509.Certificate) {
			c.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{1, 2, 3}, Critical: true, Value: asn1.NullBytes}}
		},
		"use names in example.org": func(c *x509.Certificate) { c.PermittedDNSDomains = []string{"example.org"} },
	} {
		opts := newOldIntermediate(t, fleettest.NewKey(t), change).Options(filepath.Join(t.TempDir(), "data"))
		opts.Names = []string{"puppet.example.com"}
		_, err := offline.ImportPuppet(t.Context(), opts)
		assert.ErrorContains(t, err, want)
	}
}

func TestWhatWeSignStaysInsideTheNameConstraints(t *testing.T) {
	t.Parallel()
	o := newOldIntermediate(t, fleettest.NewKey(t), func(c *x509.Certificate) {
		c.PermittedDNSDomains, c.PermittedURIDomains = []string{"example.org"}, []string{".example.org"}
	})
	a, result := serveImported(t, o, "ca.example.org")
	assert.NotContains(t, result.Names, "localhost")
	// crypto/x509 is the judge here.
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}}
	options.Roots.AddCert(o.Cert)

	conn, dir := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "salt1", AltNames: []string{"localhost", "salt.example.org"}})
	csr, err := keyfile.Request(fleettest.NewKey(t))
	require.NoError(t, err)
	reply, err := pb.NewFrontendServiceClient(conn).CertifyListener(t.Context(), &pb.CertifyListenerRequest{Csr: csr})
	require.NoError(t, err)
	listener, err := x509.ParseCertificate(reply.GetCertificate())
	require.NoError(t, err)
	assert.Equal(t, []string{"salt.example.org"}, listener.DNSNames)
	assert.Contains(t, findingsWith(t, a, "name-constraints"), "do not allow salt1, localhost")
	for _, cert := range []*x509.Certificate{listener, fleettest.Credentials(t, dir, pb.Role_ROLE_FRONTEND).Leaf, a.Enrol("web1.example.org").Leaf} {
		_, err := cert.Verify(options)
		require.NoError(t, err)
	}

	require.Equal(t, http.StatusOK, a.Puppet().Submit("web2.example.com", fleettest.CSR(t, "web2.example.com", fleettest.NewKey(t))).Status)
	signed := outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("web2.example.com")}))
	assert.Contains(t, signed[0].GetMessage(), "name constraints do not allow web2.example.com")
	assert.Equal(t, pb.State_STATE_REQUESTED, fleettest.HostStates(t, a)["web2.example.com"])
}

// damaged returns cert with one bit of its signature changed.
func damaged(t *testing.T, cert *x509.Certificate) *x509.Certificate {
	t.Helper()
	der := bytes.Clone(cert.Raw)
	der[len(der)-1] ^= 1
	changed, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	return changed
}

func TestARootWithAFalseSignatureIsNamedAndNeverInstalled(t *testing.T) {
	t.Parallel()
	o := fleettest.NewOldCA(t, fleettest.NewKey(t))
	o.Put(cadir.BundleFile, ca.EncodeCertificates(damaged(t, o.Cert)))
	a, result := serveImported(t, o)
	assert.Contains(t, fleettest.FindingCodes(result), "weak-ca")
	_, err := caService(t, a).ExtendCA(t.Context(), &pb.ExtendCARequest{Ttl: durationpb.New(day)})
	require.NoError(t, err)
	mended := chainIn(t, a.Dir)[0]
	require.True(t, ca.SignedBy(mended, mended))

	root, err := ca.NewIssuer(mended, o.Key)
	require.NoError(t, err)
	root, _, err = root.Extend(nil, time.Now(), 30*365*day)
	require.NoError(t, err)
	_, err = caService(t, a).ExtendCA(t.Context(), &pb.ExtendCARequest{Signed: &pb.Signed{Certificates: [][]byte{damaged(t, root.Certificate()).Raw}}})
	requireKind(t, err, errkind.Invalid, "signature of its own key")
}

func TestAnOddlyLinkedChainLetsTheAdminIn(t *testing.T) {
	t.Parallel()
	// OpenSSL leaves such an identifier in a root that it signs again under a new serial.
	oldSerial, err := asn1.Marshal(struct {
		Serial *big.Int `asn1:"tag:2"`
	}{big.NewInt(99)})
	require.NoError(t, err)
	renumbered := fleettest.NewOldCA(t, fleettest.NewKey(t), func(c *x509.Certificate) {
		c.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 5, 29, 35}, Value: oldSerial}}
	})
	namesake := newOldIntermediate(t, fleettest.NewKey(t), func(c *x509.Certificate) { c.Subject.CommonName = "Puppet Root CA: old" })
	for name, o := range map[string]*fleettest.OldCA{"a root that names its former serial": renumbered, "an intermediate with the root's name": namesake} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, result := serveImported(t, o)
			assert.Equal(t, o == renumbered, len(fleettest.FindingCodes(result)["weak-ca"]) > 0)
			_, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
			require.NoError(t, err)
		})
	}
}

func TestARevokedNegativeSerialStaysShutOut(t *testing.T) {
	t.Parallel()
	o, key := fleettest.NewOldCA(t, fleettest.NewKey(t)), fleettest.NewKey(t)
	// Go writes no negative serial, so this one gets its sign afterwards.
	body := o.Issue("web1", key.Public(), func(c *x509.Certificate) { c.SerialNumber = big.NewInt(0x7e7e7e7e) }).RawTBSCertificate
	body = bytes.Replace(body, []byte{0x7e, 0x7e, 0x7e, 0x7e}, []byte{0x81, 0x7e, 0x7e, 0x7e}, 1)
	signature, err := crypto.SignMessage(o.Key, rand.Reader, body, crypto.SHA256)
	require.NoError(t, err)
	der, err := asn1.Marshal(struct {
		Body      asn1.RawValue
		Algorithm pkix.AlgorithmIdentifier
		Signature asn1.BitString
	}{asn1.RawValue{FullBytes: body}, pkix.AlgorithmIdentifier{Algorithm: asn1.ObjectIdentifier{1, 2, 840, 10045, 4, 3, 2}}, asn1.BitString{Bytes: signature, BitLength: 8 * len(signature)}})
	require.NoError(t, err)
	host, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	require.True(t, ca.IssuedBy(host, o.Cert))
	o.Inventory = ""
	o.Revoke(host.SerialNumber)
	a, result := serveImported(t, o)
	assert.Contains(t, fleettest.FindingCodes(result), "negative-serial")

	config := a.TLS()
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, nil
	}
	client := http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "https://"+a.PuppetAddress+"/puppet-ca/v1/certificate_renewal", nil)
	require.NoError(t, err)
	reply, err := client.Do(request)
	if err == nil {
		require.NoError(t, reply.Body.Close())
	}
	require.Error(t, err, "the handshake let it in")
}

func TestACAWithoutCRLSignIsNamedUntilItIsMended(t *testing.T) {
	t.Parallel()
	o := newOldIntermediate(t, fleettest.NewKey(t), func(c *x509.Certificate) { c.KeyUsage = x509.KeyUsageCertSign })
	a, _ := serveImported(t, o)
	assert.Contains(t, findingsWith(t, a, "ca-crl-sign"), "ca extend --chain")
	_, err := caService(t, a).ExtendCA(t.Context(), &pb.ExtendCARequest{Signed: outsideRoot(t, a, false, func(c *x509.Certificate) {
		c.ExtraExtensions, c.IsCA, c.BasicConstraintsValid, c.SubjectKeyId = nil, true, true, o.Cert.SubjectKeyId
		c.KeyUsage = x509.KeyUsageCertSign | x509.KeyUsageCRLSign
	})})
	require.NoError(t, err)
	assert.Empty(t, findingsWith(t, a, "ca-crl-sign"))
}

func TestACRLThatLeavesOurCAOutIsRefused(t *testing.T) {
	t.Parallel()
	rootKey := fleettest.NewKey(t)
	a, _ := serveImported(t, newOldIntermediate(t, rootKey, func(c *x509.Certificate) { c.CRLDistributionPoints = []string{"http://a/1"} }))
	root := chainIn(t, a.Dir)[1]
	root.KeyUsage = x509.KeyUsageCRLSign
	issuingPoint := asn1.ObjectIdentifier{2, 5, 29, 28}
	for i, tt := range []struct {
		id             asn1.ObjectIdentifier
		value, refusal string
	}{
		{issuingPoint, "\x30\x10\xa0\x0e\xa0\x0c\x86\x0ahttp://a/1", ""},
		{issuingPoint, "\x30\x10\xa0\x0e\xa0\x0c\x86\x0ahttp://a/2", "leaves out"},
		{issuingPoint, "\x30\x03\x82\x01\xff", ""},           // Only CAs.
		{issuingPoint, "\x30\x03\x81\x01\xff", "leaves out"}, // Only hosts.
		{asn1.ObjectIdentifier{1, 2, 3}, "\x05\x00", "critical extension"},
	} {
		der, err := x509.CreateRevocationList(rand.Reader, &x509.RevocationList{
			Number: big.NewInt(int64(10 + i)), ThisUpdate: time.Now(), NextUpdate: root.NotAfter,
			ExtraExtensions: []pkix.Extension{{Id: tt.id, Critical: true, Value: []byte(tt.value)}},
		}, root, rootKey)
		require.NoError(t, err)
		_, err = caService(t, a).ExtendCA(t.Context(), &pb.ExtendCARequest{Signed: &pb.Signed{Crls: [][]byte{der}}})
		if tt.refusal == "" {
			require.NoError(t, err)
		} else {
			requireKind(t, err, errkind.Invalid, tt.refusal)
		}
	}
}
