package token

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/subprocess"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

var (
	wholeJWT = regexp.MustCompile(`\A[\w-]+\.[\w-]+\.[\w-]*\z`)
	// strayJWT matches a JWT, or the start of one, in a command's complaints.
	strayJWT = regexp.MustCompile(`\bey[\w.-]{20,}`)
)

// ErrCommandFailed means that an identity command ended in failure or took too long, as it does when its issuer is away.
var ErrCommandFailed = errors.New("the identity command failed")

// IdentityCommand is an operator's shell command that prints a JWT for the audience in FLEETPKI_AUDIENCE.
type IdentityCommand struct {
	Line string
	// Limit is how long it may take.
	Limit time.Duration
	// Interactive lets it talk to the user, as one does that signs a person in.
	Interactive bool
}

// Run returns a fresh JWT. Its errors never quote what the command printed as one.
func (c IdentityCommand) Run(ctx context.Context, audience string) (string, error) {
	// In UTF-16, as PowerShell may print it, a JWT has twice its size.
	output, complaints, err := subprocess.Shell{
		Line: c.Line, Env: []string{"FLEETPKI_AUDIENCE=" + audience}, Limit: c.Limit, MaxOutput: 3 * MaxJWTSize, Interactive: c.Interactive,
	}.Run(ctx)
	jwt := strings.TrimSpace(string(textfile.Normalize(output)))
	switch {
	case ctx.Err() != nil:
		return "", ctx.Err()
	case errors.Is(err, subprocess.ErrTooMuch), len(jwt) > MaxJWTSize:
		return "", fmt.Errorf("the identity command printed more than the %d bytes that a JWT may have; have it print the JWT alone", MaxJWTSize)
	case err != nil && complaints != "":
		return "", fmt.Errorf("%w (%w): %s", ErrCommandFailed, err, display.Text(fmt.Sprintf("%.500s", strayJWT.ReplaceAllString(complaints, "[a JWT]"))))
	case err != nil:
		return "", fmt.Errorf("%w (%w); to see why, run it by hand with FLEETPKI_AUDIENCE set", ErrCommandFailed, err)
	case !wholeJWT.MatchString(jwt):
		return "", fmt.Errorf("the identity command printed %d bytes that are no JWT; have it print the JWT alone, without quotes or JSON around it", len(jwt))
	}
	return jwt, nil
}
