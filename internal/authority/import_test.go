package authority_test

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"math/big"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestImportListsWhatPuppetServerListed(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	result := importChecked(t, authority.PuppetImportOptions{Dir: dir, Source: cadirFixture, Names: []string{"puppet"}})
	require.Equal(t, []string{"puppet.example.test"}, result.ServerNames)
	require.NotContains(t, result.Names, "puppet.example.test")
	require.FileExists(t, result.RootKeyFile)

	type row struct {
		State, Fingerprint string
		Serial             int64
	}
	var want map[string]row
	text, err := os.ReadFile(cadirFixture + ".expected.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &want))

	a := fleettest.ServeAuthority(t, dir)
	got := map[string]row{}
	for name, e := range puppetHosts(t, a) {
		serial, _ := new(big.Int).SetString("0"+e.GetSerial(), 16)
		got[name] = row{strings.ToLower(strings.TrimPrefix(e.GetState().String(), "STATE_")), e.GetFingerprint(), serial.Int64()}
	}
	require.Equal(t, want, got)

	bundle, err := os.ReadFile(filepath.Join(cadirFixture, cadir.BundleFile))
	require.NoError(t, err)
	require.Equal(t, string(bundle), a.Puppet().Get("certificate/ca").Body)
	crl, reasons := a.Puppet().CRLs()[0], map[int64]int{}
	for _, entry := range crl.RevokedCertificateEntries {
		reasons[entry.SerialNumber.Int64()] = entry.ReasonCode
	}
	require.Equal(t, map[int64]int{5: 1, 6: 1, 7: 1, 10: 1}, reasons)
	require.Greater(t, crl.Number.Int64(), int64(4))

	for _, dryRun := range []bool{false, true} {
		_, err = authority.ImportPuppet(t.Context(), authority.PuppetImportOptions{Dir: dir, Source: cadirFixture, DryRun: dryRun})
		require.ErrorContains(t, err, "in use")
	}
}

func TestImportTakesAReorderedBundleAndSignsALostRootCRL(t *testing.T) {
	source, err := cadir.Open(cadirFixture)
	require.NoError(t, err)
	lists, err := source.CRLs()
	require.NoError(t, err)
	bundle := strings.ReplaceAll("Our CA\n"+string(ca.EncodeCertificates(source.Chain.Root(), source.Signer)), "\n", "\r\n")
	o, dir := copyOfFixture(t), t.TempDir()
	o.put(cadir.BundleFile, []byte(bundle))
	o.put(cadir.CRLFile, ca.EncodeCRL(lists[0].Raw))

	codes := findingCodes(importChecked(t, authority.PuppetImportOptions{Dir: dir, Source: o.path}))
	require.Contains(t, codes, "ancestor-crl")
	require.Contains(t, codes, "bundle-order")
	a := fleettest.ServeAuthority(t, dir)
	require.Equal(t, bundle, a.Puppet().Get("certificate/ca").Body)
	require.Len(t, a.Puppet().CRLs(), 2)

	out := t.TempDir()
	_, err = authority.ExportPuppet(t.Context(), a.Admin, authority.PuppetExportOptions{Dir: dir, Destination: out})
	require.NoError(t, err)
	exported, err := cadir.Open(out)
	require.NoError(t, err)
	require.Same(t, exported.Signer, exported.Chain.Certificates()[0])
	lists, err = exported.CRLs()
	require.NoError(t, err)
	require.Same(t, exported.Signer, exported.Chain.IssuerOfCRL(lists[0]))

	o.remove(cadir.RootKeyFile)
	_, err = authority.ImportPuppet(t.Context(), authority.PuppetImportOptions{Dir: t.TempDir(), Source: o.path})
	require.ErrorContains(t, err, "supply its key as root_key.pem")
}

func TestImportReportsEachInconsistencyAndGoesOn(t *testing.T) {
	o, dir := newOldCA(t, fleettest.NewKey(t)), t.TempDir()
	superseded := o.sign("web")
	o.sign("web")
	o.request("web")
	o.put("signed/spare.pem", ca.EncodeCertificates(superseded))
	deleted := o.issue("deleted", fleettest.NewKey(t).Public())
	upper := o.sign("Upper")
	o.sign("expired", func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Hour) })
	o.sign("early", func(c *x509.Certificate) { c.NotBefore = time.Now().Add(time.Hour) })
	twin := o.sign("twin1")
	o.next--
	o.sign("twin2")
	listed := o.inventory
	o.sign("unlisted")
	o.inventory = listed + "junk\n"
	o.revoke(big.NewInt(900))
	o.put("signed/junk.pem", []byte("junk"))
	o.put("requests/junk.pem", []byte("junk"))
	o.put("signed/other.pem", ca.EncodeCertificates(newOldCA(t, fleettest.NewKey(t)).sign("other")))

	require.Equal(t, map[string][]string{
		"unreadable": {"signed/junk.pem", "inventory.txt line 10"}, "foreign": {"signed/other.pem"}, "bad-request": {"requests/junk.pem"},
		"name-mismatch": {"signed/spare.pem"}, "invalid-name": {"signed/Upper.pem"}, "signed-and-requested": {"requests/web.pem"},
		"expired": {"signed/expired.pem"}, "not-yet-valid": {"signed/early.pem"}, "duplicate-serial": {"signed/twin2.pem", "inventory.txt line 9"},
		"live-without-file": {"inventory.txt line 4"}, "not-in-inventory": {"inventory.txt"}, "revoked-unknown": {"ca_crl.pem"}, "serial-behind": {"serial"},
	}, findingCodes(importChecked(t, o.options(dir))))

	a := fleettest.ServeAuthority(t, dir)
	require.Len(t, puppetHosts(t, a), 8)
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: exactly("web", "deleted", "Upper", "twin2")})
	require.NoError(t, err)
	for _, cert := range []*x509.Certificate{superseded, deleted, upper, twin, {SerialNumber: big.NewInt(900)}} {
		require.True(t, a.Puppet().Lists(cert), cert.Subject.CommonName)
	}
}

