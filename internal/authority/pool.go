package authority

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
)

// A pool is the frontends that have joined by one token with a glob. Each names itself, has short
// certificates, and may leave without an admin. Leaving is one change that revokes the frontend, so
// all that waits for frontends stops waiting at the same revision, on every authority.

const (
	// defaultPoolTTL is how long a frontend that was killed is waited for at most. Half of it is the outage that a pool is sure to outlast.
	defaultPoolTTL = time.Hour
	// minPoolTTL leaves time for a renewal, given that a certificate's dates are whole seconds.
	minPoolTTL = 5 * time.Second
	maxPoolTTL = 7 * 24 * time.Hour
	// poolRound is the longest time between two looks for frontends whose certificates have ended.
	poolRound = 5 * time.Second
)

// isPool reports whether a token's grant is for a pool.
func isPool(grant *pb.Grant) bool {
	return grant.GetRole() == pb.Role_ROLE_FRONTEND && glob.IsPattern(grant.GetName())
}

// lifetime is how long a member's certificates last.
func lifetime(grant *pb.Grant) time.Duration {
	return cmp.Or(grant.GetPool().GetCertTtl().AsDuration(), memberTTL)
}

var wildcards = regexp.MustCompile(`[*?]|\[!?[^\]]+\]`)

func checkPoolPattern(pattern string) error {
	if err := ca.CheckName(wildcards.ReplaceAllString(pattern, "x")); err != nil {
		return fmt.Errorf("the glob %.300q matches no name that a frontend can have: %w", pattern, err)
	}
	return nil
}

func checkPoolTerms(r *pb.CreateTokenRequest) error {
	switch terms, ttl := r.GetTerms(), r.GetTerms().GetCertTtl(); {
	case r.GetReplace():
		return errors.New("a pool's token never takes a name from its holder; leave out --replace, or name one frontend")
	case terms.GetRetireAfter() != nil || terms.GetPolicyRule() != "" || len(r.GetExtensions()) > 0:
		return errors.New("--retire-after and extensions to write are for an agent's token")
	case ttl != nil && (ttl.AsDuration() < minPoolTTL || ttl.AsDuration() > maxPoolTTL):
		return errors.New("a pool's certificates last from 5s to 7d; change --cert-ttl")
	default:
		return nil
	}
}

// grantFor returns what a token grants to one that joins. With an error, it is the token's own grant.
func grantFor(t *pb.Token, r *pb.JoinRequest) (*pb.Grant, error) {
	grant, name := t.GetGrant(), strings.ToLower(r.GetName())
	switch {
	case grant.GetRole() != r.GetRole():
		return grant, nil // The join says what is wrong with that.
	case !isPool(grant) && name != "" && name != grant.GetName():
		return grant, errkind.Conflict.Errorf("the token is for %s, not %.300q; leave out --name", grant.GetName(), name)
	case !isPool(grant):
		return grant, nil
	}
	name = cmp.Or(name, strings.ToLower(r.GetHostName()))
	switch err := ca.CheckName(name); {
	case name == "":
		return grant, errkind.Conflict.Errorf("the token is for the pool %q, and this frontend gave no name; pass --name, or upgrade fleetpki there if it lacks that flag", grant.GetName())
	case err != nil:
		return grant, errkind.Conflict.Errorf("%w; give this frontend another name with --name", err)
	case net.ParseIP(name) != nil:
		return grant, errkind.Conflict.Errorf("%s is an address, which only the token's --alt-name grants; give this frontend a name with --name", name)
	case !glob.Match(grant.GetName(), name):
		return grant, errkind.Conflict.Errorf("the token is for the pool %q, which does not cover %q; give this frontend a name that matches with --name", grant.GetName(), name)
	}
	member := proto.CloneOf(grant)
	member.Name, member.Pool = name, &pb.Pool{TokenId: token.ID(t.GetPublicKey()), CertTtl: t.GetTerms().GetCertTtl()}
	return member, nil
}

