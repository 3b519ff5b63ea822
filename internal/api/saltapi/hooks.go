package saltapi

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	githubHeader = "X-Hub-Signature-256"
	gitlabHeader = "X-Gitlab-Token"
	// minSecretSize resists guessing, since wrong secrets are not throttled.
	minSecretSize = 16
)

// receiveHook fires a webhook as an event. It decodes the body only once the sender is known. With an upstream it
// publishes only what reached that master's bus, so that a sender who retries after an error is not shown twice.
func (x *exchange) receiveHook() error {
	path, err := upstream.HookPath(x.rest)
	if err != nil {
		return err
	}
	sender, err := x.hooks.authorize(x.request.Header, path, x.body, x.sessionUser)
	if err != nil {
		return err
	}
	post, err := lowstate.Decode(x.request.Header.Get("Content-Type"), x.body, x.account)
	if err != nil {
		return err
	}
	header, shown := http.Header{}, object{}
	for name, values := range x.request.Header {
		if !isSecret(name) {
			header[name], shown[name] = values, strings.Join(values, ", ")
		}
	}
	shown["Remote-Addr"] = x.source()
	if x.upstream != nil {
		header.Set("X-Forwarded-For", x.source())
		if err := x.upstream.Hook(x.context(), path, header, x.body); err != nil {
			return err
		}
	}
	if post == nil {
		post = object{}
	}
	x.server.hub.publish(event{Tag: upstream.HookTag + path, Owner: sender, Data: object{"body": string(x.body), "post": post, "headers": shown}})
	return x.reply(http.StatusOK, object{"success": true})
}

// authorize lets a hook pass if it proves its path's secret, or else if its session is that of a listed user.
// It returns that user, or nil for a signed hook.
func (h *hooks) authorize(header http.Header, path string, body []byte, session func() (user, error)) (*pb.Login, error) {
	if secret := h.secrets[path]; secret != nil && header.Get(githubHeader)+header.Get(gitlabHeader) != "" {
		if !provesSecret(header, body, secret) {
			return nil, errkind.Unauthenticated.Errorf("the hook's signature does not hold; give the sender the secret in this path's secret_file")
		}
		return nil, nil
	}
	u, err := session()
	if err != nil {
		return nil, err
	}
	if !isListed(u.login, h.usersOf(path)) {
		return nil, errkind.Forbidden.Errorf("%q is not among the users of this hook; an administrator lists them under `hooks` in the auth file", u.login.GetName())
	}
	return u.login, nil
}

func provesSecret(header http.Header, body, secret []byte) bool {
	if signature := header.Get(githubHeader); signature != "" {
		mac := hmac.New(sha256.New, secret)
		mac.Write(body)
		return hmac.Equal([]byte(strings.ToLower(signature)), []byte("sha256="+hex.EncodeToString(mac.Sum(nil))))
	}
	// Digests are compared so that the time does not tell the secret's length either.
	sent, want := sha256.Sum256([]byte(header.Get(gitlabHeader))), sha256.Sum256(secret)
	return hmac.Equal(sent[:], want[:])
}

// usersOf returns the nearest list at or above a path, since reactors match tags by pattern.
func (h *hooks) usersOf(path string) []string {
	for {
		if users, listed := h.users[path]; listed || path == "" {
			return users
		}
		path = path[:strings.LastIndex(path, "/")]
	}
}

func isListed(login *pb.Login, entries []string) bool {
	return slices.ContainsFunc(entries, func(entry string) bool {
		if eauth, rest, qualified := strings.Cut(entry, ":"); qualified {
			if eauth != login.GetEauth() {
				return false
			}
			entry = rest
		}
		if group, isGroup := strings.CutSuffix(entry, "%"); isGroup {
			return slices.Contains(login.GetGroups(), group)
		}
		return entry == login.GetName()
	})
}

// hookConfig is the hooks section of the auth file, by the path after /hook/.
// A path that it does not cover is closed to everyone.
type hookConfig map[string]hookEntry

// hookEntry says who may fire a hook.
type hookEntry struct {
	// SecretFile holds a secret that opens exactly this path without a session.
	SecretFile string `yaml:"secret_file"`
	// Users are the only ones whose sessions open this path and those
	// below it. Each is NAME or GROUP%, with EAUTH: in front to mean one backend.
	Users []string `yaml:"users"`
}

// hooks holds, by path, who may fire a webhook. It never changes once it is made.
type hooks struct {
	secrets map[string][]byte
	users   map[string][]string
}

// newHooks checks the configuration and reads its secrets.
func newHooks(config hookConfig, baseDir string) (*hooks, error) {
	h := &hooks{secrets: map[string][]byte{}, users: map[string][]string{}}
	for _, name := range slices.Sorted(maps.Keys(config)) {
		if err := h.add(name, config[name], baseDir); err != nil {
			return nil, errkind.Invalid.Errorf("hooks: %q: %w", name, err)
		}
	}
	return h, nil
}

func (h *hooks) add(name string, entry hookEntry, baseDir string) error {
	path, err := upstream.HookPath(name)
	switch {
	case err != nil:
		return err
	case strings.HasPrefix(name+"/", "/hook/"):
		return errors.New("give only the part of the path after /hook/")
	case h.secrets[path] != nil || h.users[path] != nil:
		return errors.New("another entry names the same path; join the two")
	case entry.SecretFile == "" && entry.Users == nil:
		return errors.New("give it a secret_file, a list of users, or both")
	}
	if entry.Users != nil {
		h.users[path] = entry.Users
	}
	if entry.SecretFile != "" {
		h.secrets[path], err = readSecret(textfile.Resolve(baseDir, entry.SecretFile))
	}
	return err
}

func readSecret(file string) ([]byte, error) {
	secret, err := textfile.ReadSecret(file)
	if err == nil {
		secret, err = textfile.NewSecret(secret)
	}
	if err != nil {
		return nil, fmt.Errorf("secret_file: %w", err)
	}
	if len(secret) < minSecretSize {
		return nil, fmt.Errorf("%s must hold one line of at least %d characters; make one with `openssl rand -hex 32`", file, minSecretSize)
	}
	return []byte(secret), nil
}
