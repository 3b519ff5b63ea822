package saltdoctor

import (
	"context"
	"crypto"
	"errors"
	"fmt"

	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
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
