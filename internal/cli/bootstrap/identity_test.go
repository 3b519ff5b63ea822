//go:build unix

package bootstrap

import (
	"context"
	"encoding/pem"
	"fmt"
	"path/filepath"
	"regexp"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func withIdentity(t *testing.T, a *fleettest.Authority, lab *fleettest.Issuer, claims fleettest.Claims) Options {
	t.Helper()
	o := withToken(t, a, a.PuppetAddress)
	o.Token, o.IdentityCommand = nil, lab.Command(claims)
	return o
}

func admitWeb(a *fleettest.Authority, lab *fleettest.Issuer, more string) {
	a.UsePolicy(fmt.Sprintf("{identities: {lab: {issuer: %q}}, rules: [{name: web, identity: lab, claims: {sub: web}, names: ['web*'], %s}]}", lab.URL, more))
}

var (
	asWeb     = fleettest.Claims{"sub": "web"}
	bothKinds = map[string]func(context.Context, Options) (Result, error){
		"salt":   Salt,
		"puppet": func(ctx context.Context, o Options) (Result, error) { return Puppet(ctx, PuppetOptions{Options: o}) },
	}
)

func TestAnIdentityEnrolsOrSaysWhyNot(t *testing.T) {
	t.Parallel()
	for kind, enrol := range bothKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			a, lab := fleettest.StartAuthority(t), fleettest.ServeIssuer(t)
			admitWeb(a, lab, "")
			o := withIdentity(t, a, lab, asWeb)
			for command, reason := range map[string]string{
				"FLEETPKI_AUDIENCE=other; " + o.IdentityCommand:       `audience is "other"`,
				lab.Command(fleettest.Claims{"sub": "web", "exp": 1}): "expired",
				"echo no credentials >&2; exit 4":                     "(exit status 4): no credentials",
			} {
				wrong := o
				wrong.IdentityCommand = command
				_, err := enrol(t.Context(), wrong)
				require.ErrorContains(t, err, reason)
				assert.NotContains(t, err.Error(), "timed out")
			}
			o.IdentityCommand = fmt.Sprintf("if mkdir %q; then exit 1; fi; %s", filepath.Join(t.TempDir(), "failed once"), o.IdentityCommand)
			first, err := enrol(t.Context(), o)
			require.NoError(t, err)
			again, err := enrol(t.Context(), o)
			require.NoError(t, err)
			assert.Equal(t, first.Fingerprint, again.Fingerprint)
			assert.Empty(t, again.Written)
		})
	}
}

func TestAHostWaitsOutItsIssuersOutage(t *testing.T) {
	t.Parallel()
	for kind, enrol := range bothKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			var ahead atomic.Int64
			a := fleettest.StartAuthority(t, func(o *authority.Options) {
				o.Now = func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) }
			})
			lab := fleettest.ServeIssuer(t)
			admitWeb(a, lab, "")
			lab.Down.Store(true)
			o := withIdentity(t, a, lab, asWeb)
			o.Timeout = time.Nanosecond
			_, err := enrol(t.Context(), o)
			require.ErrorContains(t, err, "timed out")
			require.ErrorContains(t, err, "cannot get the keys of the identity lab")

			lab.Down.Store(false)
			ahead.Store(int64(time.Minute))
			_, err = enrol(t.Context(), o)
			require.NoError(t, err)
		})
	}
}

func TestAWaitingRequestLeavesItsFingerprintButNoJWT(t *testing.T) {
	t.Parallel()
	a, lab := fleettest.StartAuthority(t), fleettest.ServeIssuer(t)
	admitWeb(a, lab, "")
	o := PuppetOptions{Options: withIdentity(t, a, lab, fleettest.Claims{"sub": "db"})}
	o.Timeout = time.Nanosecond
	var fingerprints []string
	for range 2 {
		_, err := Puppet(t.Context(), o)
		require.ErrorContains(t, err, "fleetpki policy explain web1")
		fingerprints = append(fingerprints, regexp.MustCompile(`--fingerprint (\S+)`).FindStringSubmatch(err.Error())[1])
	}
	waiting := fleettest.Hosts(t, a)["web1"].GetFingerprint()
	assert.Equal(t, []string{waiting, waiting}, fingerprints)
	for _, dir := range []string{o.Dir, a.Dir} {
		for name := range fleettest.FilesUnder(t, dir) {
			text := contentOf(t, name)
			if block, _ := pem.Decode([]byte(text)); block != nil {
				text += string(block.Bytes)
			}
			assert.NotContains(t, text, ".eyJ", name)
		}
	}

	o.IdentityCommand = lab.Command(asWeb)
	_, err := Puppet(t.Context(), o)
	require.NoError(t, err)
	assert.Equal(t, pb.State_STATE_SIGNED, fleettest.HostStates(t, a)["web1"])
	assert.Empty(t, fleettest.FilesUnder(t, filepath.Join(o.Dir, "certificate_requests")))
}

func TestAJWTIsMadeAfreshOnceItIsOld(t *testing.T) {
	t.Parallel()
	o := Options{IdentityCommand: fleettest.NewIssuer(t, "lab").Command(nil), Timeout: time.Minute}
	s, seen := &server{Options: o, waiter: newWaiter(o)}, map[string]bool{}
	for range 3 {
		jwt, err := s.identity(t.Context(), token.Claim{})
		require.NoError(t, err)
		seen[jwt], s.shownIdentity.made = true, s.shownIdentity.made.Add(-resendInterval)
	}
	assert.Len(t, seen, 3)
}

func TestAnIdentityRenewsACertificateThatIsDue(t *testing.T) {
	t.Parallel()
	// By this host's clock, what the authority signs is four hours old at once.
	var behind atomic.Int64
	behind.Store(int64(4 * time.Hour))
	now := func() time.Time { return time.Now().Add(-time.Duration(behind.Load())) }
	a, lab := fleettest.StartAuthority(t, func(o *authority.Options) { o.Now = now }), fleettest.ServeIssuer(t)
	lab.Now = now
	admitWeb(a, lab, "cert_ttl: 6h")
	o := PuppetOptions{Options: withIdentity(t, a, lab, asWeb)}
	broken := o
	broken.IdentityCommand = "echo nothing"
	first, err := Puppet(t.Context(), o)
	require.NoError(t, err)

	behind.Store(0)
	_, err = Puppet(t.Context(), broken)
	require.ErrorContains(t, err, "no JWT")
	unfit := o
	unfit.IdentityCommand = withIdentity(t, a, lab, nil).IdentityCommand
	_, err = Puppet(t.Context(), unfit)
	require.ErrorContains(t, err, "was not renewed", "a timer must not stay green until the host is locked out")
	second, err := Puppet(t.Context(), o)
	require.NoError(t, err)
	assert.NotEqual(t, first.Fingerprint, second.Fingerprint)
	kept, err := Puppet(t.Context(), broken)
	require.NoError(t, err)
	assert.Equal(t, second.Fingerprint, kept.Fingerprint)
}
