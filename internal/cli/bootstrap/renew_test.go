package bootstrap

import (
	"bytes"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const day = 24 * time.Hour

// timerHost is an enrolled agent with a timer.
type timerHost struct {
	RenewOptions
	*ssldir
	t *testing.T
}

func newTimerHost(t *testing.T, a *fleettest.Authority) *timerHost {
	t.Helper()
	enrolled := a.Enrol("web1", func(r *x509.CertificateRequest) { r.DNSNames = []string{"www"} })
	o := Options{Server: a.PuppetAddress, Name: "web1", Dir: t.TempDir(), Timeout: time.Minute, Notef: t.Logf}
	h := &timerHost{RenewOptions{Options: o, Within: 30 * day}, &ssldir{files{options: o}}, t}
	key, err := encodeKey(enrolled.PrivateKey.(crypto.Signer), "")
	require.NoError(t, err)
	for name, text := range map[string]string{
		bundleFile: served(a, bundlePath), crlFile: served(a, crlPath), "certs/web1.pem": string(ca.EncodeCertificates(enrolled.Leaf)), "private_keys/web1.pem": string(key),
	} {
		require.NoError(t, os.MkdirAll(filepath.Dir(h.path(name)), 0o750))
		require.NoError(t, os.WriteFile(h.path(name), []byte(text), 0o600))
	}
	return h
}

func (h *timerHost) try(change ...func(*RenewOptions)) (Renewed, error) {
	o := h.RenewOptions
	for _, c := range change {
		c(&o)
	}
	return Renew(h.t.Context(), o)
}

func (h *timerHost) tick(change ...func(*RenewOptions)) Renewed {
	h.t.Helper()
	r, err := h.try(change...)
	require.NoError(h.t, err)
	return r
}

func rekeying(o *RenewOptions) { o.Rekey = true }

// keyPair loads the files as another program would.
func (h *timerHost) keyPair() tls.Certificate {
	h.t.Helper()
	pair, err := tls.LoadX509KeyPair(h.path("certs/web1.pem"), h.path("private_keys/web1.pem"))
	require.NoError(h.t, err)
	return pair
}

// tree returns each file with its mode and content.
func (h *timerHost) tree() map[string]string {
	tree := map[string]string{}
	require.NoError(h.t, filepath.Walk(h.Dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			tree[strings.TrimPrefix(path, h.Dir)] = info.Mode().String() + contentOf(h.t, path)
		}
		return err
	}))
	return tree
}

func revoke(t *testing.T, a *fleettest.Authority, name string) {
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names(name)})
	require.NoError(t, err)
}

func revokeAnother(t *testing.T, a *fleettest.Authority, name string) {
	a.Enrol(name)
	revoke(t, a, name)
}

func TestNothingChangesWhenNothingIsDue(t *testing.T) {
	t.Parallel()
	h := newTimerHost(t, fleettest.StartAuthority(t))
	for _, name := range []string{bundleFile, crlFile} { // As an agent on Windows saves them.
		require.NoError(t, os.WriteFile(h.path(name), bytes.ReplaceAll(h.read(name), []byte("\n"), []byte("\r\n")), 0o600))
	}
	before := h.tree()
	assert.Equal(t, Renewed{Certificate: h.keyPair().Leaf}, h.tick())
	assert.Equal(t, before, h.tree())

	h.Exec = "false"
	assert.Equal(t, Renewed{Certificate: h.keyPair().Leaf}, h.tick())
	after := h.tree()
	delete(after, "/private/web1.ran")
	assert.Equal(t, before, after)
}

func TestTheCommandFollowsAFirstChangeThatTheTimerDidNotMake(t *testing.T) {
	t.Parallel()
	h := newTimerHost(t, fleettest.StartAuthority(t))
	h.Exec = "true"
	require.False(t, h.tick().Executed)
	require.True(t, h.tick(rekeying, func(byHand *RenewOptions) { byHand.Exec = "" }).Rekeyed)
	assert.True(t, h.tick().Executed, "the service still has the revoked key")
}

