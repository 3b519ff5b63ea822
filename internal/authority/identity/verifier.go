package identity

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

const (
	// ClockSkew is how far an issuer's clock may be ahead of ours.
	ClockSkew = time.Minute
	// maxSources bounds what is kept of identities that have left the policy.
	maxSources = 4096
)

// algorithms are all asymmetric. With any other, whoever knows the keys could sign.
var algorithms = []jose.SignatureAlgorithm{
	jose.RS256, jose.RS384, jose.RS512, jose.PS256, jose.PS384, jose.PS512, jose.ES256, jose.ES384, jose.ES512, jose.EdDSA,
}

// Verifier checks JWTs, and keeps their issuers' keys. It is safe for concurrent use.
type Verifier struct {
	now func() time.Time
	// sources are by the entry without its name and audience, so that a new policy keeps the keys of what it leaves alone.
	sources *lru.Cache[Issuer, keySource]
}

// NewVerifier returns a verifier that knows no keys yet.
func NewVerifier(now func() time.Time) *Verifier {
	sources, _ := lru.New[Issuer, keySource](maxSources) // It fails only for a size below 1.
	return &Verifier{now, sources}
}

// Verify checks that one of the issuers signed a JWT for one of the audiences, and that it is in force.
// With nil audiences, each issuer's own applies, and an issuer that has none is passed over.
//
// A JWT that does not hold gives errkind.Conflict. If an issuer's keys cannot be had, the error is
// errkind.Exhausted, since a frontend or a client would take Unavailable for an outage of the authority.
func (v *Verifier) Verify(ctx context.Context, issuers []Issuer, text string, audiences []string) (*Verified, error) {
	claims, err := peek(text)
	if err != nil {
		return nil, err
	}
	var names []string
	var payload []byte
	var refusal error
	for _, issuer := range issuers {
		if issuer.URL != claims.Issuer {
			continue
		}
		audience, err := audienceOf(claims, issuer, audiences)
		if err != nil {
			refusal = cmp.Or(refusal, err)
			continue
		}
		signed, err := v.verify(ctx, issuer, text, claims, audience)
		switch {
		case err == nil:
			names, payload = append(names, issuer.Name), signed
		case errkind.Of(err) == errkind.Conflict:
			refusal = err
		default:
			// With one identity left out, a later rule might fit in place of the first.
			return nil, err
		}
	}
	if names == nil {
		return nil, cmp.Or(refusal, errkind.Conflict.Errorf("the JWT's issuer %.200q is that of no identity in the policy; add it under identities, spelled just so", claims.Issuer))
	}
	verified, err := NewVerified(names, payload)
	if err != nil {
		return nil, errMalformed
	}
	verified.Issued, verified.Expires = claims.IssuedAt.Time(), claims.Expiry.Time()
	return verified, nil
}

var errMalformed = errkind.Conflict.Errorf("the identity is no well-formed JWT; give just the JWT, which is three parts with dots between them")

// peek returns the claims before their signature is checked, to choose the issuer and to say what is wrong.
// The libraries' own errors are not passed on, since they may quote the JWT.
func peek(text string) (*jwt.Claims, error) {
	if len(text) > token.MaxJWTSize {
		return nil, errkind.Conflict.Errorf("the JWT is longer than %d bytes; have its issuer put fewer claims in it", token.MaxJWTSize)
	}
	parsed, err := jwt.ParseSigned(text, algorithms)
	if wrong, ok := errors.AsType[*jose.ErrUnexpectedSignatureAlgorithm](err); ok {
		return nil, errkind.Conflict.Errorf("the JWT's algorithm is %.20q; have its issuer sign with one of %v", wrong.Got, algorithms)
	}
	var claims jwt.Claims
	if err != nil || parsed.UnsafeClaimsWithoutVerification(&claims) != nil {
		return nil, errMalformed
	}
	return &claims, nil
}

