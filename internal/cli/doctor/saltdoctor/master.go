package saltdoctor

import (
	"context"
	"crypto"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/keystore"
)

// probe asks once for each worker, since they take requests in turn. It stops at
// the first silence: a request that stuck one worker would stick the next.
func (e *exam) probe(ctx context.Context) {
	result, err := saltwire.Probe(ctx, e.master)
	if e.Config == nil && wantsOtherHash(result, err) {
		e.master.Hash = crypto.SHA224
		result, err = saltwire.Probe(ctx, e.master)
	}
	answered := 0
	for err == nil || errors.Is(err, saltwire.ErrReplySignature) {
		e.otherMaster = e.otherMaster || err != nil
		if answered++; answered >= e.Workers {
			err = nil
			break
		}
		result, err = saltwire.Probe(ctx, e.master)
	}
	switch {
	case errors.Is(err, saltwire.ErrNoReply):
		e.fail("master-silent", fmt.Sprintf("%s took a request and never replied, after answering %d. "+
			"One of its workers is stuck, or it is overloaded; minions time out now and then", e.Master, answered),
			"Look for a traceback in the master's log, and mend the key file that it names.", restartMaster)
	case wantsOtherHash(result, err):
		e.fail("signing-algorithm", fmt.Sprintf("the minion uses %s, and the master does not", algorithm(e.master.Hash)),
			"Upgrade the master, or "+e.set("signing_algorithm", algorithm(otherHash(e.master.Hash)))+", with encryption_algorithm to match.", restartMinion)
	case errors.Is(err, saltwire.ErrUnreachable):
		e.failWith("master-unreachable", err)
	case err != nil:
		e.failWith("master-reply", err)
	case e.otherMaster && !e.settings.Verifies:
		e.failStaleKey()
	default:
		e.pass("master", e.Master+" answers every request")
	}
}

func wantsOtherHash(result saltwire.Result, err error) bool {
	return errors.Is(err, saltwire.ErrHash) || result.Notice == "bad sig algo" || result.Notice == "bad enc algo"
}

func (e *exam) failStaleKey() {
	e.fail("master-key-stale", fmt.Sprintf("%s is stale: it holds the key %s, and %s signs with another. "+
		"The master was rebuilt or replaced, or this is another machine. "+
		`The minion logs "The master key has changed" or "The payload signature did not validate"`,
		e.path(cachedKeyFile), e.fingerprints(e.master.CachedKey.Text), e.Master),
		e.forgetMaster(`Make sure that this is your master and that its key was meant to change ("salt-key -F master" there). If so:`)...)
}

func (e *exam) signIn(ctx context.Context) {
	minion := saltwire.Minion{ID: e.ID, PublicText: e.public.Text, Key: e.private}
	result, err := saltwire.SignIn(ctx, e.master, minion)
	if errors.Is(err, saltwire.ErrMasterSignature) && e.seemsToUseSHA224(ctx, result) {
		e.master.Hash = crypto.SHA224
		result, err = saltwire.SignIn(ctx, e.master, minion)
	}
	// After a failover, only a reply that accepts the minion carries the key that checks its signature.
	if e.otherMaster && result.Outcome != saltwire.Accepted && errors.Is(err, saltwire.ErrReplySignature) {
		err = nil
	}
	switch {
	case err != nil:
		e.failSignIn(result, err)
	case result.Outcome == saltwire.Pending:
		e.failPending()
	case result.Outcome == saltwire.Refused:
		e.failRefused(ctx)
	case result.Outcome == saltwire.Full:
		e.fail("master-full", "the master has reached max_minions, and admits no other minion",
			"Raise max_minions in the master's configuration, or set it to 0.", restartMaster)
	default:
		e.pass("sign-in", fmt.Sprintf("the master admits %q, and its X9.31 signature of the session key verifies. Its fingerprint is %s",
			e.ID, e.fingerprints(result.MasterKey)))
		e.checkMasterFinger(result.MasterKey)
	}
}

// seemsToUseSHA224 holds if the minion has taken this key before, which only
// SHA-224 verifies, from a master that can use that hash.
func (e *exam) seemsToUseSHA224(ctx context.Context, result saltwire.Result) bool {
	master := e.master
	master.Hash = crypto.SHA224
	if e.Config != nil || master.CachedKey == nil || !e.verifies(result.MasterKey, result.MasterSignature, master.Hash) {
		return false
	}
	_, err := saltwire.Probe(ctx, master)
	return err == nil
}

func (e *exam) failSignIn(result saltwire.Result, err error) {
	unsigned := errors.Is(err, saltwire.ErrMasterSignatureMissing)
	switch {
	case errors.Is(err, saltwire.ErrNoReply):
		e.fail("master-silent", "the master answers probes, but never replied to this minion's sign-in. Most likely it cannot read "+
			"its copy of the key, and each attempt leaves another worker stuck",
			"Stop the minion. In the master's pki_dir, see that this holds an RSA key, and make it readable:",
			command("chmod", "644", "minions/"+e.ID), restartMaster)
	case errors.Is(err, saltwire.ErrMasterKeyChanged), unsigned && e.otherMaster && e.Config == nil:
		e.failStaleKey()
	case errors.Is(err, saltwire.ErrMasterKeyRespelled):
		e.fail("master-key-spelling", e.path(cachedKeyFile)+` holds the master's key in other text, and a minion compares text: it logs "The master key has changed"`,
			e.forgetMaster("Remove it, and the minion fetches the same key again:")...)
	case unsigned:
		e.failUnsignedMaster()
	case errors.Is(err, saltwire.ErrMasterSignatureUnexpected):
		e.failUnverifyingMinion()
	case errors.Is(err, saltwire.ErrMasterSignature):
		e.failSignature(result)
	default:
		e.failWith("master-reply", err)
	}
}