func TestTheCommandFollowsEachChangeUntilItSucceeds(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	h := newTimerHost(t, a)
	revokeAnother(t, a, "db1")
	_, err := h.try(func(o *RenewOptions) { o.Exec = "echo no such unit; false" })
	require.ErrorContains(t, err, "no such unit")
	assert.Equal(t, "-rw-------"+served(a, crlPath), h.tree()["/crl.pem"], "a file keeps its mode")

	h.Exec = "true"
	assert.True(t, h.tick().Executed)
	assert.False(t, h.tick().Executed)

	revokeAnother(t, a, "db2")
	require.NoError(t, os.WriteFile(h.path(crlFile), []byte(served(a, crlPath)), 0o600))
	r := h.tick()
	assert.Empty(t, r.Written)
	assert.True(t, r.Executed, "the agent has fetched the CRL, and the service has yet to read it")
}

func TestAWindowLongerThanTheLifetimeRenewsOnce(t *testing.T) {
	t.Parallel()
	h := newTimerHost(t, fleettest.StartAuthority(t))
	old := h.keyPair().Leaf
	h.Within = 10 * 365 * day
	assert.Equal(t, []string{h.path("certs/web1.pem")}, h.tick().Written)
	assert.NotEqual(t, old.SerialNumber, h.keyPair().Leaf.SerialNumber)
	assert.Equal(t, ca.SubjectOf(old), ca.SubjectOf(h.keyPair().Leaf))
	assert.Empty(t, h.tick().Written)
}

func amend(t *testing.T, a *fleettest.Authority, role string) {
	admin, err := client.Open(a.Dir, pb.Role_ROLE_ADMIN, nil)
	require.NoError(t, err)
	defer admin.Close()
	_, err = pb.NewPolicyServiceClient(admin).Amend(t.Context(), &pb.AmendRequest{Name: "web1", SetExtensions: map[string]string{"pp_role": role}})
	require.NoError(t, err)
}

func (h *timerHost) role() string {
	extensions := ca.SubjectOf(h.keyPair().Leaf).Extensions
	require.Len(h.t, extensions, 1)
	return extensions[0].Value
}

func TestRekeyRevokesTheOldKeyOnlyOnceTheNewOneIsInUse(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	h := newTimerHost(t, a)
	amend(t, a, "web")
	require.True(t, h.tick().Renewed)
	old, names := h.keyPair().Leaf, len(h.tree())

	_, err := h.try(rekeying, func(o *RenewOptions) { o.Exec = "false" })
	require.ErrorContains(t, err, "--exec failed")
	assert.False(t, ca.SameKey(old.PublicKey, h.keyPair().Leaf.PublicKey))
	assert.Equal(t, "web", h.role())
	assert.False(t, a.Puppet().Lists(old), "the service still has the old key")
	assert.Equal(t, old, a.Puppet().Certificate("web1"))
	assert.Equal(t, http.StatusOK, a.Puppet(h.keyPair()).Get("expirations").Status)

	amend(t, a, "db")
	h.Exec = "true"
	assert.True(t, h.tick().Rekeyed)
	assert.True(t, a.Puppet().Lists(old))
	assert.Equal(t, h.keyPair().Leaf, a.Puppet().Certificate("web1"))
	assert.Equal(t, "db", h.role(), "an amendment outlives the rekey")
	assert.Equal(t, ca.SubjectOf(old).AltNames, ca.SubjectOf(h.keyPair().Leaf).AltNames)
	assert.Equal(t, served(a, crlPath), contentOf(t, h.path(crlFile)))
	assert.Len(t, h.tree(), names+1, "only the note of the command is new")
	assert.Empty(t, h.tick().Written)
}

