package hook

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"net"
	"net/http"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/events"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	githubHeader = "X-Hub-Signature-256"
	gitlabHeader = "X-Gitlab-Token"
)

// Receive fires the hook at path, the part after /hook, if it is signed or else if
// login names a user who may. Only then is the body decoded. With an upstream it publishes
// only what reached that bus, so that a sender who retries after an error is not shown twice.
func (h *Hooks) Receive(r *http.Request, path string, body []byte, decode func() (lowstate.Value, error),
	login func() (*pb.Login, error), hub *events.Hub, up *upstream.Client,
) error {
	path, err := upstream.HookPath(path)
	if err != nil {
		return err
	}
	sender, err := h.admit(r.Header, path, body, login)
	if err != nil {
		return err
	}
	post, err := decode()
	if err != nil {
		return err
	}
	source, _, _ := net.SplitHostPort(r.RemoteAddr)
	header, shown := http.Header{}, map[string]lowstate.Value{}
	for name, values := range r.Header {
		if !events.IsSecret(name) {
			header[name], shown[name] = values, strings.Join(values, ", ")
		}
	}
	shown["Remote-Addr"] = source
	if up != nil {
		header.Set("X-Forwarded-For", source)
		if err := up.Hook(r.Context(), path, header, body); err != nil {
			return err
		}
	}
	if post == nil {
		post = map[string]lowstate.Value{}
	}
	hub.Publish(events.Event{
		Tag: upstream.HookTag + path, Owner: sender,
		Data: map[string]lowstate.Value{"body": string(body), "post": post, "headers": shown},
	})
	return nil
}

// admit returns the user who sent a hook, or nil for a signed one.
func (h *Hooks) admit(header http.Header, path string, body []byte, login func() (*pb.Login, error)) (*pb.Login, error) {
	if secret := h.secrets[path]; secret != nil && header.Get(githubHeader)+header.Get(gitlabHeader) != "" {
		if !provesSecret(header, body, secret) {
			return nil, errkind.Unauthenticated.Errorf("the hook's signature does not hold; give the sender the secret in this path's secret_file")
		}
		return nil, nil
	}
	user, err := login()
	if err != nil {
		return nil, err
	}
	if !isListed(user, h.usersOf(path)) {
		return nil, errkind.Forbidden.Errorf("%q is not among the users of this hook; an administrator lists them under `hooks` in the auth file", user.GetName())
	}
	return user, nil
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
func (h *Hooks) usersOf(path string) []string {
	for {
		if users, listed := h.users[path]; listed || path == "" {
			return users
		}
		path = path[:strings.LastIndex(path, "/")]
	}
}

func isListed(user *pb.Login, entries []string) bool {
	return slices.ContainsFunc(entries, func(entry string) bool {
		if eauth, rest, qualified := strings.Cut(entry, ":"); qualified {
			if eauth != user.GetEauth() {
				return false
			}
			entry = rest
		}
		if group, isGroup := strings.CutSuffix(entry, "%"); isGroup {
			return slices.Contains(user.GetGroups(), group)
		}
		return entry == user.GetName()
	})
}
