package mirror

import (
	"bytes"
	"cmp"
	"crypto"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fleetpki/fleetpki/proxy/internal/files"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

const (
	certsDir = "certs"
	keysDir  = "private_keys"
	// serviceUser runs Puppet Server in Puppet's packages and in Debian's.
	serviceUser = "puppet"

	// Puppet Server insists on these modes, and exits if it cannot set them.
	publicMode fs.FileMode = 0o644
	keyMode    fs.FileMode = 0o640
)

// errOvertaken means that a file must be judged again, since its new text may be worth keeping.
var errOvertaken = errors.New("another program has just changed the file")

var directoryModes = []struct {
	name string
	mode fs.FileMode
}{{".", 0o771}, {certsDir, 0o755}, {keysDir, 0o750}}

// innocentNames may be in an ssldir that has neither keys nor a bundle.
var innocentNames = []string{certsDir, files.AsideName, files.FrontendCertificate, "crl.pem", "ca", "certificate_requests", "public_keys", "private", "lost+found"}

// SSLDir is a compiler's ssldir.
type SSLDir struct {
	path string
	// owner is nil for this process's. Unless it is fixed, prepare looks it up
	// anew, since Puppet Server may be installed after the frontend.
	owner *durable.Owner
	fixed bool
}

// OpenSSLDir creates the directory if need be, and checks that files can be
// written there. owner is USER[:GROUP], or empty to go by the directory.
func OpenSSLDir(path, owner string) (dir *SSLDir, err error) {
	dir = &SSLDir{fixed: owner != ""}
	if dir.fixed {
		if dir.owner = files.ParseOwner(owner); dir.owner == nil {
			return nil, fmt.Errorf("--puppet-owner %q names no user and group of this machine; give USER, USER:GROUP or UID:GID", owner)
		}
	}
	if dir.path, err = filepath.Abs(path); err == nil {
		err = dir.probe()
	}
	if err != nil {
		return nil, fmt.Errorf("cannot use %s as --puppet-ssldir: %w", path, err)
	}
	return dir, nil
}

// checkPurpose refuses the likes of /etc/ssl and Puppet's confdir, which prepare would give to another owner.
func (d *SSLDir) checkPurpose() error {
	for _, sign := range []string{d.join(keysDir), d.bundle()} {
		if _, err := os.Lstat(sign); err == nil {
			return nil
		}
	}
	entries, _ := os.ReadDir(d.path) // prepare says what is wrong with the path.
	for _, entry := range entries {
		if name := entry.Name(); name[0] != '.' && !slices.Contains(innocentNames, name) {
			return fmt.Errorf("it holds %q and no %s, so it is not an ssldir; name the one that `puppet config print ssldir --section server` prints, or an empty directory", name, keysDir)
		}
	}
	return nil
}

func (d *SSLDir) probe() error {
	if err := d.checkPurpose(); err != nil {
		return err
	}
	if err := d.prepare(); err != nil {
		return err
	}
	probe := d.file(d.join(keysDir, ".fleetpki-probe"), nil, keyMode)
	if err := probe.Write(); durable.IsFull(err) {
		return nil // The mirror reports that for as long as it lasts.
	} else if err != nil {
		return err
	}
	return os.Remove(probe.Path)
}

func (d *SSLDir) join(names ...string) string {
	return filepath.Join(append([]string{d.path}, names...)...)
}

func (d *SSLDir) bundle() string                 { return d.join(certsDir, "ca.pem") }
func (d *SSLDir) crls() string                   { return d.join("crl.pem") }
func (d *SSLDir) certificate(name string) string { return d.join(certsDir, name+".pem") }
func (d *SSLDir) key(name string) string         { return d.join(keysDir, name+".pem") }

func (d *SSLDir) aside() files.Aside { return files.AsideIn(d.path, "", nil) }

func (d *SSLDir) directories() []string { return []string{d.path, d.join(certsDir), d.join(keysDir)} }

// PublicKey returns that of the compiler with this certname, or nil if it has no key yet.
func (d *SSLDir) PublicKey(name string) crypto.PublicKey {
	text, _ := read(d.key(name))
	key, err := keyfile.Parse(text)
	if err != nil {
		return nil
	}
	return key.Public()
}

func (d *SSLDir) file(path string, data []byte, mode fs.FileMode) durable.File {
	return durable.File{Path: path, Data: data, Mode: mode, Owner: d.owner}
}

// prepare gives the directories their owner and modes.
func (d *SSLDir) prepare() (err error) {
	if !d.fixed {
		if d.owner, err = files.OwnerByDir(d.path, serviceUser); err != nil {
			return err
		}
	}
	if err := durable.MkdirAll(filepath.Dir(d.path), 0o755, nil); err != nil {
		return err
	}
	for _, dir := range directoryModes {
		if err := durable.MkdirAll(d.join(dir.name), dir.mode, d.owner); err != nil {
			return err
		}
		if err := d.setAccess(dir.name, dir.mode); err != nil {
			return err
		}
	}
	return nil
}

// setAccess follows no link out of the ssldir, whose owner must not be able to have root give other directories away.
func (d *SSLDir) setAccess(name string, mode fs.FileMode) error {
	root, err := os.OpenRoot(d.path)
	if err != nil {
		return err
	}
	defer root.Close()
	info, err := root.Lstat(name)
	if err != nil || !info.IsDir() || runtime.GOOS == "windows" {
		return err
	}
	if held, _ := durable.OwnerOf(d.join(name)); d.owner != nil && held != nil && *held != *d.owner {
		if err := root.Chown(name, d.owner.UID, d.owner.GID); err != nil {
			return err
		}
	}
	if info.Mode().Perm() != mode {
		return root.Chmod(name, mode)
	}
	return nil
}

// touchCRLs has Puppet Server's watcher read crl.pem again. Like setAccess, it follows no link out of the ssldir.
func (d *SSLDir) touchCRLs() error {
	root, err := os.OpenRoot(d.path)
	if err != nil {
		return err
	}
	defer root.Close()
	return root.Chtimes(filepath.Base(d.crls()), time.Now(), time.Now())
}

// read returns nothing for what is missing or is no file. An unreadable file is
// an error, since it could not be set aside.
func read(path string) ([]byte, error) {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && !info.Mode().IsRegular() {
		return nil, nil
	}
	return os.ReadFile(path)
}

// install makes a file current, and reports whether it had to. held is what read gave.
func (d *SSLDir) install(file durable.File, held []byte) (changed bool, err error) {
	if info, err := os.Lstat(file.Path); err == nil && !info.Mode().IsRegular() {
		if bytes.Equal(held, file.Data) {
			return false, nil // A link to the right text is the operator's choice.
		}
		if info.Mode()&fs.ModeSymlink == 0 {
			if _, err := d.aside().Move(file.Path); err != nil {
				return false, err
			}
		}
	}
	if current, err := file.Current(); current || err != nil {
		return false, err
	}
	if text, err := read(file.Path); err != nil || !bytes.Equal(text, held) {
		return false, cmp.Or(err, errOvertaken)
	}
	return true, file.Write()
}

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
	Probe   string `json:"probe,omitempty"`
	Repairs uint64 `json:"repairs,omitempty"`
}