// checkPoolName fails unless a name is free for a pool. Nothing that a newcomer says shows that
// the holder of its name is gone: that may only be cut off, and still be serving.
func (a *Authority) checkPoolName(v *state.View, name string) error {
	held := slices.DeleteFunc(v.IssuedTo(pb.Role_ROLE_FRONTEND, name), (*pb.Issuance).GetLeft)
	last, clean := state.LastCalling(held), display.Shell("fleetpki", "clean", "--kind", "frontend", name)
	switch {
	case len(v.LostCertificates(pb.Role_ROLE_FRONTEND, name)) > 0:
		return errkind.Conflict.Errorf("a restore lost the certificate of the frontend %s; if this is that one, or that one is gone, have an admin run `%s`", name, clean)
	case len(held) == 0:
		return a.gate.CheckUnclaimed(v, name)
	case last.GetRevocation() != nil:
		return errkind.Conflict.Errorf("the frontend %s was revoked; if it may come back, have an admin run `%s`", name, clean)
	case last.GetGrant().GetPool() == nil:
		return errkind.Conflict.Errorf("%s is the name of a frontend outside the pool, which a pool's token never takes; give this one another with --name", name)
	default:
		return errkind.Conflict.Errorf("a frontend named %s has already joined, and has not left; give this one another name with --name, or if that one is gone with its master and compiler, start this one again after %s, or have an admin run `%s`",
			name, last.GetNotAfter().AsTime().Format(time.RFC3339), clean)
	}
}

// Depart takes a frontend out of its pool, on its word that nothing beside it serves any more.
func (a *Authority) Depart(ctx context.Context, c Caller) error {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return err
	}
	if c.Grant.GetPool() == nil {
		return errkind.Conflict.Errorf("only a frontend of a pool leaves by itself; have an admin run `%s`", display.Shell("fleetpki", "revoke", "--kind", "frontend", c.Grant.GetName()))
	}
	return a.signer.ChangeAndRefresh(ctx, c, func(tx *state.Tx) error {
		leavePool(tx, c.Grant.GetName(), "it stopped, and saw that no master or compiler beside it serves on")
		return nil
	})
}

func leavePool(tx *state.Tx, name, detail string) {
	tx.RevokeAll(pb.Role_ROLE_FRONTEND, name, state.ReasonCessationOfOperation)
	markLeft(tx, name, true)
	// A frontend cannot undo the revocation of its compiler by leaving.
	if host := tx.Host(name); !host.GetRevoked() {
		freeCompiler(tx, name, tx.ServedIssuance(host), state.ReasonCessationOfOperation)
	}
	if master := tx.Master(name); master != nil {
		if master.GetSignatureSha1() != "" {
			detail += "; the signature on its Salt master's key cannot be withdrawn"
		}
		tx.PutMaster(&pb.Master{Frontend: name})
	}
	tx.Log(&pb.Event{Action: pb.Action_ACTION_LEFT, Kind: pb.Kind_KIND_FRONTEND, Name: name, Detail: detail})
}

// markLeft says whether a pool may use a frontend's name, and reports whether that is a change.
func markLeft(tx *state.Tx, name string, left bool) (changed bool) {
	for _, issuance := range tx.IssuedTo(pb.Role_ROLE_FRONTEND, name) {
		if issuance.GetLeft() != left {
			issuance.Left, changed = left, true
			tx.PutIssuance(issuance)
		}
	}
	return changed
}

// reachingPool extends an admin's rule to a pool. A revocation keeps the name from the pool's token, and a clean frees it.
func reachingPool(revoke rule, verb withdrawalVerb, reason int32) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		name := target.GetName()
		pool := state.LastCalling(tx.IssuedTo(pb.Role_ROLE_FRONTEND, name)).GetGrant().GetPool()
		v := revoke(tx, target)
		if !rpc.Succeeded(v.result) {
			return v
		}
		if markLeft(tx, name, verb == cleaning) && v.result != pb.Result_RESULT_CHANGED {
			event := &pb.Event{Action: pb.Action_ACTION_REVOKED, Kind: pb.Kind_KIND_FRONTEND, Name: name, Detail: "no pool may use the name"}
			if verb == cleaning {
				event.Action, event.Detail = pb.Action_ACTION_CLEANED, "a pool may use the name"
			}
			tx.Log(event)
			v.result = pb.Result_RESULT_CHANGED
		}
		// Whoever has the frontend's key has most likely read its token too.
		switch t := tx.Token(pool.GetTokenId()); {
		case pool == nil || t == nil || t.GetRevoked() || verb == cleaning:
		case reason == state.ReasonKeyCompromise:
			revokeToken(tx, t)
			v.message += "; its pool's token is revoked too, so give the pool a new one"
		default:
			v.message += "; it may hold its pool's token, which admits other names until `" + display.Shell("fleetpki", "token", "revoke", pool.GetTokenId()) + "`"
		}
		return v
	}
}

