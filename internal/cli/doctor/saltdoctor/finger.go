package saltdoctor

import (
	"crypto"
	"fmt"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/cli/doctor"
	"github.com/fleetpki/fleetpki/internal/salt/saltkey"
	"github.com/fleetpki/fleetpki/keystore"
)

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
