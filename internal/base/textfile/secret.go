package textfile

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const maxSecretSize = 4096

// ReadSecret returns the one line of a file that is not blank. The white space
// around it is no part of the secret, but is left on for [Spellings]; a secret
// that is being set goes through [NewSecret].
func ReadSecret(path string) (string, error) {
	data, err := ReadBytes(path, maxSecretSize)
	if err != nil {
		return "", err
	}
	return onlyLine(path, data)
}

// ReadSecretFrom is ReadSecret for a stream, which errors call name.
func ReadSecretFrom(from io.Reader, name string) (string, error) {
	data, err := readAll(from, name, maxSecretSize)
	if err != nil {
		return "", err
	}
	return onlyLine(name, data)
}

func onlyLine(name string, data []byte) (string, error) {
	text := string(Normalize(data))
	lines := slices.DeleteFunc(strings.Split(text, "\n"), func(line string) bool { return Trim(line) == "" })
	switch {
	case len(lines) == 1:
		return lines[0], nil
	case strings.Contains(text, "\x00"):
		return "", errkind.WithFix(fixEncoding, "%q is binary, or UTF-16 without a byte order mark", name)
	}
	return "", errkind.WithFix("put the secret alone on one line", "%q has %d lines of text", name, len(lines))
}

// NewSecret returns a secret without the white space around it. It refuses one
// that its owner could not type again.
func NewSecret(given string) (string, error) {
	secret := Trim(given)
	if secret == "" {
		return "", errors.New("the secret is blank")
	}
	if err := checkVisible(secret); err != nil {
		return "", fmt.Errorf("the secret %w", err)
	}
	return secret, nil
}

// Spellings returns what to try for a secret that was set before: first as it
// was given, because OpenSSL and other programs count the spaces around a secret,
// and then without those, if it has any.
func Spellings(given string) []string {
	if secret := Trim(given); secret != given && secret != "" {
		return []string{given, secret}
	}
	return []string{given}
}

// TrySecret calls use with each of the [Spellings] until one succeeds, and returns the last result.
func TrySecret[T any](given string, use func(secret string) (T, error)) (result T, err error) {
	for _, secret := range Spellings(given) {
		if result, err = use(secret); err == nil {
			break
		}
	}
	return result, err
}
