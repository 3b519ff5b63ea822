package offline_test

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
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const cadirFixture = "cadir/testdata/cadir-7"

func TestImportListsWhatPuppetServerListed(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	result := fleettest.ImportChecked(t, offline.PuppetImportOptions{Dir: dir, Source: cadirFixture, Names: []string{"puppet"}})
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
	for name, e := range fleettest.Hosts(t, a) {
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
		_, err = offline.ImportPuppet(t.Context(), offline.PuppetImportOptions{Dir: dir, Source: cadirFixture, DryRun: dryRun})
		require.ErrorContains(t, err, "in use")
	}
}

func TestImportTakesAReorderedBundleAndSignsALostRootCRL(t *testing.T) {
	source, err := cadir.Open(cadirFixture)
	require.NoError(t, err)
	lists, err := source.CRLs()
	require.NoError(t, err)
	bundle := strings.ReplaceAll("Our CA\n"+string(ca.EncodeCertificates(source.Chain.Root(), source.Signer)), "\n", "\r\n")
	o, dir := fleettest.CopyOldCA(t, cadirFixture), t.TempDir()
	o.Put(cadir.BundleFile, []byte(bundle))
	o.Put(cadir.CRLFile, ca.EncodeCRL(lists[0].Raw))

	codes := fleettest.FindingCodes(fleettest.ImportChecked(t, offline.PuppetImportOptions{Dir: dir, Source: o.Path}))
	require.Contains(t, codes, "ancestor-crl")
	require.Contains(t, codes, "bundle-order")
	a := fleettest.ServeAuthority(t, dir)
	require.Equal(t, bundle, a.Puppet().Get("certificate/ca").Body)
	require.Len(t, a.Puppet().CRLs(), 2)

	out := t.TempDir()
	_, err = offline.ExportPuppet(t.Context(), a.Admin, offline.PuppetExportOptions{Dir: dir, Destination: out})
	require.NoError(t, err)
	exported, err := cadir.Open(out)
	require.NoError(t, err)
	require.Same(t, exported.Signer, exported.Chain.Certificates()[0])
	lists, err = exported.CRLs()
	require.NoError(t, err)
	require.Same(t, exported.Signer, exported.Chain.IssuerOfCRL(lists[0]))

	o.Remove(cadir.RootKeyFile)
	_, err = offline.ImportPuppet(t.Context(), offline.PuppetImportOptions{Dir: t.TempDir(), Source: o.Path})
	require.ErrorContains(t, err, "supply its key as root_key.pem")
}

func TestImportReportsEachInconsistencyAndGoesOn(t *testing.T) {
	o, dir := fleettest.NewOldCA(t, fleettest.NewKey(t)), t.TempDir()
	superseded := o.Sign("web")
	o.Sign("web")
	o.Request("web")
	o.Put("signed/spare.pem", ca.EncodeCertificates(superseded))
	deleted := o.Issue("deleted", fleettest.NewKey(t).Public())
	upper := o.Sign("Upper")
	o.Sign("expired", func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Hour) })
	o.Sign("early", func(c *x509.Certificate) { c.NotBefore = time.Now().Add(time.Hour) })
	twin := o.Sign("twin1")
	o.Next--
	o.Sign("twin2")
	listed := o.Inventory
	o.Sign("unlisted")
	o.Inventory = listed + "junk\n"
	o.Revoke(big.NewInt(900))
	o.Put("signed/junk.pem", []byte("junk"))
	o.Put("requests/junk.pem", []byte("junk"))
	o.Put("signed/other.pem", ca.EncodeCertificates(fleettest.NewOldCA(t, fleettest.NewKey(t)).Sign("other")))

	require.Equal(t, map[string][]string{
		"unreadable": {"signed/junk.pem", "inventory.txt line 10"}, "foreign": {"signed/other.pem"}, "bad-request": {"requests/junk.pem"},
		"name-mismatch": {"signed/spare.pem"}, "invalid-name": {"signed/Upper.pem"}, "signed-and-requested": {"requests/web.pem"},
		"expired": {"signed/expired.pem"}, "not-yet-valid": {"signed/early.pem"}, "duplicate-serial": {"signed/twin2.pem", "inventory.txt line 9"},
		"live-without-file": {"inventory.txt line 4"}, "not-in-inventory": {"inventory.txt"}, "revoked-unknown": {"ca_crl.pem"}, "serial-behind": {"serial"},
	}, fleettest.FindingCodes(fleettest.ImportChecked(t, o.Options(dir))))

	a := fleettest.ServeAuthority(t, dir)
	require.Len(t, fleettest.Hosts(t, a), 8)
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web", "deleted", "Upper", "twin2")})
	require.NoError(t, err)
	for _, cert := range []*x509.Certificate{superseded, deleted, upper, twin, {SerialNumber: big.NewInt(900)}} {
		require.True(t, a.Puppet().Lists(cert), cert.Subject.CommonName)
	}
}