func TestMergeBringsNewsAndUndoesNothing(t *testing.T) {
	o, dir := newOldCA(t, fleettest.NewKey(t)), t.TempDir()
	certs := map[string]*x509.Certificate{}
	for _, name := range []string{"revoked-here", "cleaned-here", "rebuilt-here", "revoked-there", "cleaned-there", "rebuilt-there", "asks-again", "renewed-there"} {
		certs[name] = o.sign(name)
	}
	for _, name := range []string{"rejected-here", "disputed", "signed-here", "signed-there"} {
		o.request(name)
	}
	importChecked(t, o.options(dir))

	a := fleettest.ServeAuthority(t, dir)
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: exactly("revoked-here")})
	require.NoError(t, err)
	_, err = a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: exactly("cleaned-here", "rebuilt-here")})
	require.NoError(t, err)
	_, err = a.Admin.Reject(t.Context(), &pb.RejectRequest{Selection: exactly("rejected-here", "disputed")})
	require.NoError(t, err)
	a.Puppet().Submit("rebuilt-here", fleettest.CSR(t, "rebuilt-here", fleettest.NewKey(t)))
	_, err = a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: exactly("rebuilt-here", "signed-here")})
	require.NoError(t, err)
	rebuilt := a.Puppet().Certificate("rebuilt-here")
	frontend, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "edge"})
	snapshot, err := pb.NewFrontendServiceClient(frontend).Snapshot(t.Context(), &pb.SnapshotRequest{})
	require.NoError(t, err)
	followed, err := snapshot.Recv()
	require.NoError(t, err)
	require.NoError(t, frontend.Close())
	a.Stop()

	for _, name := range []string{"revoked-there", "cleaned-there", "rebuilt-there", "asks-again"} {
		o.revoke(certs[name].SerialNumber)
	}
	for _, file := range []string{"signed/cleaned-there.pem", "signed/asks-again.pem", "requests/signed-there.pem", "requests/disputed.pem"} {
		o.remove(file)
	}
	o.request("asks-again")
	later := map[string]*x509.Certificate{}
	for _, name := range []string{"new", "rebuilt-there", "renewed-there", "signed-there", "revoked-here", "disputed"} {
		later[name] = o.sign(name)
	}
	importChecked(t, o.options(dir))

	a.Start()
	const signed, revoked = pb.State_STATE_SIGNED, pb.State_STATE_REVOKED
	require.Equal(t, map[string]pb.State{
		"revoked-here": revoked, "rebuilt-here": signed, "signed-here": signed, "revoked-there": revoked, "cleaned-there": revoked,
		"rebuilt-there": signed, "renewed-there": signed, "signed-there": signed, "asks-again": pb.State_STATE_REQUESTED, "new": signed,
	}, hostStates(t, a))
	require.Equal(t, rebuilt.Raw, a.Puppet().Certificate("rebuilt-here").Raw)
	require.Equal(t, later["renewed-there"].Raw, a.Puppet().Certificate("renewed-there").Raw)
	for _, cert := range []*x509.Certificate{certs["cleaned-here"], certs["cleaned-there"], certs["rebuilt-there"], later["revoked-here"], later["disputed"]} {
		require.True(t, a.Puppet().Lists(cert), cert.Subject.CommonName)
	}
	require.False(t, a.Puppet().Lists(later["rebuilt-there"]))
	a.Stop()

	core, err := authority.Open(t.Context(), authority.Options{Dir: dir})
	require.NoError(t, err)
	defer core.Close()
	require.NoError(t, core.CheckPosition(t.Context(), followed.GetPosition()))
}

func TestInterruptedImportChangesNothing(t *testing.T) {
	o, dir := newOldCA(t, fleettest.NewKey(t)), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "lock"), nil, 0o600))
	for round := range 2 {
		for i := range 250 {
			o.sign(fmt.Sprintf("host%d-%d", round, i))
		}
		before, opts := filesUnder(t, dir), o.options(dir)
		ctx, cancel := context.WithCancel(t.Context())
		opts.Progress = func(stage string, _, _ int) {
			if stage == "inventory" {
				require.FileExists(t, filepath.Join(dir, "store.db.new"))
				cancel()
			}
		}
		_, err := authority.ImportPuppet(ctx, opts)
		require.ErrorIs(t, err, context.Canceled)
		require.Equal(t, before, filesUnder(t, dir))

		require.NoError(t, os.WriteFile(filepath.Join(dir, "store.db.new"), []byte("left by a killed import"), 0o600))
		require.Equal(t, 250, importChecked(t, o.options(dir)).Signed)
	}
}

