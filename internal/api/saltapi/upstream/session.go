package upstream

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	loginTimeout = 30 * time.Second
	// refusalPause keeps a wrong password from being tried once for every call.
	refusalPause = 5 * time.Second
)

type account struct{ eauth, name, passwordFile string }

// password reads the file each time, so that it can be changed without a restart.
func (a account) password() (string, error) {
	password, err := textfile.ReadSecret(a.passwordFile)
	if err != nil {
		cause, _ := errkind.CauseAndFix(err)
		return "", errkind.WithFix("put the password alone, on one line, into the file that password_file names", "password_file: %s", cause)
	}
	return password, nil
}

type session struct {
	token string
	// password is the one that it was opened with.
	password string
	renewAt  time.Time
}

// currentSession returns the cached session, or logs in and says so.
func (s *server) currentSession(ctx context.Context) (current *session, fresh bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	select {
	case s.loginTurn <- struct{}{}:
		defer func() { <-s.loginTurn }()
	case <-ctx.Done():
		return nil, false, fmt.Errorf("waiting to log in at %s: %w", s.url, ctx.Err())
	}
	if cached := s.session.Load(); cached != nil && time.Now().Before(cached.renewAt) {
		return cached, false, nil
	}
	if time.Since(s.refusedAt) < refusalPause {
		return nil, false, errkind.Unavailable.Wrap(statusError{s.url, http.StatusUnauthorized})
	}
	if current, err = s.login(ctx); err != nil {
		s.failedAt.Store(new(time.Now()))
		if hasStatus(err, http.StatusUnauthorized) {
			s.refusedAt = time.Now()
		}
		return nil, false, errkind.Unavailable.Wrap(err)
	}
	s.session.Store(current)
	return current, true, nil
}

func (s *server) login(ctx context.Context) (*session, error) {
	password, err := s.account.password()
	if err != nil {
		return nil, err
	}
	body, err := textfile.TrySecret(password, func(password string) (io.ReadCloser, error) {
		credentials, err := json.Marshal(map[string]string{"eauth": s.account.eauth, "username": s.account.name, "password": password})
		if err != nil {
			return nil, err
		}
		return s.exchange(ctx, request{method: http.MethodPost, path: "/login", body: credentials}, "")
	})
	if err != nil {
		return nil, err
	}
	reply, err := s.readReply(body, "")
	if err != nil {
		return nil, err
	}
	granted := firstOf(reply, "return")
	token, _ := granted["token"].(string)
	if token == "" {
		return nil, s.oddReply()
	}
	// Both times are the master's, so its clock need not agree with ours.
	life := seconds(number(granted["expire"]) - number(granted["start"]))
	return &session{token, password, time.Now().Add(life / 2)}, nil
}

func number(value lowstate.Value) float64 {
	text, _ := value.(json.Number)
	parsed, _ := text.Float64()
	return parsed
}