func TestMergeBringsNewsAndUndoesNothing(t *testing.T) {
	o, dir := fleettest.NewOldCA(t, fleettest.NewKey(t)), t.TempDir()
	certs := map[string]*x509.Certificate{}
	for _, name := range []string{"revoked-here", "cleaned-here", "rebuilt-here", "revoked-there", "cleaned-there", "rebuilt-there", "asks-again", "renewed-there"} {
		certs[name] = o.Sign(name)
	}
	for _, name := range []string{"rejected-here", "disputed", "signed-here", "signed-there"} {
		o.Request(name)
	}
	fleettest.ImportChecked(t, o.Options(dir))

	a := fleettest.ServeAuthority(t, dir)
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("revoked-here")})
	require.NoError(t, err)
	_, err = a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: fleettest.Names("cleaned-here", "rebuilt-here")})
	require.NoError(t, err)
	_, err = a.Admin.Reject(t.Context(), &pb.RejectRequest{Selection: fleettest.Names("rejected-here", "disputed")})
	require.NoError(t, err)
	a.Puppet().Submit("rebuilt-here", fleettest.CSR(t, "rebuilt-here", fleettest.NewKey(t)))
	_, err = a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("rebuilt-here", "signed-here")})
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
		o.Revoke(certs[name].SerialNumber)
	}
	for _, file := range []string{"signed/cleaned-there.pem", "signed/asks-again.pem", "requests/signed-there.pem", "requests/disputed.pem"} {
		o.Remove(file)
	}
	o.Request("asks-again")
	later := map[string]*x509.Certificate{}
	for _, name := range []string{"new", "rebuilt-there", "renewed-there", "signed-there", "revoked-here", "disputed"} {
		later[name] = o.Sign(name)
	}
	fleettest.ImportChecked(t, o.Options(dir))

	a.Start()
	const signed, revoked = pb.State_STATE_SIGNED, pb.State_STATE_REVOKED
	require.Equal(t, map[string]pb.State{
		"revoked-here": revoked, "rebuilt-here": signed, "signed-here": signed, "revoked-there": revoked, "cleaned-there": revoked,
		"rebuilt-there": signed, "renewed-there": signed, "signed-there": signed, "asks-again": pb.State_STATE_REQUESTED, "new": signed,
	}, fleettest.HostStates(t, a))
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
	require.NoError(t, core.Feed().CheckPosition(t.Context(), followed.GetPosition()))
}

func TestInterruptedImportChangesNothing(t *testing.T) {
	o, dir := fleettest.NewOldCA(t, fleettest.NewKey(t)), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "lock"), nil, 0o600))
	for round := range 2 {
		for i := range 250 {
			o.Sign(fmt.Sprintf("host%d-%d", round, i))
		}
		before, opts := fleettest.FilesUnder(t, dir), o.Options(dir)
		ctx, cancel := context.WithCancel(t.Context())
		opts.Progress = func(stage string, _, _ int) {
			if stage == "inventory" {
				require.FileExists(t, filepath.Join(dir, "store.db.new"))
				cancel()
			}
		}
		_, err := offline.ImportPuppet(ctx, opts)
		require.ErrorIs(t, err, context.Canceled)
		require.Equal(t, before, fleettest.FilesUnder(t, dir))

		require.NoError(t, os.WriteFile(filepath.Join(dir, "store.db.new"), []byte("left by a killed import"), 0o600))
		require.Equal(t, 250, fleettest.ImportChecked(t, o.Options(dir)).Signed)
	}
}

