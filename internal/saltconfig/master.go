package saltconfig

import (
	"path/filepath"
	"strings"
	"time"
)

// Master is what a frontend needs of a master's configuration. Its paths are absolute.
type Master struct {
	// PKIDir holds the minions' keys. In a cluster, it is cluster_pki_dir.
	PKIDir, CacheDir string
	// Pair is the key that minions are shown, and SigningPair is master_sign,
	// each without .pem or .pub.
	Pair, SigningPair string
	Signature         string
	// SendsSignature means that the master hands minions the content of Signature.
	SendsSignature bool
	// KeySize is that of a new Pair, or zero if it has to be encrypted.
	KeySize int
	// ID is empty if Salt derives it from the host's name, and User if it stays whoever starts it.
	ID, User string
	// Domain is append_domain, which a derived id has yet to be given.
	Domain       string
	LoopInterval time.Duration
	// Warnings tell of settings that work, but perhaps not as meant.
	Warnings []error
}

// DefaultMaster describes a master that sets nothing but its directories.
func DefaultMaster(pkiDir, cacheDir string) *Master { return options{}.master(pkiDir, cacheDir) }

// ReadMaster reads a master's main file and all that it includes. It fails for
// settings with which the authority could not decide who is admitted.
func ReadMaster(path string) (*Master, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	opts, err := load(path, "master.d/*.conf")
	if err != nil {
		return nil, err
	}
	if err := opts.refusals(); err != nil {
		return nil, err
	}
	return opts.master(opts.rooted("pki_dir", "/etc/salt/pki/master"), opts.rooted("cachedir", "/var/cache/salt/master")), nil
}

func (o options) master(pkiDir, cacheDir string) *Master {
	m := &Master{
		PKIDir: pkiDir, CacheDir: cacheDir,
		Pair:           filepath.Join(pkiDir, "master"),
		SigningPair:    within(pkiDir, o["master_sign_key_name"].text("master_sign")),
		Signature:      within(pkiDir, o["master_pubkey_signature"].text("master_pubkey_signature")),
		SendsSignature: o["master_sign_pubkey"].truthy() && o["master_use_pubkey_signature"].truthy(),
		User:           o["user"].text(""),
		Domain:         o["append_domain"].text(""),
		LoopInterval:   time.Minute,
		Warnings:       o.warnings(),
	}
	if id := o["id"].text(""); id != "" {
		m.ID = AppendDomain(id, m.Domain)
	}
	if seconds, ok := o["loop_interval"].integer(); ok && seconds > 0 {
		m.LoopInterval = time.Duration(seconds) * time.Second
	}
	if !o["key_pass"].truthy() {
		size, _ := o["keysize"].integer()
		m.KeySize = max(size, 2048)
	}
	if o["cluster_id"].truthy() {
		if shared := o["cluster_pki_dir"]; shared.truthy() {
			m.PKIDir = filepath.Clean(shared.text(""))
		}
		m.Pair = filepath.Join(m.PKIDir, "cluster")
		if o["cluster_key_pass"].truthy() {
			m.KeySize = 0
		}
	}
	return m
}

// AppendDomain applies append_domain to an id.
func AppendDomain(id, domain string) string {
	if strings.HasSuffix(id, domain) || strings.HasSuffix(id, ".") {
		return id
	}
	return id + "." + domain
}

// rooted puts a path under root_dir, even an absolute one, unless it is there already.
func (o options) rooted(name, fallback string) string {
	root, path := filepath.Clean(o["root_dir"].text("/")), o[name].text(fallback)
	if strings.HasPrefix(path, root+string(filepath.Separator)) {
		return filepath.Clean(path)
	}
	return filepath.Join(root, path)
}

// within is Python's os.path.join.
func within(dir, name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(dir, name)
}
