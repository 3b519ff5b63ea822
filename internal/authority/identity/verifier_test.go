package identity_test

import (
	"cmp"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/authority/identity"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const audience = "for-us"

// fixture is a verifier whose clock moves only when told to.
type fixture struct {
	*identity.Verifier
	t       *testing.T
	issuers []identity.Issuer
	unix    atomic.Int64
}

func newFixture(t *testing.T, issuers ...identity.Issuer) *fixture {
	f := &fixture{t: t, issuers: issuers}
	f.unix.Store(time.Now().Unix())
	f.Verifier = identity.NewVerifier(f.now)
	return f
}

func (f *fixture) now() time.Time { return time.Unix(f.unix.Load(), 0) }

func (f *fixture) advance(d time.Duration) { f.unix.Add(int64(d.Seconds())) }

func (f *fixture) verify(jwt string) error {
	_, err := f.Verify(f.t.Context(), f.issuers, jwt, []string{"another pin's", audience})
	return err
}

func (f *fixture) fails(jwt string, kind errkind.Kind, reason string) {
	f.t.Helper()
	err := f.verify(jwt)
	require.ErrorContains(f.t, err, reason)
	assert.Equal(f.t, kind, errkind.Of(err))
	assert.NotContains(f.t, err.Error(), jwt)
}

func keySet(t *testing.T, keys ...jose.JSONWebKey) string {
	t.Helper()
	text, err := json.Marshal(jose.JSONWebKeySet{Keys: keys})
	require.NoError(t, err)
	return string(text)
}

// resign puts another signature on a JWT's payload.
func resign(t *testing.T, jwt string, key jose.SigningKey, options *jose.SignerOptions) string {
	t.Helper()
	payload, err := base64.RawURLEncoding.DecodeString(strings.Split(jwt, ".")[1])
	require.NoError(t, err)
	signer, err := jose.NewSigner(key, options)
	require.NoError(t, err)
	signed, err := signer.Sign(payload)
	require.NoError(t, err)
	text, err := signed.CompactSerialize()
	require.NoError(t, err)
	return text
}

func TestARefusalNamesTheCheckThatFailed(t *testing.T) {
	t.Parallel()
	lab := fleettest.NewIssuer(t, "https://lab.example")
	f := newFixture(t, identity.Issuer{Name: "lab", URL: lab.URL, JWKS: lab.JWKS()})
	lab.Now = f.now
	good, now := lab.Sign(audience, nil), f.now().Unix()
	require.NoError(t, f.verify(good))
	require.NoError(t, f.verify(lab.Sign("", fleettest.Claims{"aud": []string{"x", audience}, "nbf": now + 60, "iat": now + 60})))

	parts, other := strings.Split(good, "."), strings.Split(lab.Sign(audience, fleettest.Claims{"sub": "root"}), ".")
	for _, tt := range []struct{ jwt, reason string }{
		{lab.Sign("elsewhere", nil), `audience is "elsewhere"`},
		{lab.Sign("", fleettest.Claims{"aud": nil}), "audience"},
		{lab.Sign(audience, fleettest.Claims{"iss": lab.URL + "/"}), "no identity in the policy"},
		{lab.Sign(audience, fleettest.Claims{"exp": now}), "expired"},
		{lab.Sign(audience, fleettest.Claims{"exp": nil}), "no exp"},
		{lab.Sign(audience, fleettest.Claims{"exp": "never"}), "well-formed"},
		{lab.Sign(audience, fleettest.Claims{"nbf": now + 61}), "not valid before"},
		{lab.Sign(audience, fleettest.Claims{"iat": now + 61}), "not valid before"},
		{lab.Sign(audience, fleettest.Claims{"padding": strings.Repeat("x", 16<<10)}), "longer than"},
		{fleettest.NewIssuer(t, lab.URL).Sign(audience, nil), "signature is by no key"},
		{parts[0] + "." + other[1] + "." + parts[2], "signature is by no key"},
		{parts[0] + "." + parts[1] + ".", "signature is by no key"},
		{base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"none"}`)) + "." + parts[1] + ".", `algorithm is "none"`},
		{resign(t, good, jose.SigningKey{Algorithm: jose.HS256, Key: []byte(lab.JWKS())}, nil), `algorithm is "HS256"`},
		{resign(t, good, jose.SigningKey{Algorithm: jose.ES256, Key: fleettest.NewKey(t)}, &jose.SignerOptions{EmbedJWK: true}), "signature is by no key"},
		{"not a JWT at all", "well-formed"},
	} {
		f.fails(tt.jwt, errkind.Conflict, tt.reason)
	}
}

func TestRSAAndEd25519KeysNeedNoID(t *testing.T) {
	t.Parallel()
	lab := fleettest.NewIssuer(t, "https://lab.example")
	rsaKey, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	f := newFixture(t, identity.Issuer{Name: "lab", URL: lab.URL, JWKS: keySet(t, jose.JSONWebKey{Key: rsaKey.Public(), Algorithm: "RS256"}, jose.JSONWebKey{Key: public})})
	jwt := lab.Sign(audience, nil)
	require.NoError(t, f.verify(resign(t, jwt, jose.SigningKey{Algorithm: jose.RS256, Key: rsaKey}, nil)))
	require.NoError(t, f.verify(resign(t, jwt, jose.SigningKey{Algorithm: jose.EdDSA, Key: private}, nil)))
	f.fails(resign(t, jwt, jose.SigningKey{Algorithm: jose.PS256, Key: rsaKey}, nil), errkind.Conflict, "no key")
}

func TestAFixedAudienceHoldsOnlyUnderItsOwnIdentity(t *testing.T) {
	t.Parallel()
	lab := fleettest.NewIssuer(t, "https://lab.example")
	entry := func(name, audience, keys string) identity.Issuer {
		return identity.Issuer{Name: name, URL: lab.URL, JWKS: keys, Audience: audience}
	}
	f := newFixture(t, entry("hosts", "", lab.JWKS()), entry("people", "p", lab.JWKS()), entry("ci", "c", lab.JWKS()), entry("rekeyed", "p", `{"keys": []}`))
	who, err := f.Verify(t.Context(), f.issuers, lab.Sign("p", nil), nil)
	require.NoError(t, err)
	assert.Equal(t, []string{"people"}, who.Issuers)
	who, err = f.Verify(t.Context(), f.issuers, lab.Sign(audience, nil), []string{audience})
	require.NoError(t, err)
	assert.Equal(t, []string{"hosts", "people", "ci"}, who.Issuers)
	_, err = f.Verify(t.Context(), f.issuers, lab.Sign("", nil), nil)
	require.Error(t, err)
	f.fails(lab.Sign("p", nil), errkind.Conflict, "FLEETPKI_AUDIENCE")
}

func TestCheck(t *testing.T) {
	t.Parallel()
	weak, err := rsa.GenerateKey(rand.Reader, 1024)
	require.NoError(t, err)
	const url = "https://lab.example"
	require.NoError(t, identity.Issuer{URL: url}.Check())
	require.NoError(t, identity.Issuer{URL: "kubernetes/serviceaccount", JWKS: `{"keys": []}`}.Check())
	for issuer, reason := range map[identity.Issuer]string{
		{URL: "http://lab.example"}:             "no https URL",
		{URL: "lab"}:                            "no https URL",
		{URL: url, CA: "/etc/ca.pem"}:           "PEM text itself",
		{URL: url, Audience: "fleetpki-host-1"}: "those of hosts",
		{URL: url, JWKS: "{}"}:                  "no JSON of the form",
		{URL: url, JWKS: `{"keys": [{}]}`}:      "key 1 is no well-formed",
		{URL: url, JWKS: keySet(t, jose.JSONWebKey{Key: fleettest.NewKey(t)})}: "private key",
		{URL: url, JWKS: keySet(t, jose.JSONWebKey{Key: make([]byte, 32)})}:    "shared secret",
		{URL: url, JWKS: keySet(t, jose.JSONWebKey{Key: weak.Public()})}:       "fewer than 2048 bits",
	} {
		assert.ErrorContains(t, issuer.Check(), reason)
	}
}

func discovered(t *testing.T) (*fixture, *fleettest.Issuer) {
	t.Helper()
	lab := fleettest.ServeIssuer(t)
	f := newFixture(t, identity.Issuer{Name: "lab", URL: lab.URL})
	lab.Now = f.now
	return f, lab
}

func TestKeysFollowTheirIssuerWithoutHammeringIt(t *testing.T) {
	t.Parallel()
	f, lab := discovered(t)
	old := lab.Sign(audience, nil)
	require.NoError(t, f.verify(old))
	lab.Rotate()
	for range 20 {
		require.NoError(t, f.verify(old))
		f.fails(lab.Sign(audience, nil), errkind.Exhausted, "too soon")
	}
	assert.EqualValues(t, 1, lab.Fetches.Load())

	f.advance(5 * time.Second)
	require.NoError(t, f.verify(lab.Sign(audience, nil)))
	f.advance(5 * time.Second)
	f.fails(old, errkind.Conflict, "no key of the identity lab")

	// No JWT with the next key comes to tell of this withdrawal.
	withdrawn := lab.Sign(audience, nil)
	lab.Rotate()
	f.advance(5 * time.Minute)
	f.fails(withdrawn, errkind.Conflict, "no key of the identity lab")
	assert.EqualValues(t, 4, lab.Fetches.Load())
}

func TestKnownKeysOutlastAnOutage(t *testing.T) {
	t.Parallel()
	f, lab := discovered(t)
	lab.Down.Store(true)
	for range 5 {
		f.fails(lab.Sign(audience, nil), errkind.Exhausted, "status 503")
	}
	assert.EqualValues(t, 1, lab.Fetches.Load())
	lab.Down.Store(false)
	f.advance(5 * time.Second)
	require.NoError(t, f.verify(lab.Sign(audience, nil)))

	lab.Down.Store(true)
	f.advance(48 * time.Hour)
	f.issuers[0].Name = "renamed"
	require.NoError(t, f.verify(lab.Sign(audience, nil)))
	lab.Rotate()
	f.fails(lab.Sign(audience, nil), errkind.Exhausted, "status 503")
}

func TestASlowIssuerKeepsFewWaitingAndHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	f, lab := discovered(t)
	slow, answer := fleettest.NewIssuer(t, ""), make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-answer:
			slow.ServeHTTP(w, r)
		case <-r.Context().Done():
		}
	}))
	defer server.Close()
	slow.URL = server.URL
	f.issuers = append(f.issuers, identity.Issuer{Name: "slow", URL: slow.URL})
	const callers, waiting = 30, 8
	jwt, results := slow.Sign(audience, nil), make(chan error, callers)
	for range callers {
		go func() { results <- f.verify(jwt) }()
	}
	for range callers - waiting {
		require.ErrorContains(t, <-results, "slow to answer")
	}
	require.NoError(t, f.verify(lab.Sign(audience, nil)))
	close(answer)
	for range waiting {
		// On a starved machine the fetch may have run out of time.
		if err := <-results; err != nil {
			require.ErrorContains(t, err, "no answer came")
		}
	}
}

func TestDiscoveryBelievesOnlyASoundIssuer(t *testing.T) {
	t.Parallel()
	lab := fleettest.NewIssuer(t, "")
	configuration := func(issuer, keys string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			_, _ = fmt.Fprintf(w, `{"issuer": %q, "jwks_uri": %q}`, issuer, keys)
		}
	}
	mux := http.NewServeMux()
	server := httptest.NewTLSServer(mux)
	defer server.Close()
	trusted := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	mux.Handle("/keys", lab)
	mux.Handle("/loop", http.RedirectHandler("/loop", http.StatusFound))
	mux.HandleFunc("/huge", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, 2<<20)) })
	mux.HandleFunc("/mixed", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprint(w, strings.Replace(lab.JWKS(), "[", `[{"kty": "new"},`, 1))
	})
	for i, tt := range []struct{ ca, issuer, keys, reason string }{
		{trusted, "", server.URL + "/keys", ""},
		{trusted, "", server.URL + "/mixed", ""},
		{"", "", server.URL + "/keys", "certificate"},
		{trusted, "https://other.example", server.URL + "/keys", "is that of"},
		{trusted, "", "file:///keys", "no https URL"},
		{trusted, "", server.URL + "/loop", "redirects too often"},
		{trusted, "", server.URL + "/huge", "longer than"},
	} {
		url := fmt.Sprintf("%s/%d/", server.URL, i)
		mux.Handle(fmt.Sprintf("/%d/.well-known/openid-configuration", i), configuration(cmp.Or(tt.issuer, url), tt.keys))
		f, jwt := newFixture(t, identity.Issuer{Name: "lab", URL: url, CA: tt.ca}), lab.Sign(audience, fleettest.Claims{"iss": url})
		if tt.reason == "" {
			require.NoError(t, f.verify(jwt))
		} else {
			f.fails(jwt, errkind.Exhausted, tt.reason)
		}
	}
}
