package events

import (
	"regexp"
	"strings"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
)

const redacted = "REDACTED"

var (
	secretName = regexp.MustCompile(`(?i)^(?:priv|tok|aes|x-hub-signature.*)$|` +
		`(?:token|password|passwd|passphrase|secret|authorization|cookie|(?:private|secret|api)[-_]?key)$`)
	privateKey = regexp.MustCompile(`(?s)-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:-----END [A-Z ]*-----|$)`)
	keyword    = regexp.MustCompile(`^([\w-]+)=`)
)

// IsSecret reports whether a field or header of this name holds a credential.
func IsSecret(name string) bool { return secretName.MatchString(name) }

// withoutSecrets returns a copy of an event's data that is safe to show.
func withoutSecrets(data map[string]lowstate.Value) map[string]lowstate.Value {
	var all, post stripper
	clean := all.object(data)
	// A hook's raw body repeats whatever was taken out of its decoded one.
	if post.value(data["post"]); post.found && clean["body"] != nil {
		clean["body"] = redacted
	}
	// These runners take tokens by position, where no name gives them away.
	if function, _ := data["fun"].(string); strings.HasPrefix(function, "runner.auth.") {
		delete(clean, "fun_args")
	}
	return clean
}

type stripper struct{ found bool }

func (s *stripper) object(object map[string]lowstate.Value) map[string]lowstate.Value {
	clean := make(map[string]lowstate.Value, len(object)+1)
	for name, value := range object {
		if IsSecret(name) {
			s.found = true
		} else {
			clean[name] = s.value(value)
		}
	}
	return clean
}

func (s *stripper) value(value lowstate.Value) lowstate.Value {
	switch value := value.(type) {
	case map[string]lowstate.Value:
		return s.object(value)
	case []lowstate.Value:
		clean := make([]lowstate.Value, len(value))
		for i, item := range value {
			clean[i] = s.value(item)
		}
		return clean
	case string:
		return s.text(value)
	}
	return value
}

func (s *stripper) text(text string) string {
	clean := text
	if strings.Contains(text, "PRIVATE KEY") {
		clean = privateKey.ReplaceAllLiteralString(text, redacted)
	}
	if word := keyword.FindStringSubmatch(text); word != nil && IsSecret(word[1]) {
		clean = word[0] + redacted
	}
	s.found = s.found || clean != text
	return clean
}
