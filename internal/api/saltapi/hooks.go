package saltapi

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	githubHeader = "X-Hub-Signature-256"
	gitlabHeader = "X-Gitlab-Token"
	// GitLab signs as the Standard Webhooks specification says, with a token that has this prefix.
	signatureHeader, deliveryHeader, timestampHeader = "Webhook-Signature", "Webhook-Id", "Webhook-Timestamp"
	signingPrefix                                    = "whsec_"
	// maxHookAge is how far the signed time of a hook may be from ours.
	maxHookAge = 5 * time.Minute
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
	sender, err := x.hooks.authorize(x.request.Header, path, x.body, time.Now(), x.sessionUser)
	if err != nil {
		return err
	}
	post, err := lowstate.Decode(x.request.Header.Get("Content-Type"), x.body, x.account)
	if err != nil {
		return err
	}
	fire := func() error { return x.fireHook(path, sender, post) }
	if sender == nil && isSigned(x.request.Header, x.hooks.secrets[path]) {
		err = x.server.deliveries.once(path+" "+x.request.Header.Get(deliveryHeader), time.Now(), fire)
	} else {
		err = fire()
	}
	if err != nil {
		return err
	}
	return x.reply(http.StatusOK, object{"success": true})
}

func (x *exchange) fireHook(path string, sender *pb.Login, post lowstate.Value) error {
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
	return nil
}

// deliveries remembers the ids of signed hooks for as long as their signatures are good.
type deliveries struct {
	mu    sync.Mutex
	known map[string]*delivery
}

type delivery struct {
	lastSeen time.Time
	fired    bool
}

// once calls fire, unless an earlier hook with this id has been fired or may have been.
func (d *deliveries) once(id string, now time.Time, fire func() error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	maps.DeleteFunc(d.known, func(_ string, old *delivery) bool { return now.Sub(old.lastSeen) > 2*maxHookAge })
	if earlier := d.known[id]; earlier != nil {
		if earlier.lastSeen = now; earlier.fired {
			return nil
		}
		return errkind.Conflict.Errorf("a hook with this webhook-id is under way, or may have reached a master; see /jobs for its reaction")
	}
	if d.known == nil {
		d.known = map[string]*delivery{}
	}
	this := &delivery{lastSeen: now}
	d.known[id] = this
	err := func() error {
		d.mu.Unlock()
		defer d.mu.Lock() // After a panic too, since the deferred Unlock would else end the process.
		return fire()
	}()
	if this.fired = err == nil; errors.Is(err, upstream.ErrNothingRan) {
		delete(d.known, id)
	}
	return err
}

// authorize lets a hook pass if it proves its path's secret, or else if its session is that of a listed user.
// It returns that user, or nil for a signed hook.
func (h *hooks) authorize(header http.Header, path string, body []byte, now time.Time, session func() (user, error)) (*pb.Login, error) {
	if isSigned(header, h.secrets[path]) {
		return nil, checkSigned(header, body, h.secrets[path], now)
	}
	if secret := h.secrets[path]; secret != nil && header.Get(githubHeader)+header.Get(gitlabHeader)+header.Get(signatureHeader) != "" {
		if !provesSecret(header, body, secret) {
			return nil, errkind.Unauthenticated.Errorf("the hook's signature does not hold; give the sender the secret in this path's secret_file, or put GitLab's signing token there")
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

// signingKey returns the key in one of GitLab's signing tokens, or nil if the secret is none.
func signingKey(secret []byte) []byte {
	encoded, isToken := strings.CutPrefix(string(secret), signingPrefix)
	key, err := base64.StdEncoding.DecodeString(encoded)
	if !isToken || err != nil || len(key) < minSecretSize {
		return nil
	}
	return key
}

// isSigned reports whether a hook is to be judged by GitLab's signature. GitLab sends an older secret token beside it.
func isSigned(header http.Header, secret []byte) bool {
	return header.Get(signatureHeader) != "" && signingKey(secret) != nil
}

func checkSigned(header http.Header, body, secret []byte, now time.Time) error {
	id, timestamp := header.Get(deliveryHeader), header.Get(timestampHeader)
	mac := hmac.New(sha256.New, signingKey(secret))
	mac.Write([]byte(id + "." + timestamp + "."))
	mac.Write(body)
	want := []byte("v1," + base64.StdEncoding.EncodeToString(mac.Sum(nil)))
	signatures := strings.Fields(strings.Join(header.Values(signatureHeader), " "))
	if id == "" || !slices.ContainsFunc(signatures, func(sent string) bool { return hmac.Equal([]byte(sent), want) }) {
		return errkind.Unauthenticated.Errorf("the hook's signature does not hold; put the sender's signing token into this path's secret_file")
	}
	sent, err := strconv.ParseInt(timestamp, 10, 64)
	if err != nil || now.Sub(time.Unix(sent, 0)).Abs() > maxHookAge {
		return errkind.Unauthenticated.Errorf("the hook's signed time is more than %.0f minutes from ours; set both clocks right, and send it again", maxHookAge.Minutes())
	}
	return nil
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
