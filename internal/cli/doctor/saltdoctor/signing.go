package saltdoctor

import (
	"crypto"
	"fmt"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/keystore"
)

func (e *exam) failUnsignedMaster() {
	cause := "the minion verifies the master's key, but the master sends no signature of it"
	fix := []string{
		`Set "master_sign_pubkey: True" on the master; beside a fleetpki frontend, also "master_use_pubkey_signature: True".`,
		restartMaster,
		"Or, to do without signing, " + e.set("verify_master_pubkey_sign", "False") + " and restart the minion.",
	}
	if e.Config == nil {
		cause = "the master sends no signature of its key, but the minion has master_sign.pub, and so presumably demands one"
		fix = append(fix, "If that option is off already, nothing is wrong: add --config, so that this command can see it.")
	}
	e.fail("master-not-signing", cause, fix...)
}

func (e *exam) failUnverifyingMinion() {
	turnOn := "Also " + e.set("verify_master_pubkey_sign", "True") + "."
	if e.Config == nil {
		e.fail("signing-key", "the master signs its key, which locks out a minion that cannot verify it, and "+
			e.path(e.settings.SigningKey)+" does not exist", e.fetchSigningKey(), turnOn, restartMinion)
		return
	}
	e.fail("minion-not-verifying", "the master signs its key, which locks out a minion without verify_master_pubkey_sign",
		e.fetchSigningKey(), turnOn, restartMinion)
}

func (e *exam) verifies(text, signature string, hash crypto.Hash) bool {
	return keystore.VerifyMaster(e.master.SigningKey.Public(), text, signature, hash) == nil
}

// respellings returns a key as it was sent, and as its file on the master may have it.
func respellings(key string) []string {
	bare := strings.TrimSpace(strings.ReplaceAll(key, "\r\n", "\n"))
	return []string{key, bare, bare + "\n", strings.ReplaceAll(bare+"\n", "\n", "\r\n")}
}

// failSignature tries what the signer may have been given, to tell a slip from somebody else's key.
func (e *exam) failSignature(result saltwire.Result) {
	const logged = `. When the minion next checks it, it logs "but signature verification failed!"`
	texts := respellings(result.MasterKey)
	signedWith := func(hash crypto.Hash) bool {
		return slices.ContainsFunc(texts, func(text string) bool { return e.verifies(text, result.MasterSignature, hash) })
	}
	switch own, other := e.master.Hash, otherHash(e.master.Hash); {
	case signedWith(own):
		e.fail("signature-newline", "the signature is of the master's key with other line endings than the master sends"+logged, e.signAgain()...)
	case signedWith(other):
		e.fail("signature-hash", fmt.Sprintf("the master's key is signed with %s, but the minion's signing_algorithm is %s%s",
			algorithm(other), algorithm(own), logged),
			append([]string{"A master has one signature, so all its minions need one signing_algorithm. If this one's is right:"}, e.signAgain()...)...)
	default:
		e.fail("signature-key", fmt.Sprintf("%s does not verify the master's key %s. It is not the key that signed it, "+
			"or master.pub changed after it was signed, or this master is not yours%s",
			e.path(e.settings.SigningKey), e.fingerprints(result.MasterKey), logged),
			append([]string{e.fetchSigningKey(), restartMinion, "If that file was right already, and the master is yours:"}, e.signAgain()...)...)
	}
}