func (e *exam) failPending() {
	if quirk := e.public.Quirk(); quirk != "" {
		e.failSpelling(quirk)
		return
	}
	cause := fmt.Sprintf("the key of %q waits on the master for someone to accept it", e.ID)
	if e.otherMaster {
		cause += `. Until then the minion, which last spoke to another master, logs "The payload signature did not validate"`
	}
	e.fail("key-pending", cause,
		"On a fleetpki authority:", e.acceptOwnKey(),
		"Or on a stock master, if the first command shows "+e.fingerprints(e.public.Text)+":", e.saltKey("-f"), e.saltKey("-a"),
		`If "fleetpki status" has the finding salt-key-outside for it, this master does not serve its id: point the minion at its own.`)
}

// failRefused has one reply for a rejected id, a denied key and a key that the
// master cannot read. Only those who keep the keys can tell them apart.
func (e *exam) failRefused(ctx context.Context) {
	var unasked string
	if e.Authority != nil {
		claims, err := e.Authority.Claims(ctx, e.ID)
		if err != nil {
			unasked = fmt.Sprintf(". The authority could not be asked which: %v", err)
		} else if e.failByClaims(claims) {
			return
		}
	}
	if quirk := e.quirk(); quirk != "" {
		e.failSpelling(quirk)
		return
	}
	e.fail("key-refused", fmt.Sprintf("the master refuses %q: the id is rejected, another key holds it, "+
		"or the master's copy of the key is damaged or spelled differently%s", e.ID, unasked),
		"This minion's fingerprint is "+e.fingerprints(e.public.Text)+". See what is held, on the master or on a fleetpki authority:",
		e.saltKey("-f"), e.fleetpki(e.ID, "show"),
		"If it is rejected, find out why first. If a host that still runs holds the id, give this minion another.",
		"Otherwise free the id, with one of:", e.saltKey("-d"), e.cleanID(),
		"Then restart the minion, and accept the key that it offers.")
}

// quirk is that of minion.pub. It also counts leading space, which a stock master stores and a frontend trims.
func (e *exam) quirk() string {
	if e.public.Quirk() == "" && strings.TrimLeft(e.public.Text, " \t\r\n") != e.public.Text {
		return "begins with blank space, which some masters cannot read"
	}
	return e.public.Quirk()
}

// failByClaims reports whether the authority's keys explain the refusal.
func (e *exam) failByClaims(claims []Claim) bool {
	find := func(match func(Claim) bool) (Claim, bool) {
		if i := slices.IndexFunc(claims, match); i >= 0 {
			return claims[i], true
		}
		return Claim{}, false
	}
	holder, held := find(func(c Claim) bool { return c.State == "accepted" })
	_, rejected := find(func(c Claim) bool { return c.State == "rejected" && (!held || c.Identity == e.public.Identity) })
	if !held {
		holder, held = find(func(c Claim) bool { return c.State == "pending" })
	}
	again := []string{e.cleanID(), "Restart the minion, so that it offers its key again. Then:", e.acceptOwnKey()}
	switch {
	case rejected:
		e.fail("key-rejected", fmt.Sprintf("%q was rejected or revoked at the authority", e.ID),
			append([]string{"See what is held:", e.fleetpki(e.ID, "show"), "If this host should be let in, and its key has not leaked, free the id:"}, again...)...)
	case !held:
		return false
	case holder.Identity != e.public.Identity:
		e.fail("key-denied", fmt.Sprintf("another key is %s as %q, with the fingerprint %s: this host was rebuilt, or two hosts share the id",
			holder.State, e.ID, holder.Fingerprint),
			"If the other host still runs, give this minion another id. If this host replaces it:", e.acceptOwnKey(), restartMinion)
	case holder.Fingerprint != e.fingerprint():
		e.fail("key-respelled", "the authority holds this very key in other text than minion.pub has now, and a master compares text",
			append([]string{"Free the id:"}, again...)...)
	case e.public.Quirk() != "":
		return false
	default:
		e.fail("master-copy", fmt.Sprintf("this key is %s at the authority, but the master's copy is damaged, out of date, "+
			"or differs in its line endings or label", holder.State),
			append([]string{"See that the master's frontend is connected and has no lag:", indent + e.Authority.Command("status"),
				"If so, free the id:"}, again...)...)
	}
	return true
}

func (e *exam) failUnsignedMaster() {
	cause := "the minion verifies the master's key, but the master sends no signature of it"
	fix := []string{
		`Set "master_sign_pubkey: True" on the master; beside a fleetpki frontend, also "master_use_pubkey_signature: True".`,
		"That master then locks out every minion that does not verify. Beside a frontend, it also needs `fleetpki master sign NAME`.",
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