func TestARekeyThatStopsAfterAnyStepLeavesAPairThatWorks(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	h := newTimerHost(t, a)
	for done, total := 0, 1; done <= total; done++ {
		r := &renewer{options: h.RenewOptions, dir: h.ssldir}
		require.NoError(t, r.options.TrustSSLDir(h.Dir))
		var err error
		r.key, r.result.Certificate, err = h.credentials()
		require.NoError(t, err)
		r.server, err = connect(t.Context(), r.options.Options, nil)
		require.NoError(t, err)
		r.newKey, err = h.stagedKey(r.key, true)
		require.NoError(t, err)
		reply, err := r.checkIn(t.Context())
		require.NoError(t, err)
		cert, err := x509.ParseCertificate(reply.GetCertificate())
		require.NoError(t, err)

		steps := h.swapSteps(cert)
		total = len(steps)
		for _, step := range steps[:done] {
			require.NoError(t, step())
		}
		assert.Equal(t, http.StatusOK, a.Puppet(h.keyPair()).Get("expirations").Status, "after %d steps", done)

		assert.True(t, h.tick().Rekeyed, "after %d steps, the timer finishes it", done)
		assert.Equal(t, cert, h.keyPair().Leaf)
		assert.True(t, a.Puppet().Lists(r.result.Certificate))
		tree := h.tree()
		assert.Len(t, tree, 4)
		assert.True(t, strings.HasPrefix(tree["/private_keys/web1.pem"], "-rw-------"))
	}
}

func TestAHostThatEnrolsAgainDoesNotMoveToTheKeyOfAnEarlierRekey(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	h := newTimerHost(t, a)
	revoke(t, a, "web1")
	_, err := h.try(rekeying)
	require.ErrorContains(t, err, "is revoked")

	_, err = a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: fleettest.Names("web1")})
	require.NoError(t, err)
	again := newTimerHost(t, a)
	require.NoError(t, os.Rename(h.path(h.stage()), again.path(again.stage())))
	enrolled := again.keyPair().Leaf
	assert.False(t, again.tick().Rekeyed, "whoever stole the old key has the staged one too")
	assert.Equal(t, enrolled, again.keyPair().Leaf)
	assert.Len(t, again.tree(), 4)
}

func TestRekeyKeepsAKeyEncrypted(t *testing.T) {
	t.Parallel()
	h := newTimerHost(t, fleettest.StartAuthority(t))
	text, err := keyfile.Encrypt(h.keyPair().PrivateKey.(crypto.Signer), "secret")
	require.NoError(t, err)
	require.NoError(t, h.mkdir("private", 0o750))
	require.NoError(t, os.WriteFile(h.path("private/password"), []byte("secret"), 0o600))
	require.NoError(t, os.WriteFile(h.path("private_keys/web1.pem"), text, 0o600))
	require.True(t, h.tick(rekeying).Rekeyed)
	block, _ := pem.Decode(h.read("private_keys/web1.pem"))
	assert.Equal(t, "ENCRYPTED PRIVATE KEY", block.Type)
}

// lapse leaves the host with a certificate that has ended.
func (h *timerHost) lapse(a *fleettest.Authority) {
	restart := func(ttl time.Duration) {
		a.Stop()
		a.Options.CertTTL = ttl
		a.Start()
	}
	restart(time.Nanosecond)
	reply := a.Puppet(h.keyPair()).Do(http.MethodPost, "certificate_renewal", nil)
	require.Equal(h.t, http.StatusOK, reply.Status, reply.Body)
	require.NoError(h.t, os.WriteFile(h.path("certs/web1.pem"), []byte(reply.Body), 0o600))
	require.True(h.t, h.keyPair().Leaf.NotAfter.Before(time.Now()))
	restart(0)
}

