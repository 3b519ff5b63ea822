package eauth

import (
	"context"
	"fmt"
	"slices"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	// recheckEvery is how long a directory's or PAM's word on an account is taken.
	recheckEvery = 10 * time.Second
	maxRechecked = 4096
)

// A rechecker can tell, without the password, whether an earlier login still stands.
// Its errors are those of a checker.
type rechecker interface {
	recheck(ctx context.Context, login *pb.Login) error
}

var errNewPassword = errkind.Unauthenticated.Errorf("the account has changed since the login, as by a new password")

// rechecks keeps a busy session from asking its backend for each request.
type rechecks struct {
	running singleflight.Group
	passed  *lru.Cache[string, time.Time]
}

func newRechecks() *rechecks {
	passed, _ := lru.New[string, time.Time](maxRechecked) // It fails only for a size below 1.
	return &rechecks{passed: passed}
}

// Recheck asks LDAP or PAM whether the account behind a session is still as it was. The
// error is errkind.Unauthenticated if it is not, and errkind.Unavailable if that is unknown.
func (b *Backends) Recheck(ctx context.Context, login *pb.Login) error {
	backend, ok := b.byName[login.GetEauth()].checker.(rechecker)
	if !ok {
		return nil
	}
	key := fmt.Sprintf("%q", append([]string{login.GetEauth(), login.GetTypedName(), login.GetSource(), login.GetPasswordStamp()}, login.GetGroups()...))
	if at, passed := b.rechecks.passed.Get(key); passed && time.Since(at) < recheckEvery {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	done := b.rechecks.running.DoChan(key, func() (any, error) {
		asked := time.Now()
		switch err := backend.recheck(context.WithoutCancel(ctx), login); {
		case err == nil:
			b.rechecks.passed.Add(key, asked)
			return nil, nil //nolint:nilnil // Only the error is shared.
		case errkind.Of(err) == errkind.Unauthenticated:
			b.logger.Warn("a salt-api session no longer holds", "eauth", login.GetEauth(), "user", login.GetName(), "reason", err.Error())
			return nil, errRefused
		default:
			b.logger.Error("a salt-api session cannot be checked", "eauth", login.GetEauth(), "user", login.GetName(), "reason", err.Error())
			return nil, errUnavailable
		}
	})
	select {
	case result := <-done:
		return result.Err
	case <-ctx.Done():
		return errUnavailable
	}
}

// checkGroupsKept refuses a login that has rights through a group which its user has left.
func checkGroupsKept(login *pb.Login, current []string) error {
	for _, group := range login.GetGroups() {
		if !slices.Contains(current, group) {
			return errkind.Unauthenticated.Errorf("the user has left the group %s", group)
		}
	}
	return nil
}
