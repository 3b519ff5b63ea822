package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

const (
	// resendInterval is how often a waiting request is sent again, for the authority to decide
	// on it afresh. A JWT is shown for as long, which is well within the life of any.
	resendInterval = 10 * time.Second
	// firstAttempts is how often a command that has never worked is run. It is more likely wrong than its issuer away.
	firstAttempts = 3
)

// shownIdentity is the host's latest JWT. It stays in memory.
type shownIdentity struct {
	jwt  string
	made time.Time
}

// identity returns a JWT that is good for the claim alone, and fresh enough to be sent.
func (s *server) identity(ctx context.Context, claim token.Claim) (string, error) {
	for attempt := 1; time.Since(s.shownIdentity.made) >= resendInterval; attempt++ {
		command := token.IdentityCommand{Line: s.IdentityCommand, Limit: s.callLimit()}
		jwt, err := command.Run(ctx, claim.Audience(s.Root))
		if err == nil {
			s.shownIdentity = shownIdentity{jwt, time.Now()}
		} else if !errors.Is(err, token.ErrCommandFailed) || s.shownIdentity.jwt == "" && attempt == firstAttempts {
			return "", err
		} else if err := s.wait(ctx, "a JWT, as "+err.Error(), 0); err != nil {
			return "", err
		}
	}
	return s.shownIdentity.jwt, nil
}

// awaited completes "Waiting for ..." for a host that an admin can admit with a command, if that is known.
func (s *server) awaited(command string) string {
	if s.IdentityCommand == "" {
		return "an admin to run: " + command
	}
	words := display.EndingIn(s.Name, "fleetpki", "policy", "explain")
	text := fmt.Sprintf("a rule of the policy to fit (`%s` says why none does)", display.Shell(words...))
	if command != "" {
		text += ", or for an admin to run: " + command
	}
	return text
}
