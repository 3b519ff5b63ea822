package puppetmirror

import (
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"sync"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

// digests stand for what the files mean, whatever their spelling.
type digests struct {
	// Identity covers ca.pem, the certificate, the key and any certificate of the frontend's.
	Identity string `json:"identity"`
	// Handshake covers the part of those that a server shows to a client.
	Handshake string `json:"handshake,omitempty"`
	CRLs      string `json:"crls"`
}

// entry is the ledger's file.
type entry struct {
	digests
	// Probe is the address of the server that this is about.
	Probe string `json:"probe,omitempty"`
}

// files is the ssldir at one moment.
type files struct {
	digests
	// generation is that of the CRLs.
	generation uint64
	// pair is the certificate with its chain and the key, and matching says that they belong together.
	pair     tls.Certificate
	matching bool
	// subjects are the distinct names of the bundle's CAs, sorted.
	subjects [][]byte
}

// measure counts a file that cannot be read as empty.
func (d *SSLDir) measure(name string) *files {
	f := &files{}
	var parts []string
	certificates := func(path string) []*x509.Certificate {
		text, _ := read(path)
		certs, _ := ca.ParseCertificates(text)
		for _, cert := range certs {
			parts = append(parts, filepath.Base(path)+ca.Fingerprint(cert.Raw))
		}
		return certs
	}
	for _, cert := range certificates(d.bundle()) {
		f.subjects = append(f.subjects, cert.RawSubject)
	}
	chain := certificates(d.certificate(name))
	for _, cert := range chain {
		f.pair.Certificate = append(f.pair.Certificate, cert.Raw)
	}
	certificates(d.join(frontendFile))
	slices.Sort(parts)
	f.subjects = distinct(f.subjects)
	var public []byte
	text, _ := read(d.key(name))
	if key, err := keyfile.Parse(text); err == nil {
		f.pair.PrivateKey, f.matching = key, len(chain) > 0 && pair{key, chain[0]}.matches()
		public, _ = x509.MarshalPKIXPublicKey(key.Public())
	}
	crls, _ := read(d.crls())
	digest := func(text []byte) string { return fmt.Sprintf("%x", sha256.Sum256(text)) }
	f.digests = digests{
		Identity:  digest(fmt.Append(public, parts)),
		Handshake: digest(fmt.Append(nil, f.pair.Certificate, f.subjects)),
		CRLs:      digest(crls),
	}
	return f
}

// LedgerPath is where a mirror keeps what the compiler has loaded, in a frontend's directory.
func LedgerPath(dir string) string { return filepath.Join(dir, "compiler-loaded.json") }

// ledger holds the digests of the files that the compiler last loaded. It is on
// disk before any file changes, so a reload is due while the two differ, however
// the frontend ended. It is safe for concurrent use.
type ledger struct {
	path, probe string

	mu     sync.Mutex
	loaded *digests
}

// open comes before each pass over the files. If there is no ledger, it takes them
// as they are for loaded: deleting it is how an operator vouches for a reload.
func (l *ledger) open(measure func() *files) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	text, err := textfile.ReadRegular(l.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return l.write(measure().digests)
	case err != nil || l.loaded != nil:
		return err
	}
	var kept entry
	_ = json.Unmarshal(text, &kept) // A damaged ledger costs one reload.
	loaded := kept.digests
	if kept.Probe != "" && kept.Probe != l.probe {
		loaded.CRLs = "" // What was seen at a wrong address says nothing of the server at the right one.
	}
	// The compiler may have started on files that changed while nobody watched.
	if measure().Identity != loaded.Identity {
		return l.write(digests{Handshake: loaded.Handshake})
	}
	l.loaded = &loaded
	return nil
}

func (l *ledger) get() digests {
	l.mu.Lock()
	defer l.mu.Unlock()
	return *l.loaded
}

// record takes effect even if it fails, so that a full disk does not have a reload repeated.
func (l *ledger) record(loaded digests) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.loaded = &loaded
	return l.write(loaded)
}

func (l *ledger) write(loaded digests) error {
	text, err := json.Marshal(entry{loaded, l.probe})
	if err == nil {
		err = durable.WriteFile(l.path, text, 0o600)
	}
	if err == nil {
		l.loaded = &loaded
	}
	return err
}