func TestAHostWhoseCertificateEndedRenewsWithinTheGrace(t *testing.T) {
	t.Parallel()
	for name, tt := range map[string]struct {
		grace   time.Duration
		then    func(*testing.T, *fleettest.Authority)
		refusal string
	}{
		"within it": {},
		"after it":  {grace: time.Nanosecond, refusal: "the grace for renewing it is over"},
		"revoked":   {then: func(t *testing.T, a *fleettest.Authority) { revoke(t, a, "web1") }, refusal: "is revoked"},
		"cleaned": {refusal: "not on record", then: func(t *testing.T, a *fleettest.Authority) {
			_, err := a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: fleettest.Names("web1")})
			require.NoError(t, err)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a := fleettest.StartAuthority(t, func(o *authority.Options) { o.RenewalGrace = tt.grace })
			h := newTimerHost(t, a)
			h.lapse(a)
			if tt.then != nil {
				tt.then(t, a)
			}
			before := h.tree()
			if _, err := h.try(); tt.refusal != "" {
				require.ErrorContains(t, err, tt.refusal)
				assert.NotContains(t, err.Error(), "clock")
				assert.Equal(t, before, h.tree())
			} else {
				require.NoError(t, err)
				assert.Equal(t, http.StatusOK, a.Puppet(h.keyPair()).Get("expirations").Status)
			}
		})
	}
}

func TestARefusedRekeyFailsAndStillRefreshesTheCRL(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.NoRenewal = true })
	h := newTimerHost(t, a)
	revokeAnother(t, a, "db1")
	r, err := h.try(rekeying)
	require.ErrorContains(t, err, "--no-renewal")
	assert.Equal(t, []string{h.path(crlFile)}, r.Written)
	assert.Len(t, h.tree(), 4)
	h.tick()
}

func TestAServerThatCannotBeBelievedChangesNothing(t *testing.T) {
	t.Parallel()
	a, other := fleettest.StartAuthority(t), fleettest.StartAuthority(t)
	h, cert := newTimerHost(t, a), a.Enrol("relay", onLoopback)
	stale := served(a, crlPath)
	revokeAnother(t, a, "db1")
	replyWith := func(certificate []byte) string {
		s, err := connect(t.Context(), withToken(t, a, a.PuppetAddress), nil)
		require.NoError(t, err)
		return protojson.Format(&pb.CheckInResponse{Certificate: certificate, Current: s.trust.holding()})
	}
	plain := httptest.NewServer(http.NotFoundHandler())
	defer plain.Close()
	before := h.tree()
	for problem, server := range map[string]string{
		"give --server the Puppet port":        plain.Listener.Addr().String(),
		"is not the one in this host's ssldir": other.PuppetAddress,
		"latest bundle and CRLs":               startRelay(t, a, cert, map[string]string{crlPath: stale}).address,
		"its CRL from":                         startRelay(t, a, cert, map[string]string{crlPath: served(other, crlPath)}).address,
		"cannot be read":                       startRelay(t, a, cert, map[string]string{puppetCA + "check_in": replyWith([]byte("x"))}).address,
		"another key or name":                  startRelay(t, a, cert, map[string]string{puppetCA + "check_in": replyWith(cert.Leaf.Raw)}).address,
	} {
		_, err := h.try(func(o *RenewOptions) { o.Server, o.Timeout = server, time.Second })
		require.ErrorContains(t, err, problem)
		assert.Equal(t, before, h.tree(), problem)
	}
}

func TestWithoutTheAuthorityTheCRLIsRefreshedAndTheRunFails(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	h := newTimerHost(t, a)
	revokeAnother(t, a, "db1")
	frontend := startRelay(t, a, a.Enrol("relay", onLoopback), map[string]string{bundlePath: served(a, bundlePath), crlPath: served(a, crlPath)})
	a.Stop()
	r, err := h.try(func(o *RenewOptions) { o.Server, o.Timeout = frontend.address, time.Second })
	require.ErrorContains(t, err, "502")
	assert.Equal(t, []string{h.path(crlFile)}, r.Written)
}