func TestImportRefusals(t *testing.T) {
	tests := []struct {
		name, want string
		spoil      func(*oldCA, *authority.PuppetImportOptions)
	}{
		{"data directory in the source", "never writes", func(o *oldCA, opts *authority.PuppetImportOptions) { opts.Dir = filepath.Join(o.path, "a", "b") }},
		{"another CA", "another CA", func(o *oldCA, opts *authority.PuppetImportOptions) {
			importChecked(o.t, newOldCA(o.t, fleettest.NewKey(o.t)).options(opts.Dir))
		}},
		{"expired CA", "expired on", func(o *oldCA, opts *authority.PuppetImportOptions) {
			opts.Source = newOldCA(o.t, o.key, func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Hour) }).path
		}},
		{"key of another CA", "fits no certificate", func(o *oldCA, _ *authority.PuppetImportOptions) {
			o.put(cadir.BundleFile, ca.EncodeCertificates(newOldCA(o.t, fleettest.NewKey(o.t)).cert))
		}},
		{"CRL emptied", "has no CRL", func(o *oldCA, _ *authority.PuppetImportOptions) { o.put(cadir.CRLFile, nil) }},
		{"CRL lost", "is missing", func(o *oldCA, _ *authority.PuppetImportOptions) { o.remove(cadir.CRLFile) }},
		{"CRL cut short", "cut short", func(o *oldCA, _ *authority.PuppetImportOptions) {
			o.put(cadir.CRLFile, []byte("-----BEGIN X509 CRL-----\nMIIC"))
		}},
		{"certificate that names the authority", "pass for the authority", func(o *oldCA, _ *authority.PuppetImportOptions) {
			o.sign("web", func(c *x509.Certificate) { c.URIs = []*url.URL{{Scheme: "fleetpki", Host: "authority"}} })
		}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			o := newOldCA(t, fleettest.NewKey(t))
			opts := o.options(t.TempDir())
			tt.spoil(o, &opts)
			store := filepath.Join(opts.Dir, "store.db")
			before := filesUnder(t, store)
			_, err := authority.ImportPuppet(t.Context(), opts)
			require.ErrorContains(t, err, tt.want)
			require.Equal(t, before, filesUnder(t, store))
		})
	}
}

func TestACAThatNeverRevokedNeedsNoCRL(t *testing.T) {
	o := newOldCA(t, fleettest.NewKey(t))
	o.sign("web")
	o.remove(cadir.CRLFile)
	opts := o.options(t.TempDir())
	opts.NothingRevoked = true
	require.Contains(t, findingCodes(importChecked(t, opts)), "no-crl")
	require.Empty(t, fleettest.ServeAuthority(t, opts.Dir).Puppet().CRLs()[0].RevokedCertificateEntries)
}

func TestANameWithAFinalDotIsAHost(t *testing.T) {
	const name = "web.example.test."
	key, err := keyfile.Read(filepath.Join(cadirFixture, cadir.KeyFile))
	require.NoError(t, err)
	o := newOldCA(t, key)
	cert := o.sign(name, func(c *x509.Certificate) { c.DNSNames = []string{name} })
	opts := o.options(t.TempDir())
	require.Equal(t, 1, importChecked(t, opts).Signed)
	a := fleettest.ServeAuthority(t, opts.Dir)
	require.Equal(t, cert.Raw, a.Puppet().Certificate(name).Raw)

	out := t.TempDir()
	_, err = authority.ExportPuppet(t.Context(), a.Admin, authority.PuppetExportOptions{Dir: opts.Dir, Destination: out})
	require.NoError(t, err)
	require.FileExists(t, filepath.Join(out, "signed", name+".pem"))

	_, err = a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: exactly(name)})
	require.NoError(t, err)
	require.True(t, a.Puppet().Lists(cert))
	require.Equal(t, map[string]pb.State{name: pb.State_STATE_REVOKED}, hostStates(t, a))
}

func TestAncientCAStillIssuesAndRevokes(t *testing.T) {
	dir := t.TempDir()
	result := importChecked(t, authority.PuppetImportOptions{Dir: dir, Source: "../offline/cadir/testdata/ssldir-old"})
	require.Equal(t, 1, result.Revoked)

	a := fleettest.ServeAuthority(t, dir)
	a.Puppet().Submit("new", fleettest.CSR(t, "new", fleettest.NewKey(t)))
	_, err := a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: exactly("new")})
	require.NoError(t, err)
	cert := a.Puppet().Certificate("new")
	_, err = a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: exactly("new")})
	require.NoError(t, err)
	require.True(t, a.Puppet().Lists(cert))
	require.True(t, a.Puppet().Lists(a.Puppet().Certificate("gone")))
}
