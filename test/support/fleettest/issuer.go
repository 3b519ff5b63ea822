package fleettest

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/client"
)

// Claims are the payload of a JWT.
type Claims = map[string]any

// Issuer signs JWTs, as a platform or a sign-on service does.
type Issuer struct {
	// URL is the iss of its JWTs.
	URL string
	// Now dates them.
	Now func() time.Time
	// Down makes its server answer 503.
	Down atomic.Bool
	// Fetches counts how often its server was asked for its configuration.
	Fetches atomic.Int32

	t   testing.TB
	key atomic.Pointer[jose.JSONWebKey]
}

// UsePolicy sets the policy file.
func (a *Authority) UsePolicy(text string) {
	a.t.Helper()
	conn, err := client.Open(a.Dir, pb.Role_ROLE_ADMIN, nil)
	require.NoError(a.t, err)
	defer conn.Close()
	_, err = pb.NewPolicyServiceClient(conn).SetPolicy(a.t.Context(), &pb.SetPolicyRequest{Text: text})
	require.NoError(a.t, err)
}

// NewIssuer returns an issuer without a server, whose JWKS goes into the policy.
func NewIssuer(t testing.TB, url string) *Issuer {
	t.Helper()
	i := &Issuer{URL: url, Now: time.Now, t: t}
	i.Rotate()
	return i
}

// ServeIssuer returns an issuer whose keys can be discovered on loopback.
func ServeIssuer(t testing.TB) *Issuer {
	t.Helper()
	i := NewIssuer(t, "")
	server := httptest.NewUnstartedServer(i)
	i.URL = "http://" + server.Listener.Addr().String()
	server.Start()
	t.Cleanup(server.Close)
	return i
}

func (i *Issuer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	answer := i.JWKS()
	if r.URL.Path == "/.well-known/openid-configuration" {
		i.Fetches.Add(1)
		answer = fmt.Sprintf(`{"issuer": %q, "jwks_uri": %q}`, i.URL, i.URL+"/keys")
	}
	if i.Down.Load() {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	_, _ = io.WriteString(w, answer)
}

// Rotate replaces the key, and withdraws the old one.
func (i *Issuer) Rotate() {
	i.key.Store(&jose.JSONWebKey{Key: NewKey(i.t), KeyID: rand.Text(), Algorithm: string(jose.ES256), Use: "sig"})
}

// JWKS returns the public key as one line of JSON, which has no single quote.
func (i *Issuer) JWKS() string {
	text, err := json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{i.key.Load().Public()}})
	require.NoError(i.t, err)
	return string(text)
}

// Sign returns a JWT that lasts ten minutes. The claims go over the usual ones, and a nil removes one.
func (i *Issuer) Sign(audience string, claims Claims) string {
	now := i.Now()
	all := Claims{"iss": i.URL, "sub": "someone", "aud": audience, "iat": now.Unix(), "exp": now.Add(10 * time.Minute).Unix()}
	maps.Copy(all, claims)
	maps.DeleteFunc(all, func(_ string, value any) bool { return value == nil })
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: i.key.Load()}, nil)
	require.NoError(i.t, err)
	text, err := jwt.Signed(signer).Claims(all).Serialize()
	require.NoError(i.t, err)
	return text
}
