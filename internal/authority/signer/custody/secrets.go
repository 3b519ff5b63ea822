package custody

import (
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// The variables that the commands read secrets from.
const (
	PassphraseVariable = "FLEETPKI_KEY_PASSPHRASE" //nolint:gosec // Only its name.
	PINVariable        = "FLEETPKI_KMS_PIN"
)

// Secrets is what the operator gave to unlock keys. Nil gives nothing.
type Secrets struct {
	// Token is where new keys go. For keys that exist, it overrides the remembered one.
	Token           *TokenURI
	PIN, Passphrase string
	// Ask, if set, prompts for a secret that is needed and was not given. The answer is kept.
	Ask func(prompt string) (string, error)
}

func orNone(s *Secrets) *Secrets {
	if s == nil {
		return &Secrets{}
	}
	return s
}

func (s *Secrets) obtain(secret *string, prompt string, missing error) (_ string, err error) {
	if *secret == "" && s.Ask != nil {
		if *secret, err = s.Ask(prompt); err != nil {
			return "", err
		}
	}
	if *secret == "" {
		return "", missing
	}
	return *secret, nil
}

func (s *Secrets) passphrase() (string, error) {
	return s.obtain(&s.Passphrase, "Key passphrase", errors.New("a passphrase is needed; give it with --key-passphrase-file or "+PassphraseVariable))
}

// newPassphrase returns what to encrypt keys under, which is empty for no encryption.
// It takes the results of a prompt.
func newPassphrase(given string, err error) (string, error) {
	if given == "" || err != nil {
		return "", err
	}
	passphrase, err := textfile.NewSecret(given)
	if err != nil {
		return "", fmt.Errorf("the new key passphrase: %w", err)
	}
	return passphrase, nil
}

// pin prefers what was given for this run to the file that token remembers.
func (s *Secrets) pin(token *TokenURI) (string, error) {
	switch {
	case s.Token != nil && s.Token.pinValue != "":
		return s.Token.pinValue, nil
	case s.Token != nil && s.Token.pinSource != "":
		return readPIN(s.Token.pinSource)
	case s.PIN == "" && token.pinSource != "":
		return readPIN(token.pinSource)
	}
	return s.obtain(&s.PIN, "Token PIN", errors.New("the token's PIN is needed, and is never stored; set "+PINVariable+", or pass --kms with pin-source=FILE"))
}

func readPIN(path string) (string, error) {
	pin, err := textfile.ReadSecret(path)
	if err != nil {
		return "", fmt.Errorf("the token's pin-source: %w", err)
	}
	return pin, nil
}

const scheme = "pkcs11:"

var (
	// selectors each name a PKCS#11 token, best first. The library takes only one.
	selectors = []string{"serial", "token", "slot-id"}
	// descriptions come with the URIs that p11tool prints.
	descriptions = []string{"model", "manufacturer", "library-description", "library-manufacturer", "library-version", "slot-description", "slot-manufacturer"}
	settings     = []string{"module-path", "max-sessions", "pin-source", "pin-value"}
)

// TokenURI names a PKCS#11 token, as in RFC 7512.
type TokenURI struct {
	location            []string
	pinSource, pinValue string
}

// IsURI reports whether text is meant as a PKCS#11 URI.
func IsURI(text string) bool { return strings.HasPrefix(strings.ToLower(text), scheme) }

// ParseTokenURI takes any attribute in the path or in the query. Its errors
// quote nothing, since any part of a mistyped URI may be the PIN.
func ParseTokenURI(text string) (*TokenURI, error) {
	values, err := parseAttributes(strings.TrimSpace(text))
	if err != nil {
		return nil, err
	}
	selector := slices.IndexFunc(selectors, func(name string) bool { return values[name] != "" })
	if selector < 0 {
		return nil, errors.New("the URI names no token; add token=LABEL, serial=NUMBER or slot-id=NUMBER")
	}
	if source, isURL := strings.CutPrefix(values["pin-source"], "file:"); isURL {
		values["pin-source"] = strings.TrimPrefix(source, "//")
	}
	// The URI is remembered for commands that run from other directories.
	for _, name := range []string{"pin-source", "module-path"} {
		path := values[name]
		if onLibraryPath := name == "module-path" && filepath.Base(path) == path; path == "" || onLibraryPath {
			continue
		}
		if values[name], err = filepath.Abs(path); err != nil {
			return nil, err
		}
	}
	u := &TokenURI{pinSource: values["pin-source"], pinValue: values["pin-value"]}
	for _, name := range []string{selectors[selector], "module-path", "max-sessions"} {
		if values[name] != "" {
			u.location = append(u.location, attribute(name, values[name]))
		}
	}
	return u, nil
}

func parseAttributes(text string) (map[string]string, error) {
	if !IsURI(text) {
		return nil, errors.New("write a PKCS#11 URI, such as pkcs11:token=LABEL?module-path=MODULE.so&pin-source=FILE")
	}
	values, known := map[string]string{}, slices.Concat(selectors, settings)
	for i, field := range strings.FieldsFunc(text[len(scheme):], func(r rune) bool { return strings.ContainsRune(";?&", r) }) {
		name, escaped, found := strings.Cut(field, "=")
		name = strings.ToLower(name)
		if !found || !slices.Contains(known, name) && !slices.Contains(descriptions, name) {
			return nil, fmt.Errorf("attribute %d of the URI is not one of %s; in a value, write ; ? & as %%3B %%3F %%26", i+1, strings.Join(known, ", "))
		}
		if _, repeated := values[name]; repeated {
			return nil, fmt.Errorf("the URI has %s twice; keep one", name)
		}
		if strings.Contains(strings.ToLower(escaped), "pin-value") {
			return nil, errors.New("the URI lacks a ? or & before pin-value")
		}
		value, err := url.PathUnescape(escaped)
		if err != nil {
			return nil, fmt.Errorf("the URI's %s has a stray %%; write it as %%25", name)
		}
		values[name] = value
	}
	return values, nil
}

func attribute(name, value string) string {
	return name + "=" + strings.NewReplacer("+", "%20", "%2F", "/").Replace(url.QueryEscape(value))
}

// HoldsPIN reports whether the URI was given with a pin-value.
func (u *TokenURI) HoldsPIN() bool { return u.pinValue != "" }

// String never includes the PIN.
func (u *TokenURI) String() string {
	if u.pinSource == "" {
		return u.address()
	}
	return u.address() + "?" + attribute("pin-source", u.pinSource)
}

func (u *TokenURI) address() string { return scheme + strings.Join(u.location, ";") }
