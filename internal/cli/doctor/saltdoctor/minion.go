package saltdoctor

import (
	"crypto"
	"crypto/rsa"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/salt/saltkey"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	cachedKeyFile = "minion_master.pub"
	runAsRoot     = "Run this command as root, or as the minion's user."
)

// readKey keeps the text as it is, since Salt does.
func readKey(path string) (keystore.Key, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return keystore.Key{}, errors.New("it is not a file")
	}
	file, err := os.Open(path)
	if err != nil {
		return keystore.Key{}, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, keystore.MaxKeySize+1))
	if err != nil {
		return keystore.Key{}, err
	}
	return keystore.ParseKey(text)
}

// withoutAdvice drops the fix from an error, where a finding has a better one.
func withoutAdvice(err error) string {
	cause, _, _ := strings.Cut(err.Error(), "; ")
	return cause
}

func (e *exam) checkID() {
	if err := keystore.CheckID(e.ID); err != nil {
		e.fail("minion-id", withoutAdvice(err), "Choose a plain name: "+e.set("id", "NAME")+".", restartMinion)
	} else if own := e.settings.ID; own != "" && own != e.ID {
		e.fail("minion-id", fmt.Sprintf("this minion signs in as %q, not as %q", own, e.ID),
			"Run this command with its own id:", command("--name", own))
	}
}

// checkMinionKey reports whether the directory is a minion's, and open to us.
func (e *exam) checkMinionKey() bool {
	const check = "minion-key"
	signer, err := keyfile.Read(e.path("minion.pem"))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		e.fail(check, e.path("minion.pem")+" does not exist: this is not the minion's pki_dir, or the minion has never run",
			`Check --pki-dir against "salt-call --local config.get pki_dir", or start the minion, which makes its key.`)
		return false
	case errors.Is(err, fs.ErrPermission):
		e.unknown(check, withoutAdvice(err), runAsRoot)
		return false
	}
	var isRSA bool
	if e.private, isRSA = signer.(*rsa.PrivateKey); !isRSA {
		e.fail(check, e.path("minion.pem")+" holds no RSA private key that a minion can read", append([]string{
			"Restore it from a backup. Without one, set it aside, so that the minion makes a new pair:",
			command("mv", e.path("minion.pem"), e.path("minion.pem.broken")),
		}, e.enrolAgain()...)...)
		return true
	}

	e.public, err = readKey(e.path("minion.pub"))
	switch {
	case errors.Is(err, fs.ErrPermission):
		e.unknown(check, err.Error(), runAsRoot)
	case err != nil:
		e.fail(check, "minion.pub is unusable: "+withoutAdvice(err), e.rewritePublicKey()...)
	case !e.public.Public().Equal(&e.private.PublicKey):
		e.fail("minion-key-pair", "minion.pem and minion.pub are halves of different keys, so the minion cannot read what the master sends. "+
			`It logs "The master failed to decrypt the random minion token", but the master is not at fault`, e.rewritePublicKey()...)
	case e.public.Unreadable():
		// Whether this master reads any other odd spelling, only a sign-in shows.
		e.failSpelling(e.public.Quirk())
	default:
		e.pass(check, "minion.pem matches minion.pub, whose fingerprint is "+e.fingerprints(e.public.Text))
	}
	return true
}

func (e *exam) failSpelling(quirk string) {
	e.fail("minion-key-spelling", "minion.pub holds the right key, but the key "+quirk+
		`. Once it is accepted, such a master logs "Corrupt public key" and refuses the minion`, e.rewritePublicKey()...)
}

// checkSigningKey takes the file's presence for the setting, if that is unknown.
func (e *exam) checkSigningKey() {
	const check = "signing-key"
	if e.Config != nil && !e.settings.Verifies {
		return
	}
	path := e.path(e.settings.SigningKey)
	key, err := readKey(path)
	if e.Config == nil && errors.Is(err, fs.ErrNotExist) {
		return
	}
	e.settings.Verifies = true
	switch {
	case errors.Is(err, fs.ErrPermission):
		e.unknown(check, err.Error(), runAsRoot)
	case errors.Is(err, fs.ErrNotExist):
		e.fail(check, "verify_master_pubkey_sign is on, but "+path+" does not exist", e.fetchSigningKey(), restartMinion)
	case err != nil:
		e.fail(check, path+" is unusable: "+withoutAdvice(err), e.fetchSigningKey(), restartMinion)
	case key.Unreadable():
		e.fail(check, path+" has been indented or put on one line, so Salt cannot read it", e.fetchSigningKey(), restartMinion)
	default:
		e.master.SigningKey = &key
	}
}