func TestImportRefusals(t *testing.T) {
	tests := []struct {
		name, want string
		spoil      func(*fleettest.OldCA, *offline.PuppetImportOptions)
	}{
		{"data directory in the source", "never writes", func(o *fleettest.OldCA, opts *offline.PuppetImportOptions) {
			opts.Dir = filepath.Join(o.Path, "a", "b")
		}},
		{"another CA", "another CA", func(o *fleettest.OldCA, opts *offline.PuppetImportOptions) {
			fleettest.ImportChecked(o.T, fleettest.NewOldCA(o.T, fleettest.NewKey(o.T)).Options(opts.Dir))
		}},
		{"expired CA", "expired on", func(o *fleettest.OldCA, opts *offline.PuppetImportOptions) {
			opts.Source = fleettest.NewOldCA(o.T, o.Key, func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Hour) }).Path
		}},
		{"key of another CA", "fits no certificate", func(o *fleettest.OldCA, _ *offline.PuppetImportOptions) {
			o.Put(cadir.BundleFile, ca.EncodeCertificates(fleettest.NewOldCA(o.T, fleettest.NewKey(o.T)).Cert))
		}},
		{"CRL emptied", "has no CRL", func(o *fleettest.OldCA, _ *offline.PuppetImportOptions) { o.Put(cadir.CRLFile, nil) }},
		{"CRL lost", "is missing", func(o *fleettest.OldCA, _ *offline.PuppetImportOptions) { o.Remove(cadir.CRLFile) }},
		{"CRL cut short", "cut short", func(o *fleettest.OldCA, _ *offline.PuppetImportOptions) {
			o.Put(cadir.CRLFile, []byte("-----BEGIN X509 CRL-----\nMIIC"))
		}},
		{"certificate that names the authority", "pass for the authority", func(o *fleettest.OldCA, _ *offline.PuppetImportOptions) {
			o.Sign("web", func(c *x509.Certificate) { c.URIs = []*url.URL{{Scheme: "fleetpki", Host: "authority"}} })
		}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			o := fleettest.NewOldCA(t, fleettest.NewKey(t))
			opts := o.Options(t.TempDir())
			tt.spoil(o, &opts)
			store := filepath.Join(opts.Dir, "store.db")
			before := fleettest.FilesUnder(t, store)
			_, err := offline.ImportPuppet(t.Context(), opts)
			require.ErrorContains(t, err, tt.want)
			require.Equal(t, before, fleettest.FilesUnder(t, store))
		})
	}
}

func TestACAThatNeverRevokedNeedsNoCRL(t *testing.T) {
	o := fleettest.NewOldCA(t, fleettest.NewKey(t))
	o.Sign("web")
	o.Remove(cadir.CRLFile)
	opts := o.Options(t.TempDir())
	opts.NothingRevoked = true
	require.Contains(t, fleettest.FindingCodes(fleettest.ImportChecked(t, opts)), "no-crl")
	require.Empty(t, fleettest.ServeAuthority(t, opts.Dir).Puppet().CRLs()[0].RevokedCertificateEntries)
}

func TestANameWithAFinalDotIsAHost(t *testing.T) {
	const name = "web.example.test."
	key, err := keyfile.Read(filepath.Join(cadirFixture, cadir.KeyFile))
	require.NoError(t, err)
	o := fleettest.NewOldCA(t, key)
	cert := o.Sign(name, func(c *x509.Certificate) { c.DNSNames = []string{name} })
	opts := o.Options(t.TempDir())
	require.Equal(t, 1, fleettest.ImportChecked(t, opts).Signed)
	a := fleettest.ServeAuthority(t, opts.Dir)
	require.Equal(t, cert.Raw, a.Puppet().Certificate(name).Raw)

	out := t.TempDir()
	_, err = offline.ExportPuppet(t.Context(), a.Admin, offline.PuppetExportOptions{Dir: opts.Dir, Destination: out})
	require.NoError(t, err)
	require.FileExists(t, filepath.Join(out, "signed", name+".pem"))

	_, err = a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names(name)})
	require.NoError(t, err)
	require.True(t, a.Puppet().Lists(cert))
	require.Equal(t, map[string]pb.State{name: pb.State_STATE_REVOKED}, fleettest.HostStates(t, a))
}

func TestAncientCAStillIssuesAndRevokes(t *testing.T) {
	dir := t.TempDir()
	result := fleettest.ImportChecked(t, offline.PuppetImportOptions{Dir: dir, Source: "cadir/testdata/ssldir-old"})
	require.Equal(t, 1, result.Revoked)

	a := fleettest.ServeAuthority(t, dir)
	a.Puppet().Submit("new", fleettest.CSR(t, "new", fleettest.NewKey(t)))
	_, err := a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("new")})
	require.NoError(t, err)
	cert := a.Puppet().Certificate("new")
	_, err = a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("new")})
	require.NoError(t, err)
	require.True(t, a.Puppet().Lists(cert))
	require.True(t, a.Puppet().Lists(a.Puppet().Certificate("gone")))
}
