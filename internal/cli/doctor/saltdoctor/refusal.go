package saltdoctor

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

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
		"Or on a stock master, if the first command shows "+e.fingerprints(e.public.Text)+":", e.saltKey("-f"), e.saltKey("-a"))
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
