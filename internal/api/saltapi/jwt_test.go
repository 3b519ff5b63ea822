package saltapi_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestAJWTLogsInByItsClaims(t *testing.T) {
	t.Parallel()
	a := startAPI(t, `
external_auth:
  jwt: {^identity: sso, ops%: ['@key'], root: ['@key']}
  jwt-ci: {^identity: ci, ^name_claim: repository, ^groups_claim: [access, roles], deploy%: ['@key']}
`)
	sso, ci := fleettest.NewIssuer(t, "https://login.example"), fleettest.ServeIssuer(t)
	setPolicy := func(identities string) {
		_, err := a.authority.Admission().SetPolicy(t.Context(), commit.Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN}}, "identities: {"+identities+"}", false)
		require.NoError(t, err)
	}
	people := fmt.Sprintf("sso: {issuer: %q, jwks: %q, audience: salt}", sso.URL, sso.JWKS())
	pipelines := fmt.Sprintf("ci: {issuer: %q, audience: salt}", ci.URL)
	setPolicy(people + ", " + pipelines)
	login := func(eauth, jwt string) reply {
		return a.send("POST /login", "", fmt.Sprintf(`{"eauth": %q, "username": "root", "password": %q}`, eauth, jwt))
	}
	end := time.Now().Add(time.Hour).Unix()
	jwt := sso.Sign("salt", fleettest.Claims{"email": "alice@example.com", "groups": []string{"ops", strings.Repeat("x", 4000)}, "exp": end})
	person := login("jwt", jwt)
	require.Equal(t, http.StatusOK, person.status, person.body)
	var session struct {
		Return []struct {
			User   string
			Expire float64
		}
	}
	require.NoError(t, json.Unmarshal([]byte(person.body), &session))
	assert.Equal(t, "alice@example.com", session.Return[0].User)
	assert.InDelta(t, end, session.Return[0].Expire, 0)

	job := ci.Sign("salt", fleettest.Claims{"repository": "org/app", "groups": "ops", "access": fleettest.Claims{"roles": "deploy"}})
	pipeline := login("jwt-ci", job)
	assert.Contains(t, pipeline.body, `"org/app"`)
	for _, refused := range []string{job, sso.Sign("salt", nil), sso.Sign("wiki", fleettest.Claims{"groups": "ops"}), sso.Sign("salt", fleettest.Claims{"groups": "ops", "exp": 1})} {
		assert.Equal(t, http.StatusUnauthorized, login("jwt", refused).status)
	}

	status := func(session reply) int { return a.send("POST /", session.header.Get("X-Auth-Token"), listAll).status }
	assert.Equal(t, []int{http.StatusOK, http.StatusOK}, []int{status(person), status(pipeline)})
	setPolicy(people)
	assert.Equal(t, []int{http.StatusOK, http.StatusUnauthorized}, []int{status(person), status(pipeline)})
	setPolicy(people + ", " + pipelines)
	assert.Equal(t, http.StatusUnauthorized, status(pipeline))

	// The issuer has no such configuration, which is as good as an outage.
	setPolicy(people + fmt.Sprintf(", ci: {issuer: %q, audience: salt}", ci.URL+"/away"))
	assert.Equal(t, http.StatusServiceUnavailable, login("jwt-ci", ci.Sign("salt", fleettest.Claims{"iss": ci.URL + "/away"})).status)
	assert.NotContains(t, a.stored(), jwt[strings.LastIndex(jwt, "."):])
}
