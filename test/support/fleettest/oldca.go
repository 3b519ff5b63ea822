package fleettest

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
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
)

// OldCA keeps a CA directory as Puppet Server would, with one self-signed CA.
type OldCA struct {
	T         *testing.T
	Path      string
	Cert      *x509.Certificate
	Key       crypto.Signer
	Next      int64
	Inventory string
	Revoked   []x509.RevocationListEntry
}

// NewOldCA starts such a directory. The changes apply to the CA's certificate.
func NewOldCA(t *testing.T, key crypto.Signer, change ...func(*x509.Certificate)) *OldCA {
	o := &OldCA{T: t, Path: t.TempDir(), Key: key, Next: 1}
	o.Cert = o.Issue("Puppet CA: old", key.Public(), append([]func(*x509.Certificate){func(c *x509.Certificate) {
		c.IsCA, c.BasicConstraintsValid, c.NotAfter = true, true, time.Now().AddDate(10, 0, 0)
	}}, change...)...)
	o.Put(cadir.BundleFile, ca.EncodeCertificates(o.Cert))
	o.SignCRL()
	require.NoError(t, keyfile.Write(filepath.Join(o.Path, cadir.KeyFile), key))
	return o
}

// CopyOldCA starts from a copy of a real CA directory. It can change files, but signs nothing.
func CopyOldCA(t *testing.T, path string) *OldCA {
	o := &OldCA{T: t, Path: t.TempDir()}
	require.NoError(t, os.CopyFS(o.Path, os.DirFS(path)))
	return o
}

// Put writes a file of the directory.
func (o *OldCA) Put(name string, data []byte) {
	path := filepath.Join(o.Path, name)
	require.NoError(o.T, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(o.T, os.WriteFile(path, data, 0o600))
}

// Remove removes one.
func (o *OldCA) Remove(name string) { require.NoError(o.T, os.Remove(filepath.Join(o.Path, name))) }

// Issue leaves a line in the inventory, and no file.
func (o *OldCA) Issue(name string, key crypto.PublicKey, change ...func(*x509.Certificate)) *x509.Certificate {
	template := &x509.Certificate{
		SerialNumber: big.NewInt(o.Next), Subject: pkix.Name{CommonName: name},
		NotBefore: time.Now().AddDate(0, 0, -3).Add(time.Duration(o.Next) * time.Second), NotAfter: time.Now().AddDate(1, 0, 0),
	}
	for _, apply := range change {
		apply(template)
	}
	parent := o.Cert
	if parent == nil {
		parent = template
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key, o.Key)
	require.NoError(o.T, err)
	cert, err := x509.ParseCertificate(der)
	require.NoError(o.T, err)
	o.Next++
	o.Inventory += cadir.Line{Serial: cert.SerialNumber, NotBefore: cert.NotBefore, NotAfter: cert.NotAfter, Name: name}.String() + "\n"
	return cert
}

// Sign is Issue with a file in signed/.
func (o *OldCA) Sign(name string, change ...func(*x509.Certificate)) *x509.Certificate {
	cert := o.Issue(name, NewKey(o.T).Public(), change...)
	o.Put("signed/"+name+".pem", ca.EncodeCertificates(cert))
	return cert
}

// Request leaves a request waiting.
func (o *OldCA) Request(name string) {
	o.Put("requests/"+name+".pem", CSR(o.T, name, NewKey(o.T)))
}

// Revoke puts a serial on the CRL.
func (o *OldCA) Revoke(serial *big.Int) {
	o.Revoked = append(o.Revoked, x509.RevocationListEntry{SerialNumber: serial, RevocationTime: time.Now().AddDate(0, 0, -2), ReasonCode: 1})
	o.SignCRL()
}

// SignCRL writes the CRL.
func (o *OldCA) SignCRL() {
	issuer := *o.Cert
	issuer.KeyUsage = x509.KeyUsageCRLSign
	der, err := x509.CreateRevocationList(rand.Reader, &x509.RevocationList{
		Number: big.NewInt(int64(len(o.Revoked))), ThisUpdate: time.Now(), NextUpdate: time.Now().AddDate(5, 0, 0), RevokedCertificateEntries: o.Revoked,
	}, &issuer, o.Key)
	require.NoError(o.T, err)
	o.Put(cadir.CRLFile, ca.EncodeCRL(der))
}

// Options brings the inventory and the serial file up to date.
func (o *OldCA) Options(dir string) offline.PuppetImportOptions {
	o.Put(cadir.InventoryFile, []byte(o.Inventory))
	o.Put(cadir.SerialFile, []byte(big.NewInt(o.Next).Text(16)))
	return offline.PuppetImportOptions{Dir: dir, Source: o.Path}
}

// ImportChecked also checks that a dry run foretells the result, that a repeat
// changes nothing, and that the source stays as it is.
func ImportChecked(t *testing.T, opts offline.PuppetImportOptions) offline.PuppetImport {
	t.Helper()
	source, before, dry := FilesUnder(t, opts.Source), FilesUnder(t, opts.Dir), opts
	dry.DryRun = true
	foretold, err := offline.ImportPuppet(t.Context(), dry)
	require.NoError(t, err)
	require.Equal(t, before, FilesUnder(t, opts.Dir), "a dry run wrote")

	result, err := offline.ImportPuppet(t.Context(), opts)
	require.NoError(t, err)
	require.Equal(t, foretold, result)

	after := FilesUnder(t, opts.Dir)
	repeat, err := offline.ImportPuppet(t.Context(), opts)
	require.NoError(t, err)
	require.False(t, repeat.Changed)
	require.Equal(t, after, FilesUnder(t, opts.Dir), "a repeat wrote")
	require.Equal(t, source, FilesUnder(t, opts.Source))
	return result
}

// FilesUnder returns a digest of each file below dir, by its path.
func FilesUnder(t *testing.T, dir string) map[string]string {
	sums := map[string]string{}
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := os.ReadFile(path) //nolint:gosec // The directory is the test's own.
		sums[path] = ca.Fingerprint(data)
		return err
	})
	if !os.IsNotExist(err) {
		require.NoError(t, err)
	}
	return sums
}

// Hosts returns what an authority lists, by name.
func Hosts(t *testing.T, a *Authority) map[string]*pb.Entry {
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

// HostStates returns the states of those.
func HostStates(t *testing.T, a *Authority) map[string]pb.State {
	states := map[string]pb.State{}
	for name, entry := range Hosts(t, a) {
		states[name] = entry.GetState()
	}
	return states
}

// FindingCodes returns the subjects of an import's findings, by code.
func FindingCodes(result offline.PuppetImport) map[string][]string {
	codes := map[string][]string{}
	for _, f := range result.Findings {
		codes[f.Code] = append(codes[f.Code], f.Subject)
	}
	return codes
}