// audienceOf returns the one of a JWT's audiences that is wanted.
func audienceOf(claims *jwt.Claims, issuer Issuer, wanted []string) (string, error) {
	fix := "it must be the value of FLEETPKI_AUDIENCE, which stands for this CA, kind, name and key"
	if wanted == nil {
		if issuer.Audience == "" {
			return "", errkind.Conflict.Errorf("the identity %s has no audience in the policy, so it is for hosts only; give it one", issuer.Name)
		}
		wanted, fix = []string{issuer.Audience}, fmt.Sprintf("the identity %s needs %q", issuer.Name, issuer.Audience)
	}
	if i := slices.IndexFunc(wanted, claims.Audience.Contains); i >= 0 {
		return wanted[i], nil
	}
	return "", errkind.Conflict.Errorf("the JWT's audience is %.100q; %s", strings.Join(claims.Audience, " "), fix)
}

func checkTime(claims *jwt.Claims, now time.Time) error {
	stamp := func(t time.Time) string { return t.UTC().Format(time.RFC3339) }
	if claims.Expiry == nil {
		return errkind.Conflict.Errorf("the JWT has no exp, so it would never expire; have its issuer give it one")
	}
	if !now.Before(claims.Expiry.Time()) {
		return errkind.Conflict.Errorf("the JWT expired at %s, and the authority's clock says %s; get a fresh one, or correct the clock", stamp(claims.Expiry.Time()), stamp(now))
	}
	for _, start := range []time.Time{claims.NotBefore.Time(), claims.IssuedAt.Time()} {
		if start.After(now.Add(ClockSkew)) {
			return errkind.Conflict.Errorf("the JWT is not valid before %s, and the authority's clock says %s; correct the clock that is wrong", stamp(start), stamp(now))
		}
	}
	return nil
}

// verify returns the payload of a JWT that holds under one identity.
func (v *Verifier) verify(ctx context.Context, issuer Issuer, text string, claims *jwt.Claims, audience string) ([]byte, error) {
	now := v.now()
	if err := checkTime(claims, now); err != nil {
		return nil, err
	}
	source, err := v.source(issuer)
	if err != nil {
		return nil, errkind.Conflict.Errorf("the identity %s: %w", issuer.Name, err)
	}
	config := &oidc.Config{ClientID: audience, Now: func() time.Time { return now }}
	for _, algorithm := range algorithms {
		config.SupportedSigningAlgs = append(config.SupportedSigningAlgs, string(algorithm))
	}
	check := &signatureCheck{source: source}
	_, err = oidc.NewVerifier(issuer.URL, check, config).Verify(ctx, text)
	switch {
	case errors.Is(check.err, errWrongSigner):
		return nil, errkind.Conflict.Errorf("the JWT's signature is by no key of the identity %s; check who signed it, and the identity's issuer and jwks", issuer.Name)
	case check.err != nil:
		return nil, errkind.Exhausted.Errorf("the authority cannot get the keys of the identity %s just now (%w); try again later", issuer.Name, check.err)
	case err != nil:
		return nil, errMalformed
	}
	return check.payload, nil
}

func (v *Verifier) source(issuer Issuer) (keySource, error) {
	issuer.Name, issuer.Audience = "", ""
	if source, ok := v.sources.Get(issuer); ok {
		return source, nil
	}
	source, err := newKeySource(issuer, v.now)
	if err != nil {
		return nil, err
	}
	if earlier, ok, _ := v.sources.PeekOrAdd(issuer, source); ok {
		return earlier, nil
	}
	return source, nil
}

// signatureCheck is the oidc.KeySet for one JWT. It keeps the outcome, of which the library passes on only the text.
type signatureCheck struct {
	source  keySource
	payload []byte
	err     error
}

func (c *signatureCheck) VerifySignature(ctx context.Context, text string) ([]byte, error) {
	signed, err := jose.ParseSignedCompact(text, algorithms)
	if err != nil {
		return nil, err
	}
	c.payload, c.err = c.source.verify(ctx, signed)
	return c.payload, c.err
}
