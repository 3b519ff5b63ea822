package saltconfig

import (
	"cmp"
	"crypto"
	"path/filepath"
	"strings"
)

// Minion is what decides how a minion signs in.
type Minion struct {
	// ID is empty if only Salt can tell it.
	ID     string
	PKIDir string
	// Verifies is verify_master_pubkey_sign, and SigningKey the key's name in PKIDir.
	Verifies   bool
	SigningKey string
	// Hash is that of signing_algorithm.
	Hash crypto.Hash
	// MasterFinger is master_finger, a hash of the kind that FingerHash names.
	MasterFinger, FingerHash string

	path string
	opts options
}

// DefaultMinion describes a minion that sets nothing but its pki_dir.
func DefaultMinion(pkiDir string) *Minion { return options{}.minion(pkiDir) }

// ReadMinion reads a minion's main file and all that it includes.
func ReadMinion(path string) (*Minion, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	opts, err := load(path, "minion.d/*.conf", func(string) {})
	if err != nil {
		return nil, err
	}
	m := opts.minion(opts.rooted("pki_dir", "/etc/salt/pki/minion"))
	m.path, m.ID = path, opts.minionID(filepath.Dir(path))
	switch algorithm := opts["signing_algorithm"]; algorithm.text("PKCS1v15-SHA1") {
	case "PKCS1v15-SHA1":
	case "PKCS1v15-SHA224":
		m.Hash = crypto.SHA224
	default:
		return nil, algorithm.finding("Salt knows no such algorithm", "set it to PKCS1v15-SHA1 or PKCS1v15-SHA224")
	}
	return m, nil
}

// File returns the file in which to change an option: the one whose value wins,
// or else the main file. It is empty for a [DefaultMinion].
func (m *Minion) File(option string) string { return cmp.Or(m.opts[option].file, m.path) }

func (o options) minion(pkiDir string) *Minion {
	m := &Minion{
		PKIDir:     pkiDir,
		Verifies:   o["verify_master_pubkey_sign"].truthy(),
		SigningKey: o["master_sign_key_name"].text("master_sign") + ".pub",
		Hash:       crypto.SHA1,
		FingerHash: o["hash_type"].text("sha256"),
		opts:       o,
	}
	if finger := o["master_finger"]; finger.truthy() {
		// Salt compares a list too, and it equals no fingerprint.
		m.MasterFinger = cmp.Or(finger.text(""), "["+strings.Join(finger.list(), ", ")+"]")
	}
	return m
}

// minionID falls back on minion_id, where Salt keeps the id that it derived.
func (o options) minionID(configDir string) string {
	id := o["id"].text("")
	if !o["id"].truthy() {
		id = o.cachedID(configDir)
	}
	if id == "" || strings.HasPrefix(id, "sdb://") {
		return ""
	}
	return o.appendDomain(id)
}
