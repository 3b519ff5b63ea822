package saltapi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"sync"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/flow"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/login"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	tokenHeader = "X-Auth-Token" //nolint:gosec // A header's name.
	cookieName  = "session_id"
)

// user is a login with the rights that it has now.
type user struct {
	login  *pb.Login
	rights acl.Rights
}

// token returns the session token that the request shows, if any.
func (x *exchange) token() string {
	if token := x.request.Header.Get(tokenHeader); token != "" {
		return token
	}
	if cookie, err := x.request.Cookie(cookieName); err == nil {
		return cookie.Value
	}
	return ""
}

func (x *exchange) sessionUser() (user, error) { return x.server.userOf(x.context(), x.token()) }

func (s *Server) userOf(ctx context.Context, token string) (user, error) {
	if token == "" {
		return user{}, errkind.Unauthenticated.Errorf("log in at /login, and send its token as %s", tokenHeader)
	}
	session, err := s.authority.Sessions().Get(ctx, token)
	if err != nil {
		return user{}, err
	}
	current, login := s.settings.Load(), session.GetLogin()
	passwords, err := current.backends.Passwords()
	if err != nil && login.GetEauth() == "file" {
		return user{}, errkind.Unavailable.Errorf("the server cannot read its users; try again, or see its log")
	}
	rights := current.policy.For(login)
	if !current.backends.StillKnown(login, passwords) || !rights.Any() {
		_ = s.reviewSessions(ctx) // If it fails, watchSessions says so and tries again.
		return user{}, errSessionEnded
	}
	if err := current.backends.Recheck(ctx, login); errkind.Of(err) == errkind.Unauthenticated {
		return user{}, cmp.Or(s.endSessionsLike(ctx, login), errSessionEnded)
	} else if err != nil {
		return user{}, err
	}
	return user{login, rights}, nil
}

var errSessionEnded = errkind.Unauthenticated.Errorf("the token's user has a new password or no longer has access; log in again")

// credentials are what a body may show in place of a session.
type credentials struct{ eauth, name, password, token string }

func credentialsIn(fields lowstate.Fields) credentials {
	return credentials{fields.Text("eauth"), fields.Text("username"), fields.Text("password"), fields.Text("token")}
}

func (x *exchange) verify(c credentials) (user, error) {
	if c.token != "" {
		return x.server.userOf(x.context(), c.token)
	}
	return x.verifyPassword(c)
}

func (c credentials) complete() bool { return c.eauth != "" && c.name != "" && c.password != "" }

const incompleteLogin = `give "username", "password" and "eauth"`

func (x *exchange) verifyPassword(c credentials) (user, error) {
	if !c.complete() {
		return user{}, errkind.Unauthenticated.Errorf(incompleteLogin)
	}
	login, err := x.backends.Login(x.context(), c.eauth, c.name, c.password, x.source())
	if err == nil {
		if rights := x.policy.For(login); rights.Any() {
			return user{login, rights}, nil
		}
		x.server.authority.Logger().Warn("refused a salt-api login that no rule of external_auth names", "eauth", c.eauth, "user", login.GetName(), "source", x.source())
	} else if errkind.Of(err) != errkind.Unauthenticated {
		return user{}, err
	}
	// A wrong password and a user without rules get the same text, or it would confirm that user's password.
	return user{}, errkind.Unauthenticated.Errorf("the login was refused; check the username, password and eauth, or see the server's log")
}

func (x *exchange) askForLogin() error {
	x.writer.Header().Set("WWW-Authenticate", "Session")
	return x.reply(http.StatusOK, object{"status": nil, "return": "Please log in"})
}

// startSession returns a new session token, and what /login and /token both say of it.
func (x *exchange) startSession(u user) (string, object, error) {
	token, session, err := x.server.authority.Sessions().Start(x.context(), u.login)
	if err != nil {
		return "", nil, err
	}
	// A review that ran while the password was being checked has missed this session.
	if _, err := x.server.userOf(x.context(), token); err != nil {
		return "", nil, errors.Join(err, x.server.authority.Sessions().End(x.context(), token))
	}
	return token, object{
		"token": token, "eauth": u.login.GetEauth(),
		"start": epochSeconds(session.GetStart().AsTime()), "expire": epochSeconds(session.GetExpires().AsTime()),
	}, nil
}

