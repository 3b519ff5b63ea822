package authority_test

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"io"
	"io/fs"
	"math/big"
	"os"
	"path/filepath"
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

const cadirFixture = "../offline/cadir/testdata/cadir-7"

// oldCA keeps a CA directory as Puppet Server would, with one self-signed CA.
type oldCA struct {
	t         *testing.T
	path      string
	cert      *x509.Certificate
	key       crypto.Signer
	next      int64
	inventory string
	revoked   []x509.RevocationListEntry
}

func newOldCA(t *testing.T, key crypto.Signer, change ...func(*x509.Certificate)) *oldCA {
	o := &oldCA{t: t, path: t.TempDir(), key: key, next: 1}
	o.cert = o.issue("Puppet CA: old", key.Public(), append([]func(*x509.Certificate){func(c *x509.Certificate) {
		c.IsCA, c.BasicConstraintsValid, c.NotAfter = true, true, time.Now().AddDate(10, 0, 0)
	}}, change...)...)
	o.put(cadir.BundleFile, ca.EncodeCertificates(o.cert))
	o.signCRL()
	require.NoError(t, keyfile.Write(filepath.Join(o.path, cadir.KeyFile), key))
	return o
}

func (o *oldCA) put(name string, data []byte) {
	path := filepath.Join(o.path, name)
	require.NoError(o.t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(o.t, os.WriteFile(path, data, 0o600))
}

func (o *oldCA) remove(name string) { require.NoError(o.t, os.Remove(filepath.Join(o.path, name))) }

// issue leaves a line in the inventory, and no file.
func (o *oldCA) issue(name string, key crypto.PublicKey, change ...func(*x509.Certificate)) *x509.Certificate {
	template := &x509.Certificate{
		SerialNumber: big.NewInt(o.next), Subject: pkix.Name{CommonName: name},
		NotBefore: time.Now().AddDate(0, 0, -3).Add(time.Duration(o.next) * time.Second), NotAfter: time.Now().AddDate(1, 0, 0),
	}
	for _, apply := range change {
		apply(template)
	}
	parent := o.cert
	if parent == nil {
		parent = template
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key, o.key)
	require.NoError(o.t, err)
	cert, err := x509.ParseCertificate(der)
	require.NoError(o.t, err)
	o.next++
	o.inventory += cadir.Line{Serial: cert.SerialNumber, NotBefore: cert.NotBefore, NotAfter: cert.NotAfter, Name: name}.String() + "\n"
	return cert
}

func (o *oldCA) sign(name string, change ...func(*x509.Certificate)) *x509.Certificate {
	cert := o.issue(name, fleettest.NewKey(o.t).Public(), change...)
	o.put("signed/"+name+".pem", ca.EncodeCertificates(cert))
	return cert
}

func (o *oldCA) request(name string) {
	o.put("requests/"+name+".pem", fleettest.CSR(o.t, name, fleettest.NewKey(o.t)))
}

func (o *oldCA) revoke(serial *big.Int) {
	o.revoked = append(o.revoked, x509.RevocationListEntry{SerialNumber: serial, RevocationTime: time.Now().AddDate(0, 0, -2), ReasonCode: 1})
	o.signCRL()
}

func (o *oldCA) signCRL() {
	issuer := *o.cert
	issuer.KeyUsage = x509.KeyUsageCRLSign
	der, err := x509.CreateRevocationList(rand.Reader, &x509.RevocationList{
		Number: big.NewInt(int64(len(o.revoked))), ThisUpdate: time.Now(), NextUpdate: time.Now().AddDate(5, 0, 0), RevokedCertificateEntries: o.revoked,
	}, &issuer, o.key)
	require.NoError(o.t, err)
	o.put(cadir.CRLFile, ca.EncodeCRL(der))
}

// options brings the inventory and the serial file up to date.
func (o *oldCA) options(dir string) authority.PuppetImportOptions {
	o.put(cadir.InventoryFile, []byte(o.inventory))
	o.put(cadir.SerialFile, []byte(big.NewInt(o.next).Text(16)))
	return authority.PuppetImportOptions{Dir: dir, Source: o.path}
}

// importChecked also checks that a dry run foretells the result, that a repeat
// changes nothing, and that the source stays as it is.
func importChecked(t *testing.T, opts authority.PuppetImportOptions) authority.PuppetImport {
	t.Helper()
	source, before, dry := filesUnder(t, opts.Source), filesUnder(t, opts.Dir), opts
	dry.DryRun = true
	foretold, err := authority.ImportPuppet(t.Context(), dry)
	require.NoError(t, err)
	require.Equal(t, before, filesUnder(t, opts.Dir), "a dry run wrote")

	result, err := authority.ImportPuppet(t.Context(), opts)
	require.NoError(t, err)
	require.Equal(t, foretold, result)

	after := filesUnder(t, opts.Dir)
	repeat, err := authority.ImportPuppet(t.Context(), opts)
	require.NoError(t, err)
	require.False(t, repeat.Changed)
	require.Equal(t, after, filesUnder(t, opts.Dir), "a repeat wrote")
	require.Equal(t, source, filesUnder(t, opts.Source))
	return result
}

func filesUnder(t *testing.T, dir string) map[string]string {
	sums := map[string]string{}
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := os.ReadFile(path)
		sums[path] = ca.Fingerprint(data)
		return err
	})
	if !os.IsNotExist(err) {
		require.NoError(t, err)
	}
	return sums
}

func copyOfFixture(t *testing.T) *oldCA {
	o := &oldCA{t: t, path: t.TempDir()}
	require.NoError(t, os.CopyFS(o.path, os.DirFS(cadirFixture)))
	return o
}

func puppetHosts(t *testing.T, a *fleettest.Authority) map[string]*pb.Entry {
	stream, err := a.Admin.List(t.Context(), &pb.ListRequest{})
	require.NoError(t, err)
	hosts := map[string]*pb.Entry{}
	for {
		page, err := stream.Recv()
		if err != nil {
			require.ErrorIs(t, err, io.EOF)
			return hosts
		}
		for _, entry := range page.GetEntries() {
			hosts[entry.GetName()] = entry
		}
	}
}

func hostStates(t *testing.T, a *fleettest.Authority) map[string]pb.State {
	states := map[string]pb.State{}
	for name, entry := range puppetHosts(t, a) {
		states[name] = entry.GetState()
	}
	return states
}

func exactly(names ...string) *pb.Selection {
	selection := &pb.Selection{}
	for _, name := range names {
		selection.Targets = append(selection.Targets, &pb.Target{Name: name})
	}
	return selection
}

func findingCodes(result authority.PuppetImport) map[string][]string {
	codes := map[string][]string{}
	for _, f := range result.Findings {
		codes[f.Code] = append(codes[f.Code], f.Subject)
	}
	return codes
}
