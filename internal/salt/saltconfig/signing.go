package saltconfig

import (
	"crypto"
	"crypto/rsa"
	"encoding/base64"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	maxKeyFile = 64 << 10
	// minSignature is the size of one by the shortest key that Salt makes.
	minSignature = 2048 / 8
)

// otherKeys are what Salt calls the keys in a pki_dir that sign no master's key.
var otherKeys = []string{"master", "cluster", "minion", "minion_master", "syndic_master"}

// Trace is a file of a master which shows that minions may trust a signing key.
type Trace struct {
	Path string
	// Key is nil if it cannot be read, as for a signature whose key is not there.
	Key *rsa.PublicKey
	// Private means that the file can sign. Named means that the master's config, or Salt's
	// default, makes it the signing key, and that it was not just found lying there.
	Private, Named bool
	// Signature means that the file is no key at all.
	Signature bool
}

// OtherSigners returns the traces of any signing key but the one in ownText, which may be empty. Without
// the master's config, any key or signature in its pki_dir may be one.
func (m *Master) OtherSigners(ownText string) (traces []Trace) {
	var own *rsa.PublicKey
	if key, err := keystore.ParseKey([]byte(ownText)); err == nil {
		own = key.Public()
	}
	keys, signatures := []string{m.SigningPair + ".pem", m.SigningPair + ".pub"}, m.Signatures()
	if m.File == "" {
		keys = append(keys, slices.DeleteFunc(m.filesLike("*.p[eu][mb]"), func(path string) bool {
			return slices.Contains(keys, path) || slices.Contains(otherKeys, stem(path))
		})...)
		signatures = append(signatures, m.filesLike("*signature*")...)
	}
	master, holdsOwn := readKey(m.Pair+".pub"), false
	for _, path := range keys {
		switch key, named := readKey(path), strings.HasPrefix(path, m.SigningPair+".p"); {
		case key == nil && named && readKey(m.SigningPair+".pub") == nil && strings.Contains(readSmall(path), "PRIVATE KEY"):
			traces = append(traces, Trace{Path: path}) // It is under a passphrase.
		case key == nil, !named && master != nil && key.Equal(master): // From 3008, the master's key is named after its id.
		case own != nil && key.Equal(own):
			holdsOwn = true
		default:
			traces = append(traces, Trace{Path: path, Key: key, Private: filepath.Ext(path) == ".pem", Named: named})
		}
	}
	if len(traces) > 0 || holdsOwn {
		return traces
	}
	for _, path := range signatures {
		if line := readSmall(path); isSignature(line) && !signs(own, readSmall(m.Pair+".pub"), line) {
			return []Trace{{Path: path, Signature: true}}
		}
	}
	return nil
}

func stem(path string) string { return strings.TrimSuffix(filepath.Base(path), filepath.Ext(path)) }

func (m *Master) filesLike(pattern string) (paths []string) {
	entries, _ := os.ReadDir(m.ownDir) // Whoever needs the directory reports that it cannot be read.
	for _, entry := range entries {
		if glob.Match(pattern, entry.Name()) {
			paths = append(paths, filepath.Join(m.ownDir, entry.Name()))
		}
	}
	return paths
}

// readSmall is empty for anything but a small file, so that it never waits for a pipe.
func readSmall(path string) string {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	text, _ := textfile.Read(path, maxKeyFile)
	return string(text)
}

// readKey returns the public half of either kind of key, or nil.
func readKey(path string) *rsa.PublicKey {
	text := []byte(readSmall(path))
	if key, err := keystore.ParseKey(text); err == nil {
		return key.Public()
	}
	if signer, err := keyfile.Parse(text); err == nil {
		public, _ := signer.Public().(*rsa.PublicKey)
		return public
	}
	return nil
}

func isSignature(line string) bool {
	raw, err := base64.StdEncoding.DecodeString(strings.TrimSpace(line))
	return err == nil && len(raw) >= minSignature
}

// signs allows for the final newline, which some releases of Salt sign and others do not.
func signs(key *rsa.PublicKey, text, line string) bool {
	return key != nil && slices.ContainsFunc([]crypto.Hash{crypto.SHA1, crypto.SHA224}, func(hash crypto.Hash) bool {
		return keystore.VerifyMaster(key, text, line, hash) == nil || keystore.VerifyMaster(key, strings.TrimSpace(text), line, hash) == nil
	})
}