func (e *exam) checkCachedKey() {
	const check = "master-key-unreadable"
	key, err := readKey(e.path(cachedKeyFile))
	switch {
	case err == nil:
		e.master.CachedKey = &key
	case errors.Is(err, fs.ErrNotExist):
	case errors.Is(err, fs.ErrPermission):
		e.unknown(check, err.Error(), runAsRoot)
	case e.settings.Verifies:
		// The minion overwrites the file with the next signed key.
	default:
		e.fail(check, display.Name(e.path(cachedKeyFile))+` is empty or damaged, so the minion logs "The Salt Master server's public key did not authenticate!"`,
			e.forgetMaster("Remove it, and the minion fetches the master's key again:")...)
	}
}

// fingerHash returns the hash that hash_type names. Salt looks the name up as it is written.
func (e *exam) fingerHash() (hash saltkey.Hash, known bool) {
	name := e.settings.FingerHash
	hash, err := saltkey.ParseHash(name)
	return hash, err == nil && name == strings.ToLower(name)
}

// fingerprints describes a key as fleetpki shows it, and as Salt does if hash_type makes that differ.
func (e *exam) fingerprints(key string) string {
	if hash, known := e.fingerHash(); known && hash != saltkey.DefaultHash {
		return fmt.Sprintf("%s (by hash_type %s, %s)", keystore.Fingerprint(key), e.settings.FingerHash, hash.Fingerprint(key))
	}
	return keystore.Fingerprint(key)
}

func wholeFileFinger(hash saltkey.Hash, text string) string {
	digest := crypto.Hash(hash).New()
	digest.Write([]byte(text))
	return strings.ReplaceAll(fmt.Sprintf("% x", digest.Sum(nil)), " ", ":")
}

func (e *exam) checkMasterFinger(masterKey string) {
	const check = "master-finger"
	// The minion hashes its own copy, which it replaces only with a signed key.
	if e.master.CachedKey != nil && !e.settings.Verifies {
		masterKey = e.master.CachedKey.Text
	}
	want, name := e.settings.MasterFinger, e.settings.FingerHash
	switch hash, known := e.fingerHash(); {
	case e.ConfigError != nil:
		e.unknown(check, "the minion's settings, and so its master_finger, cannot be read: "+e.ConfigError.Error(),
			"Mend that file. If it is only closed to you, run this command as root, or as the minion's user.")
	case e.Config == nil:
		// Most minions have no master_finger, so this alone does not fail the run.
		e.add(doctor.LevelWarning, check, "the minion's settings were not found, so a master_finger in them would not be checked",
			"Name the minion's configuration file with --config.")
	case want == "":
	case strings.HasPrefix(want, "sdb://") || strings.HasPrefix(name, "sdb://"):
		e.unknown(check, "master_finger or hash_type comes from sdb, which only Salt can read",
			`Put the values that "salt-call --local config.get" prints for them into a copy of the configuration, and name it with --config.`)
	case !known:
		e.fail("hash-type", fmt.Sprintf("hash_type is %q, with which Salt cannot make a fingerprint, so the minion fails as it checks master_finger", name),
			"Use the master's hash_type, in lower case. For Salt's default, "+e.set("hash_type", "sha256")+".", restartMinion)
	case want == hash.Fingerprint(masterKey):
		e.pass(check, "master_finger matches the master's key")
	case slices.ContainsFunc(respellings(masterKey), func(text string) bool { return want == wholeFileFinger(hash, text) }):
		e.fail(check, "master_finger is a hash of the right key, but with its first and last lines, as salt-key prints it on some builds of Salt 3008. "+
			"A minion leaves those lines out, finds another fingerprint, and exits",
			"Instead, "+e.set("master_finger", hash.Fingerprint(masterKey))+".", restartMinion)
	default:
		got := hash.Fingerprint(masterKey)
		e.fail(check, fmt.Sprintf("master_finger is %q, but by hash_type %s the master's key has %s, so the minion exits", want, name, got),
			fmt.Sprintf(`If "salt-key -F master" on your master shows %s, %s.`, e.fingerprints(masterKey), e.set("master_finger", got)),
			"If it shows another on Salt 3008, set that one and run this command again, which tells whether it is of this key.",
			"Remove the option if the minion's masters have different keys.", restartMinion)
	}
}