func (x *exchange) login() error {
	fields, err := x.oneObject()
	if err != nil {
		return err
	}
	if len(fields) == 0 {
		return errkind.Invalid.Errorf(incompleteLogin)
	}
	u, err := x.verifyPassword(credentialsIn(fields))
	if err != nil {
		return err
	}
	token, session, err := x.startSession(u)
	if err != nil {
		return err
	}
	session["user"], session["perms"] = u.login.GetName(), u.rights.Perms()
	x.writer.Header().Set(tokenHeader, token)
	x.setCookie(token, time.Time{})
	return x.reply(http.StatusOK, object{"return": list{session}})
}

func (x *exchange) issueToken() error {
	fields, err := x.oneObject()
	if err != nil {
		return err
	}
	shown := credentialsIn(fields)
	if !shown.complete() {
		return errkind.Invalid.Errorf(incompleteLogin)
	}
	u, err := x.verifyPassword(shown)
	if err != nil {
		return err
	}
	if !u.rights.MayCall(lowstate.Runner, "auth.mk_token") {
		return errkind.Forbidden.Errorf("/token needs a rule for the runner auth.mk_token; a token from /login works in the same places")
	}
	_, session, err := x.startSession(u)
	if err != nil {
		return err
	}
	session["name"] = u.login.GetName()
	return x.reply(http.StatusOK, list{session})
}

func (x *exchange) logout() error {
	if _, err := x.server.authority.Sessions().Get(x.context(), x.token()); err != nil {
		return err
	}
	if err := x.server.authority.Sessions().End(x.context(), x.token()); err != nil {
		return err
	}
	x.server.hub.recheck()
	x.setCookie("", time.Unix(0, 0))
	// salt-netapi-client compares this text.
	return x.reply(http.StatusOK, object{"return": "Your token has been cleared"})
}

func (x *exchange) setCookie(token string, expires time.Time) {
	http.SetCookie(x.writer, &http.Cookie{
		Name: cookieName, Value: token, Path: "/", Expires: expires, Secure: true, HttpOnly: true, SameSite: http.SameSiteStrictMode,
	})
}

const (
	// reviewEvery is how soon an edit of the password file closes the event streams that it ends.
	reviewEvery = time.Second
	// reviewTimeout keeps an outage of the store from holding up a start or a reload.
	reviewTimeout = 10 * time.Second
)

// sessionReview is what the stored sessions were last compared with.
type sessionReview struct {
	mu        sync.Mutex
	settings  *settings
	passwords login.Passwords
}

// reviewSessions deletes the sessions of users who have a new password, or no password or rules
// any more. Each request checks that too, but only deleting keeps a session from coming back
// with an old copy of a file, or from working at an authority that has yet to get the new one.
// It does nothing unless the auth file was read again or the password file has changed.
func (s *Server) reviewSessions(ctx context.Context) error {
	s.review.mu.Lock()
	defer s.review.mu.Unlock()
	current := s.settings.Load()
	passwords, err := current.backends.Passwords()
	if err != nil || current == s.review.settings && maps.Equal(passwords, s.review.passwords) {
		return err
	}
	defer s.hub.recheck()
	if err := s.authority.Sessions().EndLapsed(ctx, func(login *pb.Login) bool {
		return !current.backends.StillKnown(login, passwords) || !current.policy.For(login).Any()
	}); err != nil {
		return fmt.Errorf("end the salt-api sessions of changed users: %w", err)
	}
	s.review.settings, s.review.passwords = current, passwords
	return nil
}

// endSessionsLike deletes the sessions that began with the same account and password as login.
func (s *Server) endSessionsLike(ctx context.Context, login *pb.Login) error {
	return s.authority.Sessions().EndLapsed(ctx, func(other *pb.Login) bool {
		return sameUser(other, login) && other.GetPasswordStamp() == login.GetPasswordStamp()
	})
}

// watchSessions reviews the sessions until ctx ends, and so also repeats a review that failed.
func (s *Server) watchSessions(ctx context.Context) {
	for failing := false; flow.Sleep(ctx, reviewEvery); {
		err := s.reviewSessions(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			s.authority.Logger().Error("salt-api cannot review its sessions, and keeps trying", "error", err)
		}
		failing = err != nil
	}
}
