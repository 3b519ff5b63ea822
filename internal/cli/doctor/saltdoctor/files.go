package saltdoctor

import (
	"crypto/rsa"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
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