// snapshot is the ssldir at one moment.
type snapshot struct {
	digests
	// files are those digests but for the repairs, which tell whether a reload would be a mere repeat.
	files digests
	// generation is that of the CRLs, and repairs is the ledger's count.
	generation, repairs uint64
	// pair is the certificate with its chain and the key, and matching says that they belong together.
	pair     tls.Certificate
	matching bool
	// subjects are the distinct names of the bundle's CAs, sorted.
	subjects [][]byte
}

// measure counts a file that cannot be read as empty. After each repair the same CRLs get another digest.
func (d *SSLDir) measure(name string, repairs uint64) *snapshot {
	f := &snapshot{repairs: repairs}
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
	certificates(d.join(files.FrontendCertificate))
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
	f.files = digests{
		Identity:  digest(fmt.Append(public, parts)),
		Handshake: digest(fmt.Append(nil, f.pair.Certificate, f.subjects)),
		CRLs:      digest(crls),
	}
	if f.digests = f.files; repairs > 0 {
		f.CRLs += fmt.Sprint("+", repairs)
	}
	return f
}

// LedgerPath is where a mirror keeps what the compiler has loaded, in a frontend's directory.
func LedgerPath(dir string) string { return filepath.Join(dir, "compiler-loaded.json") }

// ledger holds the digests of the files that the compiler last loaded. It is on
// disk before any file changes, so a reload is due while the two differ, however
// the frontend ended. It is safe for concurrent use.
type ledger struct {
	path, probe, crls string
	// repairs counts the times that crl.pem was put right. The compiler may have
	// read it while it was wrong, so each calls for as much proof as a new CRL.
	repairs atomic.Uint64

	mu     sync.Mutex
	loaded *digests
}

// open comes before each pass over the files. If there is no ledger, it takes them
// as they are for loaded: deleting it is how an operator vouches for a reload.
func (l *ledger) open(measure func() *snapshot) error {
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
	l.repairs.Store(kept.Repairs)
	// The compiler may have read files that changed while nobody watched, even if they were changed back,
	// and what was seen at a wrong address says nothing of the server at the right one.
	switch loaded, found := kept.digests, measure(); {
	case found.Identity != loaded.Identity:
		return l.write(digests{Handshake: loaded.Handshake})
	case found.CRLs != loaded.CRLs, l.touched(), kept.Probe != "" && kept.Probe != l.probe:
		return l.write(digests{Identity: loaded.Identity, Handshake: loaded.Handshake})
	default:
		l.loaded = &loaded
		return nil
	}
}

// touched reports whether crl.pem may have been another file since the ledger was written or closed.
// To move a directory above it changes both that directory and its parent, which little else does at once.
func (l *ledger) touched() bool {
	closed := durable.Changed(l.path)
	since := func(path string) bool { return durable.Changed(path).After(closed) }
	resolved, _ := filepath.EvalSymlinks(l.crls) // One that is missing differs from the ledger anyway.
	for _, path := range []string{l.crls, resolved} {
		for dir := filepath.Dir(path); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
			if since(dir) && since(filepath.Dir(dir)) {
				return true
			}
		}
	}
	return since(l.crls)
}

// close marks the end of the time in which the files were watched. If that fails, the next start doubts more.
func (l *ledger) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.loaded != nil {
		_ = os.Chtimes(l.path, time.Time{}, time.Now())
	}
}

// noteRepair takes effect even if it fails, like record.
func (l *ledger) noteRepair() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.repairs.Add(1)
	return l.write(*l.loaded)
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
	text, err := json.Marshal(entry{loaded, l.probe, l.repairs.Load()})
	if err == nil {
		err = durable.WriteFile(l.path, text, 0o600)
	}
	if err == nil {
		l.loaded = &loaded
	}
	return err
}
