// Package hook receives salt-api's webhooks, from users with a token and from
// services that share a secret with one path.
package hook

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	// minSecretSize resists guessing, since wrong secrets are not throttled.
	minSecretSize = 16
)

// Config is the hooks section of the auth file, by the path after /hook/.
// A path that it does not cover is closed to everyone.
type Config map[string]Path

// Path says who may fire a hook.
type Path struct {
	// SecretFile holds a secret that opens exactly this path without a token.
	SecretFile string `yaml:"secret_file"`
	// Users are the only ones whose tokens open this path and those
	// below it. Each is NAME or GROUP%, with EAUTH: in front to mean one backend.
	Users []string `yaml:"users"`
}

// Hooks is safe for concurrent use.
type Hooks struct {
	secrets map[string][]byte
	users   map[string][]string
}

// New checks the configuration and reads its secrets.
func New(config Config, baseDir string) (*Hooks, error) {
	h := &Hooks{secrets: map[string][]byte{}, users: map[string][]string{}}
	for _, name := range slices.Sorted(maps.Keys(config)) {
		if err := h.add(name, config[name], baseDir); err != nil {
			return nil, errkind.Invalid.Errorf("hooks: %q: %w", name, err)
		}
	}
	return h, nil
}

func (h *Hooks) add(name string, entry Path, baseDir string) error {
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
		h.secrets[path], err = readSecret(baseDir, entry.SecretFile)
	}
	return err
}

func readSecret(baseDir, file string) ([]byte, error) {
	if !filepath.IsAbs(file) {
		file = filepath.Join(baseDir, file)
	}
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
