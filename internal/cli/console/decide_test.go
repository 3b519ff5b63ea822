package console

import (
	"crypto/x509"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestAltNamesAreShownAndNeedApproval(t *testing.T) {
	s := signedIn(t)
	s.Puppet().Submit("web1", fleettest.CSR(t, "web1", fleettest.NewKey(t), func(r *x509.CertificateRequest) { r.DNSNames = []string{"www.example.com"} }))
	assert.Contains(t, s.page("./"), "DNS:www.example.com")
	assert.NotContains(t, s.page("./"), "--allow-alt-names")
	f := s.forms("./")[0]
	assert.Contains(t, s.press(f, "sign"), "Tick the box")
	assert.Equal(t, []string{"requested"}, s.states("web1"))
	assert.Contains(t, s.press(f.approved(), "sign"), "Signed: <bdi>web1")
	assert.Contains(t, s.Puppet().Certificate("web1").DNSNames, "www.example.com")
}

func TestOnlyWhatWasShownIsDecided(t *testing.T) {
	s := signedIn(t)
	s.ask("replaced")
	s.offer(1, "rivalled", "decided")
	shown := s.forms("./")
	require.Len(t, shown, 3)
	_, err := s.Admin.Reject(t.Context(), &pb.RejectRequest{Selection: fleettest.Names("replaced", "decided")})
	require.NoError(t, err)
	s.ask("replaced")
	s.offer(2, "rivalled")

	for i, verb := range []string{"sign", "accept", "accept"} {
		assert.Contains(t, s.press(shown[i], verb), "has changed since it was shown")
	}
	assert.Equal(t, []string{"requested"}, s.states("replaced"))
	assert.Equal(t, []string{"pending", "denied"}, s.states("rivalled"))
	assert.Equal(t, []string{"rejected"}, s.states("decided"))
}

func TestARivalReplacesTheAcceptedKeyOnlyWithApproval(t *testing.T) {
	s := signedIn(t)
	s.offer(1, "db1")
	s.press(s.forms("./")[0], "accept")
	s.offer(2, "db1")
	assert.Len(t, find(s.page("./"), `class="fingerprint">([^<]+)`), 2)
	rival := s.forms("./")[0]
	assert.Contains(t, s.press(rival, "accept"), "Tick the box")
	assert.Equal(t, []string{"accepted", "denied"}, s.states("db1"))
	assert.Contains(t, s.press(rival.approved(), "accept"), "Accepted: ")
	assert.Equal(t, []string{"rejected", "accepted"}, s.states("db1"))
}

func TestRevokeAsksFirstAndTakesOneKind(t *testing.T) {
	s := signedIn(t)
	cert := s.Enrol("web1").Leaf
	s.offer(1, "web1")
	s.press(s.forms("./")[0], "accept")
	confirmation := find(s.page("host?name=web1"), `href="(revoke[^"]*)"`)[0]
	f := s.forms(confirmation)[0]
	assert.Contains(t, s.press(f, "revoke"), "Not revoked")
	assert.False(t, s.Puppet().Lists(cert))
	assert.Contains(t, s.press(f.approved(), "revoke"), "Revoked: ")
	assert.True(t, s.Puppet().Lists(cert))
	assert.Equal(t, []string{"revoked", "accepted"}, s.states("web1"))
	assert.Regexp(t, `(?s)<td>revoked</td>.*operator.*<td>signed</td>`, s.page("host?name=web1"))
	assert.Equal(t, http.StatusNotFound, s.get(confirmation).Status)
}

func TestTheAuthoritysRefusalIsShown(t *testing.T) {
	s := signedIn(t, "web*")
	s.ask("db1")
	s.Puppet().Submit("web1", fleettest.CSR(t, "web1", fleettest.NewKey(t), func(r *x509.CertificateRequest) { r.DNSNames = []string{"db2"} }))
	forms := s.forms("./")
	require.Len(t, forms, 1)
	assert.Regexp(t, `(?s)Not signed.*outside the patterns`, s.press(forms[0].approved(), "sign"))
	assert.Equal(t, http.StatusForbidden, s.get("host?name=db1").Status)
}

func TestHostileIDsStayTextAndCanBeDecided(t *testing.T) {
	s := signedIn(t)
	s.offer(1, "bystander")
	for _, id := range []string{`"><img src=x onerror=alert(1)>`, "web\u202e1bew", "a\nb\r\nc\r", "...", "*", " a+b&kind=%41#? ", strings.Repeat("é", 127) + "x"} {
		s.offer(1, id)
		var link string
		for _, found := range find(s.page("./"), `href="(host\?[^"]*)"`) {
			if found != "host?name=bystander" {
				link = found
			}
		}
		pages := s.page("./") + s.page("hosts") + s.page(link) + s.press(s.forms(link)[0], "reject")
		for _, raw := range []string{"<img src=x", "\u202e", "\r"} {
			assert.NotContains(t, pages, raw)
		}
		assert.Equal(t, []string{"rejected"}, s.states(id))
	}
	assert.Equal(t, []string{"pending"}, s.states("bystander"))
}

func TestADecisionLeadsBackToTheSameSearchAndPage(t *testing.T) {
	s := signedIn(t)
	s.offer(1, "a&b1", "a&b2", "a&b3", "other")
	outcome := s.press(s.forms("./?q=a%26b&after=a%26b1")[0], "accept")
	back := find(outcome, `href="([^"]*)" autofocus`)[0]
	assert.Equal(t, []string{"host?name=a%26b3"}, find(s.page(back), `href="(host\?[^"]*)"`))
}

func TestALookAlikeNameIsMarkedWhereverItIsListed(t *testing.T) {
	s := signedIn(t)
	s.offer(1, "web1", "w\u0435b1")
	assert.Equal(t, 1, strings.Count(s.page("./"), "outside ASCII"))
	assert.Equal(t, 1, strings.Count(s.page("hosts"), "not ASCII"))
}

func TestAFormThatComesTwiceIsOneDecision(t *testing.T) {
	s := signedIn(t)
	s.ask("web1")
	f := s.forms("./")[0]
	assert.Contains(t, s.press(f, "sign"), "Signed: ")
	assert.Contains(t, s.press(f, "sign"), "Signed: ")
	assert.Contains(t, s.press(f, "reject"), "Nothing was done: ")
	assert.Equal(t, []string{"signed"}, s.states("web1"))
	s.Stop()
	assert.Regexp(t, `(?s)Signed: .*Whether it is in force is not known`, s.press(f, "sign"))
}

func TestARequestThatCameBackIsDecidedAgain(t *testing.T) {
	s := signedIn(t)
	request := fleettest.CSR(t, "web1", fleettest.NewKey(t))
	for range 2 {
		s.Puppet().Submit("web1", request)
		assert.Contains(t, s.press(s.forms("./")[0], "reject"), "Rejected: ")
		assert.Empty(t, s.forms("./"))
	}
}

func TestARevocationIsOnlyRecordedWhileAFrontendLacksIt(t *testing.T) {
	s := signedIn(t)
	s.Enrol("web1")
	f := s.forms(find(s.page("host?name=web1"), `href="(revoke[^"]*)"`)[0])[0]
	assert.Regexp(t, `(?s)message warn.*recorded, but not yet in force.*fe1:`, s.press(f.approved(), "revoke"))
	_, err := s.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "fe1", Kind: pb.Kind_KIND_FRONTEND}}}})
	require.NoError(t, err)
	assert.Regexp(t, `(?s)message good.*only the authority enforces it`, s.page("outcome?id=0"))
}

func TestARevocationNamesWhatMayStillLetTheMachineIn(t *testing.T) {
	s := signedIn(t)
	s.offer(1, "web1", "clone")
	s.offer(2, "WEB1")
	_, err := s.Admin.Accept(t.Context(), &pb.AcceptRequest{Selection: fleettest.Names("web1", "clone", "WEB1")})
	require.NoError(t, err)
	page := s.press(s.forms(find(s.page("host?name=web1"), `href="(revoke[^"]*)"`)[0])[0].approved(), "revoke")
	assert.Regexp(t, `>clone<.*\shas the same key`, page)
	assert.Regexp(t, `>WEB1<.*\shas this name in another letter case`, page)
	assert.Equal(t, []string{"accepted"}, s.states("WEB1"))
}
