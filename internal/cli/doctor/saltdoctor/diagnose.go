package saltdoctor

import (
	"cmp"
	"context"
	"crypto"
	"crypto/rsa"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/keystore"
)

// Options name a minion and its master.
type Options struct {
	// Master is HOST:PORT.
	Master     string
	PKIDir, ID string
	// Config is nil if the minion's settings have to be inferred.
	Config *saltconfig.Minion
	// ConfigError says why, if the minion has settings that could not be read.
	ConfigError error
	// Workers is the master's worker_threads. Each gets a probe.
	Workers int
	// Timeout limits each request.
	Timeout time.Duration
	// Authority is nil without an admin's credentials.
	Authority Authority
}

// Authority is a fleetpki authority, as an admin sees it.
type Authority interface {
	// Claims returns the keys that it holds under exactly this id.
	Claims(ctx context.Context, id string) ([]Claim, error)
	// Command returns a fleetpki command line that reaches it.
	Command(words ...string) string
}

// Claim is one key under a minion's id.
type Claim struct {
	// State is pending, accepted, rejected or denied.
	State                 string
	Identity, Fingerprint string
}

// exam is one run, and what it has learnt so far.
type exam struct {
	Options
	settings saltconfig.Minion
	master   saltwire.Master
	private  *rsa.PrivateKey
	public   keystore.Key
	// otherMaster means that the master does not hold the cached key.
	otherMaster bool
	findings    []doctor.Finding
}

// Diagnose returns a finding for each check that applies, which is unknown if it could not be made.
// A check that depends on a failed or an unknown one is left out. It fails only if ctx ends.
func Diagnose(ctx context.Context, options Options) ([]doctor.Finding, error) {
	e := &exam{Options: options, settings: *saltconfig.DefaultMinion(options.PKIDir)}
	if e.Config != nil {
		e.settings = *e.Config
	}
	e.master = saltwire.Master{Address: e.Master, Hash: e.settings.Hash, Timeout: e.Timeout}

	e.checkID()
	if e.checkMinionKey() {
		e.checkSigningKey()
		e.checkCachedKey()
	}
	e.probe(ctx)
	if e.sound() {
		e.signIn(ctx)
	}
	if e.sound() {
		e.pass("summary", `the keys and the master are sound. If the minion still logs "invalid RSA public key" or `+
			`"The master failed to decrypt the random minion token", the fault is in the minion's crypto library, `+
			`and new keys will not help: see what "salt-call --versions-report" lists, and upgrade it or Salt`)
	}
	return e.findings, ctx.Err()
}

func (e *exam) sound() bool {
	return !slices.ContainsFunc(e.findings, func(f doctor.Finding) bool { return !f.OK })
}

// add takes the fix line by line. Text from the network belongs in the cause alone.
func (e *exam) add(level doctor.Level, check, cause string, fix ...string) {
	e.findings = append(e.findings, level.Found(check, cause, fix...))
}

func (e *exam) pass(check, seen string) { e.add(doctor.LevelOK, check, seen) }

func (e *exam) fail(check, cause string, fix ...string) {
	e.add(doctor.LevelFault, check, cause, fix...)
}

func (e *exam) unknown(check, cause string, fix ...string) {
	e.add(doctor.LevelUnknown, check, cause, fix...)
}

func (e *exam) failWith(check string, err error) {
	cause, fix := errkind.CauseAndFix(err)
	e.fail(check, cause, cmp.Or(fix, "read the master's log"))
}

func (e *exam) path(name string) string { return textfile.Resolve(e.PKIDir, name) }

// algorithm spells a hash as signing_algorithm does.
func algorithm(hash crypto.Hash) string {
	return fmt.Sprintf("PKCS1v15-%s", strings.ReplaceAll(hash.String(), "-", ""))
}

func otherHash(hash crypto.Hash) crypto.Hash {
	if hash == crypto.SHA1 {
		return crypto.SHA224
	}
	return crypto.SHA1
}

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
	words = display.EndingIn(id, words...)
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
		"Sign the key again. Beside a fleetpki frontend, \"fleetpki master sign NAME\" does that. Without one, in the master's pki_dir:",
		indent + `key=$(tr -d '\r' < master.pub) && printf %s "$key" > master.pub`,
		indent + "openssl dgst " + digest + " -sign master_sign.pem -out signature.bin master.pub &&" +
			" openssl base64 -A -in signature.bin -out master_pubkey_signature && rm signature.bin",
		restartMaster,
	}
}
