package login

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"runtime"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/sync/semaphore"

	lru "github.com/hashicorp/golang-lru/v2"
	"go.yaml.in/yaml/v3"
	"golang.org/x/sync/singleflight"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

const (
	maxName     = 255
	maxPassword = 1024
	// loginTimeout covers the wait for a slot as well as the check.
	loginTimeout = time.Minute
	// remoteChecks is how many checks may wait on a directory or on PAM at once.
	remoteChecks = 8
)

// These errors are all that a client learns. The log has the reasons.
var (
	errRefused     = errkind.Unauthenticated.Errorf("could not authenticate using provided credentials")
	errThrottled   = errkind.Exhausted.Errorf("too many failed logins; try again within %.0f minutes", failureWindow.Minutes())
	errUnavailable = errkind.Unavailable.Errorf("the login could not be checked; try again, or see the server's log")
)

type attempt struct{ eauth, name, password, source string }

// A checker returns a login with the user's name as the backend spells it. A
// verdict against the user is errkind.Unauthenticated; any other error is an outage.
type checker interface {
	check(ctx context.Context, a attempt) (*pb.Login, error)
}

type backend struct {
	checker
	// slots bounds the checks that run at once.
	slots *semaphore.Weighted
}

// Backends are the configured ways to log in. They are safe for concurrent use.
type Backends struct {
	byName   map[string]backend
	throttle *throttle
	logger   *slog.Logger
	// rechecking and rechecked keep a busy session from asking its backend for each request.
	rechecking singleflight.Group
	rechecked  *lru.Cache[string, time.Time]
}

// Open takes the ^keys of each backend, without the ^. Relative paths start at
// baseDir. It contacts no server, so that a directory's outage stops no start.
func Open(backends map[string]map[string]*yaml.Node, baseDir string, identities Identities, logger *slog.Logger) (*Backends, error) {
	rechecked, _ := lru.New[string, time.Time](maxRechecked) // It fails only for a size below 1.
	b := &Backends{byName: map[string]backend{}, throttle: newThrottle(), rechecked: rechecked, logger: logger}
	for _, name := range slices.Sorted(maps.Keys(backends)) {
		opened, err := openBackend(name, settings{backends[name], baseDir}, identities)
		if err != nil {
			return nil, errkind.Invalid.Errorf("external_auth: %s: %w", name, err)
		}
		b.byName[name] = opened
	}
	return b, nil
}

// KeepFailuresOf goes on with the counts of the backends that b replaces, so that
// a reload buys no guesses. Call it before b is used.
func (b *Backends) KeepFailuresOf(earlier *Backends) { b.throttle = earlier.throttle }

func openBackend(name string, s settings, identities Identities) (b backend, err error) {
	slots := remoteChecks
	switch {
	case isJWTBackend(name):
		b.checker, err = openJWT(s, identities)
	case name == "file":
		// bcrypt may not take the processors from the CA.
		slots = max(1, runtime.GOMAXPROCS(0)/2)
		b.checker, err = openFile(s)
	case name == "ldap":
		b.checker, err = openLDAP(s)
	case name == "pam":
		b.checker, err = openPAM(s)
	default:
		err = errors.New("there is no such backend; use file, ldap, pam or jwt")
	}
	b.slots = semaphore.NewWeighted(int64(slots))
	return b, err
}

// Login checks a password sent from source, an address without a port.
// Only the log has the reason for a failure. The error is errkind.Unauthenticated,
// errkind.Exhausted when throttled, or errkind.Unavailable if the backend is down.
func (b *Backends) Login(ctx context.Context, eauth, name, password, source string) (*pb.Login, error) {
	login, err := b.login(ctx, attempt{eauth, name, password, source})
	if err == nil {
		return login, nil
	}
	level, reply := slog.LevelWarn, errRefused
	switch errkind.Of(err) {
	case errkind.Unauthenticated:
	case errkind.Exhausted:
		reply = errThrottled
	default:
		level, reply = slog.LevelError, errUnavailable
	}
	b.logger.Log(ctx, level, "salt-api login failed", "eauth", clip(eauth), "user", clip(name), "source", source, "reason", err.Error())
	return nil, reply
}

func (b *Backends) login(ctx context.Context, a attempt) (*pb.Login, error) {
	if err := b.throttle.allow(a); err != nil {
		return nil, err
	}
	if err := b.validate(a); err != nil {
		b.throttle.failed(a)
		return nil, errkind.Unauthenticated.Wrap(err)
	}
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	chosen := b.byName[a.eauth]
	if err := chosen.slots.Acquire(ctx, 1); err != nil {
		return nil, fmt.Errorf("waiting behind other logins: %w", err)
	}

	// Neither bcrypt nor PAM can be interrupted, so a check keeps its slot, and
	// counts, even if the client has left.
	var login *pb.Login
	done := make(chan error, 1)
	go func() {
		defer chosen.slots.Release(1)
		var err error
		login, err = b.check(ctx, chosen, a)
		done <- err
	}()
	select {
	case err := <-done:
		return login, err
	case <-ctx.Done():
		return nil, fmt.Errorf("waiting for the backend: %w", ctx.Err())
	}
}

func (b *Backends) check(ctx context.Context, chosen checker, a attempt) (*pb.Login, error) {
	// Guesses sent all at once all passed the throttle before any had failed.
	if err := b.throttle.allow(a); err != nil {
		return nil, err
	}
	login, err := chosen.check(context.WithoutCancel(ctx), a)
	if err != nil {
		if errkind.Of(err) == errkind.Unauthenticated {
			b.throttle.failed(a)
		} else if !isJWTBackend(a.eauth) { // Each JWT is another password, and no guess.
			b.throttle.undecided(a)
		}
		return nil, err
	}
	b.throttle.succeeded(a)
	slices.Sort(login.GetGroups())
	login.Eauth, login.Groups = a.eauth, slices.Compact(login.GetGroups())
	login.TypedName, login.Source = a.name, a.source
	return login, nil
}

