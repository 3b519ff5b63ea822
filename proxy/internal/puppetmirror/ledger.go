package puppetmirror

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/durable"
	"github.com/fleetpki/fleetpki/internal/keyfile"
)

// substance is a digest of what the files mean, whatever their spelling. The
// ledger holds the one that the compiler last loaded, and is on disk before any
// file changes: a reload is owed while the two differ, however the frontend ended.
type substance struct {
	// Identity covers ca.pem, the certificate and the key.
	Identity string `json:"identity"`
	CRLs     string `json:"crls"`
}

// LedgerPath is where a mirror keeps what the compiler has loaded, in a frontend's directory.
func LedgerPath(dir string) string { return filepath.Join(dir, "compiler-loaded.json") }

func (m *Mirror) ledger() string { return LedgerPath(m.opts.Dir) }

// measure counts a file that cannot be read as empty.
func (m *Mirror) measure() substance {
	var parts []string
	for _, path := range []string{m.dir.bundle(), m.dir.certificate(m.opts.Name)} {
		text, _ := read(path)
		certs, _ := ca.ParseCertificates(text)
		for _, cert := range certs {
			parts = append(parts, filepath.Base(path)+ca.Fingerprint(cert.Raw))
		}
	}
	slices.Sort(parts)
	var public []byte
	text, _ := read(m.dir.key(m.opts.Name))
	if key, err := keyfile.Parse(text); err == nil {
		public, _ = x509.MarshalPKIXPublicKey(key.Public())
	}
	crls, _ := read(m.dir.crls())
	return substance{
		Identity: fmt.Sprintf("%x", sha256.Sum256(fmt.Append(public, parts))),
		CRLs:     fmt.Sprintf("%x", sha256.Sum256(crls)),
	}
}

// openLedger takes the files as they are for what the compiler has loaded, if there is no ledger.
func (m *Mirror) openLedger() error {
	text, err := os.ReadFile(m.ledger())
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return m.record(m.measure())
	case err != nil || m.loaded != nil:
		return err
	}
	var loaded substance
	_ = json.Unmarshal(text, &loaded) // A damaged ledger costs one reload.
	// The compiler may have started on files that changed while nobody watched.
	found := m.measure()
	if found.Identity != loaded.Identity {
		return m.record(substance{})
	}
	m.loaded = &loaded
	return nil
}

func (m *Mirror) record(loaded substance) error {
	text, err := json.Marshal(loaded)
	if err == nil {
		err = durable.WriteFile(m.ledger(), text, 0o600)
	}
	if err == nil {
		m.loaded = &loaded
	}
	return err
}
