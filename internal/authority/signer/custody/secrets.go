package custody

import (
	"errors"
	"fmt"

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
func newPassphrase(given string) (string, error) {
	if given == "" {
		return "", nil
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