// validate refuses what no backend should see: LDAP takes an empty password for
// an anonymous bind, and C ends a string at a NUL.
func (b *Backends) validate(a attempt) error {
	longest := maxPassword
	if isJWTBackend(a.eauth) {
		longest = token.MaxJWTSize
	}
	switch _, configured := b.byName[a.eauth]; {
	case !configured:
		return errors.New("external_auth has no such backend")
	case a.password == "":
		return errors.New("the password is empty")
	case len(a.password) > longest || strings.ContainsRune(a.password, 0):
		return fmt.Errorf("the password has a NUL or more than %d bytes", longest)
	}
	return checkName(a.name)
}

func checkName(name string) error {
	switch {
	case name == "" || len(name) > maxName:
		return fmt.Errorf("a user's name must have 1 to %d bytes", maxName)
	case !utf8.ValidString(name) || strings.TrimSpace(name) != name ||
		strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) }):
		return errors.New("a user's name must be printable, with no space at either end")
	}
	return nil
}

// Passwords returns the users of the file backend as they stand, or none if that is not configured.
func (b *Backends) Passwords() (Passwords, error) {
	if file, ok := b.byName["file"].checker.(*fileBackend); ok {
		return file.passwords()
	}
	return Passwords{}, nil
}

// StillKnown reports whether a session may go on: its backend is configured and, if that is
// the file, has the password that the user logged in with. The others are left to Recheck.
func (b *Backends) StillKnown(login *pb.Login, passwords Passwords) bool {
	chosen, configured := b.byName[login.GetEauth()]
	if _, isFile := chosen.checker.(*fileBackend); !isFile {
		return configured
	}
	stamp, listed := passwords[login.GetName()]
	return listed && stamp == login.GetPasswordStamp()
}

func clip(text string) string { return text[:min(len(text), maxName)] }

const (
	// recheckEvery is how long an answer of LDAP or PAM about an account is trusted.
	recheckEvery = 10 * time.Second
	maxRechecked = 4096
)

// A rechecker can tell, without the password, whether an earlier login still stands.
// Its errors are those of a checker.
type rechecker interface {
	recheck(ctx context.Context, login *pb.Login) error
}

var errNewPassword = errkind.Unauthenticated.Errorf("the account has changed since the login, as by a new password")

// Recheck asks LDAP, PAM or the policy whether the account behind a session is still as it was. The
// error is errkind.Unauthenticated if it is not, and errkind.Unavailable if that is unknown.
func (b *Backends) Recheck(ctx context.Context, login *pb.Login) error {
	if backend, ok := b.byName[login.GetEauth()].checker.(*jwtBackend); ok {
		return b.noteRecheck(login, backend.stillHolds(ctx, login))
	}
	backend, ok := b.byName[login.GetEauth()].checker.(rechecker)
	if !ok {
		return nil
	}
	key := fmt.Sprintf("%q", append([]string{login.GetEauth(), login.GetTypedName(), login.GetSource(), login.GetPasswordStamp()}, login.GetGroups()...))
	if at, passed := b.rechecked.Get(key); passed && time.Since(at) < recheckEvery {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	done := b.rechecking.DoChan(key, func() (any, error) {
		asked := time.Now()
		err := backend.recheck(context.WithoutCancel(ctx), login)
		if err == nil {
			b.rechecked.Add(key, asked)
		}
		return nil, b.noteRecheck(login, err)
	})
	select {
	case result := <-done:
		return result.Err
	case <-ctx.Done():
		return errUnavailable
	}
}

// noteRecheck logs why a session did not pass, and returns what its client may learn.
func (b *Backends) noteRecheck(login *pb.Login, err error) error {
	switch {
	case err == nil:
		return nil
	case errkind.Of(err) == errkind.Unauthenticated:
		b.logger.Warn("a salt-api session no longer holds", "eauth", login.GetEauth(), "user", login.GetName(), "reason", err.Error())
		return errRefused
	default:
		b.logger.Error("a salt-api session cannot be checked", "eauth", login.GetEauth(), "user", login.GetName(), "reason", err.Error())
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

// settings are the ^keys of one backend.
type settings struct {
	nodes   map[string]*yaml.Node
	baseDir string
}

// fields says where the value of each known key goes.
type fields map[string]func(*yaml.Node) error

// read never quotes a value, which may be a misplaced password.
func (s settings) read(known fields) error {
	for _, key := range slices.Sorted(maps.Keys(s.nodes)) {
		set := known[key]
		if set == nil {
			return fmt.Errorf("^%s is not a setting; use ^%s", key, strings.Join(slices.Sorted(maps.Keys(known)), ", ^"))
		}
		if err := set(s.nodes[key]); err != nil {
			return fmt.Errorf("^%s (line %d): %w", key, s.nodes[key].Line, err)
		}
	}
	return nil
}

func decoded[T string | bool | int](to *T, want string) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		if node.Decode(to) != nil {
			return fmt.Errorf("write %s", want)
		}
		return nil
	}
}

func text(to *string) func(*yaml.Node) error { return decoded(to, "one string, in quotes") }
func flag(to *bool) func(*yaml.Node) error   { return decoded(to, "true or false") }

func (s settings) path(to *string) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		err := text(to)(node)
		*to = textfile.Resolve(s.baseDir, *to)
		return err
	}
}

// unsafeSetting is an option of Salt's that may be here only while it is off.
func unsafeSetting(fix string) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		var on bool
		if node.Decode(&on) != nil || on {
			return fmt.Errorf("this is unsafe; %s", fix)
		}
		return nil
	}
}
