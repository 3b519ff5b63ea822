package saltdoctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/keystore"
)

// In a fix, the indented lines are commands and the others are prose.
const (
	indent        = "  "
	restartMinion = "Then restart the minion (systemctl restart salt-minion)."
	restartMaster = "Then restart the master (systemctl restart salt-master)."
)

func command(words ...string) string { return indent + display.Shell(words...) }

// salt-key takes globs, split at commas. It lists the matches and asks before it acts.
func (e *exam) saltKey(flag string) string {
	pattern := strings.ReplaceAll(glob.Escape(e.ID), ",", "?")
	if rest, ok := strings.CutPrefix(pattern, "-"); ok {
		pattern = "[-]" + rest
	}
	return command("salt-key", flag, pattern)
}

// fleetpki returns a command that ends in the minion's id, or in a glob for it.
func (e *exam) fleetpki(id string, words ...string) string {
	if strings.HasPrefix(id, "-") {
		words = append(words, "--")
	}
	words = append(words, id)
	if e.Authority == nil {
		return command(slices.Concat([]string{"fleetpki"}, words)...)
	}
	return indent + e.Authority.Command(words...)
}

func (e *exam) fingerprint() string { return keystore.Fingerprint(e.public.Text) }

func (e *exam) acceptOwnKey() string {
	return e.fleetpki(e.ID, "accept", "--fingerprint", e.fingerprint())
}

func (e *exam) cleanID() string { return e.fleetpki(glob.Escape(e.ID), "clean", "--kind", "salt") }

// enrolAgain follows a change of minion.pub, which a master compares as text.
func (e *exam) enrolAgain() []string {
	return []string{
		"If the master holds the old text, and has not rejected it on purpose, delete it there or on a fleetpki authority:",
		e.saltKey("-d"), e.cleanID(),
		"Then restart the minion, and accept the key that it offers.",
	}
}

func (e *exam) rewritePublicKey() []string {
	return append([]string{
		"Write minion.pub again from minion.pem:",
		command("openssl", "rsa", "-in", e.path("minion.pem"), "-pubout", "-out", e.path("minion.pub")),
	}, e.enrolAgain()...)
}

func (e *exam) forgetMaster(prose string) []string {
	return []string{prose, command("rm", e.path(cachedKeyFile)), restartMinion}
}

func (e *exam) set(option, value string) string {
	file := "the minion's configuration"
	if path := e.settings.File(option); path != "" {
		file = display.Name(path)
	}
	return fmt.Sprintf("set %q in %s", option+": "+value, file)
}

func (e *exam) fetchSigningKey() string {
	return fmt.Sprintf(`Copy the fleet's master_sign.pub to %s, from the master or with "fleetpki bootstrap salt".`,
		display.Name(e.path(e.settings.SigningKey)))
}

// signAgain drops the final newline, since only then one signature serves every release of Salt.
func (e *exam) signAgain() []string {
	digest := "-" + strings.ToLower(strings.ReplaceAll(e.master.Hash.String(), "-", ""))
	return []string{
		"Sign the key again. A fleetpki frontend does so when it starts. Without one, in the master's pki_dir:",
		indent + `key=$(tr -d '\r' < master.pub) && printf %s "$key" > master.pub`,
		indent + "openssl dgst " + digest + " -sign master_sign.pem -out signature.bin master.pub &&" +
			" openssl base64 -A -in signature.bin -out master_pubkey_signature && rm signature.bin",
		restartMaster,
	}
}