// shelveEnded keeps the certificates under a name few, since every status reads them.
func shelveEnded(tx *state.Tx, name string) {
	for _, issuance := range tx.IssuedTo(pb.Role_ROLE_FRONTEND, name) {
		if issuance.GetGrant().GetPool() != nil && tx.Earliest().After(issuance.GetNotAfter().AsTime()) {
			issuance.Shelved = true
			tx.PutIssuance(issuance)
		}
	}
}

// poolChores is what is due in all pools.
type poolChores struct {
	// lapsed are the frontends whose certificates have ended, and gone those that have left and can be forgotten.
	lapsed, gone []string
	// rest is how long until another certificate ends, or poolRound.
	rest time.Duration
}

func findPoolChores(v *state.View, now time.Time) poolChores {
	chores := poolChores{rest: poolRound}
	var latest time.Time
	left := map[string]time.Time{}
	for _, name := range v.Holders(pb.Role_ROLE_FRONTEND) {
		issued := v.IssuedTo(pb.Role_ROLE_FRONTEND, name)
		last := state.LastCalling(issued)
		pool := last.GetGrant().GetPool()
		switch {
		case pool == nil:
		case last.GetRevocation() == nil:
			// A restore may have lost a renewal, with which the frontend still serves.
			lostEnd := v.Epoch().GetBegan().AsTime().Add(pool.GetCertTtl().AsDuration())
			if rest := max(last.GetNotAfter().AsTime().Sub(now), lostEnd.Sub(now)); rest >= 0 {
				chores.rest = min(chores.rest, rest+time.Millisecond)
			} else {
				chores.lapsed = append(chores.lapsed, name)
			}
		case last.GetLeft():
			at := last.GetRevocation().GetTime().AsTime()
			if at.After(latest) {
				latest = at
			}
			if !slices.ContainsFunc(issued, func(i *pb.Issuance) bool { return !i.GetLeft() || !now.After(i.GetNotAfter().AsTime()) }) {
				left[name] = at
			}
		}
	}
	for name, at := range left {
		// The last to leave stays on record, since it tells presence from when the fleet has been watched.
		if at.Before(latest) {
			chores.gone = append(chores.gone, name)
		}
	}
	return chores
}

// keepPools takes frontends out of their pools as their certificates end, until ctx ends.
func (a *Authority) keepPools(ctx context.Context) {
	for {
		rest, err := a.tendPools(ctx)
		if err != nil {
			rest = poolRound // Status tells of a store, a clock or a key that fails.
		}
		if !flow.Sleep(ctx, rest) {
			return
		}
	}
}

func (a *Authority) tendPools(ctx context.Context) (rest time.Duration, err error) {
	chores, err := state.Read(ctx, a.db, func(v *state.View) poolChores {
		a.feed.KeepOnly(slices.Sorted(slices.Values(append(v.Holders(pb.Role_ROLE_FRONTEND), v.ForgottenFrontends()...))))
		return findPoolChores(v, a.clock.Earliest())
	})
	if err != nil || len(chores.lapsed)+len(chores.gone) == 0 {
		return chores.rest, err
	}
	return chores.rest, a.signer.ChangeAndRefresh(ctx, commit.Itself, func(tx *state.Tx) error {
		due := findPoolChores(&tx.View, tx.Earliest())
		for _, name := range due.lapsed {
			leavePool(tx, name, "its certificate ended; a Salt master, or a compiler in mirror mode, that has outlived it learns of no revocation, so see that none runs there")
		}
		for _, name := range due.gone {
			shelveEnded(tx, name)
		}
		return nil
	})
}
