package console

import (
	"context"
	"crypto/x509"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestAltNamesAreShownAndNeedApproval(t *testing.T) {
	s := signedIn(t)
	s.Puppet().Submit("web1", fleettest.CSR(t, "web1", fleettest.NewKey(t), func(r *x509.CertificateRequest) { r.DNSNames = []string{"www.example.com"} }))
	assert.Contains(t, s.page("./"), "DNS:www.example.com")
	assert.NotContains(t, s.page("./"), "--allow-alt-names")
	f := s.forms("./")[0]
	assert.Contains(t, s.press(f, "admit"), "Tick the box")
	assert.Equal(t, []string{"requested"}, s.states("web1"))
	assert.Contains(t, s.press(f.approved(), "admit"), "Signed: web1")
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

	for _, f := range shown {
		assert.Contains(t, s.press(f, "admit"), "has changed since it was shown")
	}
	assert.Equal(t, []string{"requested"}, s.states("replaced"))
	assert.Equal(t, []string{"pending", "denied"}, s.states("rivalled"))
	assert.Equal(t, []string{"rejected"}, s.states("decided"))
}

func TestARivalReplacesTheAcceptedKeyOnlyWithApproval(t *testing.T) {
	s := signedIn(t)
	s.offer(1, "db1")
	s.press(s.forms("./")[0], "admit")
	s.offer(2, "db1")
	assert.Len(t, find(s.page("./"), `class="fingerprint">([^<]+)`), 2)
	rival := s.forms("./")[0]
	assert.Contains(t, s.press(rival, "admit"), "Tick the box")
	assert.Equal(t, []string{"accepted", "denied"}, s.states("db1"))
	assert.Contains(t, s.press(rival.approved(), "admit"), "Accepted: ")
	assert.Equal(t, []string{"rejected", "accepted"}, s.states("db1"))
}

func TestRevokeAsksFirstAndTakesOneKind(t *testing.T) {
	s := signedIn(t)
	cert := s.Enrol("web1").Leaf
	s.offer(1, "web1")
	s.press(s.forms("./")[0], "admit")
	f := formsIn(s.review("host?name=web1", "revoke"), "decide")[0]
	assert.Contains(t, s.press(f, "revoke"), "Not revoked")
	assert.False(t, s.Puppet().Lists(cert))
	assert.Contains(t, s.press(f.approved(), "revoke"), "Revoked: ")
	assert.True(t, s.Puppet().Lists(cert))
	assert.Equal(t, []string{"revoked", "accepted"}, s.states("web1"))
	assert.Regexp(t, `(?s)<td>revoked</td>.*operator.*<td>signed</td>`, s.page("host?name=web1"))
}

func TestTheAuthoritysRefusalIsShown(t *testing.T) {
	s := signedIn(t, "web*")
	s.ask("db1")
	s.Puppet().Submit("web1", fleettest.CSR(t, "web1", fleettest.NewKey(t), func(r *x509.CertificateRequest) { r.DNSNames = []string{"db2"} }))
	forms := s.forms("./")
	require.Len(t, forms, 1)
	assert.Regexp(t, `(?s)Not signed.*outside the patterns`, s.press(forms[0].approved(), "admit"))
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
			assert.NotContains(t, pages+s.page("audit")+s.review("hosts", "clean"), raw)
		}
		assert.Equal(t, []string{"rejected"}, s.states(id))
	}
	assert.Equal(t, []string{"pending"}, s.states("bystander"))
}

func TestADecisionLeadsBackToTheSameSearchPageAndPlace(t *testing.T) {
	s := signedIn(t)
	for i := range hostsPerPage + 3 {
		s.offer(1, fmt.Sprintf("a&b%02d", i))
	}
	s.offer(1, "aaa", "other")
	f := s.forms("./?q=a%26b&page=2")[1]
	page, _, _ := strings.Cut(s.press(f, "admit"), "</main>")
	assert.Equal(t, []string{"a&b50", "a&b52"}, names(page))
	assert.Equal(t, []string{"a&b52"}, find(page, `aria-label="Select ([^,]*),[^>]* autofocus`))

	f.fields.Set("back", "//elsewhere.example.com/hosts")
	assert.Contains(t, s.press(f, "reject"), "Waiting for a decision")
}

func TestManyAreDecidedTogetherEachAsItWasShown(t *testing.T) {
	s := signedIn(t)
	s.ask("plain")
	s.ask("swapped")
	for _, name := range []string{"named", "unticked"} {
		s.Puppet().Submit(name, fleettest.CSR(t, name, fleettest.NewKey(t), func(r *x509.CertificateRequest) { r.DNSNames = []string{"www"} }))
	}
	s.ask("fe1") // The frontend's name is reserved.
	s.offer(1, "minion", "rivals")
	s.offer(2, "rivals")

	review := s.review("./", "")
	assert.Len(t, find(review, `class="fingerprint">([^<]+)`), 6)
	assert.Regexp(t, `(?s)Left out: 1.*rivals.*Several keys claim`, review)
	f := formsIn(review, "decide")[0]
	require.Len(t, f.approvals, 3)
	f.fields["approved"] = f.approvals[1:2]
	_, err := s.Admin.Reject(t.Context(), &pb.RejectRequest{Selection: fleettest.Names("swapped")})
	require.NoError(t, err)
	s.ask("swapped")

	outcome := notice(s.press(f, "admit"))
	assert.Contains(t, outcome, "Signed and accepted: 3 of 6")
	assert.Contains(t, outcome, "message warn")
	assert.Equal(t, outcome, notice(s.press(f, "admit")), "a second click")
	for name, want := range map[string]string{"plain": "signed", "named": "signed", "minion": "accepted", "swapped": "requested", "unticked": "requested", "fe1": "requested", "rivals": "pending"} {
		assert.Equal(t, want, s.states(name)[0], name)
	}
	assert.Contains(t, s.decideAll("./?q=e", "admit"), "Signed: all 3")
	assert.Contains(t, s.decideAll("./", "reject"), "Rejected: all 2")
	assert.Contains(t, s.decideAll("hosts?q=n", "revoke"), "Revoked: all 4")
	assert.Equal(t, []string{"revoked"}, s.states("plain"))
	assert.Contains(t, s.decideAll("hosts?show=withdrawn", "clean"), "Cleaned: all 6")
	assert.Equal(t, []string{"fe1", "swapped"}, names(s.page("hosts")))
	assert.Contains(t, s.review("./", ""), "Nothing is selected")
}

func TestACardThatOnlyMovedHasNotChanged(t *testing.T) {
	s := signedIn(t)
	s.offer(1, "moved", "rivalled")
	page := s.page("./")
	s.offer(1, "aaa")
	s.offer(2, "rivalled")
	changed := s.press(form{action: "changed", fields: url.Values{"token": {s.console.session.formToken}, "item": find(page, `data-item="([^"]*)"`)}}, "")
	assert.Equal(t, find(page, `id="card-([^"]*)"`)[1]+"\n", changed)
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
	assert.Contains(t, s.press(f, "admit"), "Signed: ")
	assert.Contains(t, s.press(f, "admit"), "Signed: ")
	assert.Contains(t, s.press(f, "reject"), "Nothing was done: ")
	assert.Equal(t, []string{"signed"}, s.states("web1"))
	s.Stop()
	assert.Regexp(t, `(?s)Signed: .*Whether it is in force is not known`, s.press(f, "admit"))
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
	const lacking = `(?s)message warn.*recorded, but not known to be in force.*Not confirmed at fe1:`
	assert.Regexp(t, lacking, notice(s.decideAll("host?name=web1", "revoke")))
	assert.Regexp(t, lacking, s.page("host?name=web1"))
	_, err := s.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "fe1", Kind: pb.Kind_KIND_FRONTEND}}}})
	require.NoError(t, err)
	assert.Regexp(t, `(?s)message good.*only the authority enforces it`, notice(s.page("./?outcome=0")))
	assert.Regexp(t, `(?s)message good.*Recorded as revoked at`, s.page("host?name=web1"))
}

// blockingFleet answers for a fleet whose two frontends have every decision, and of which one blocks web1.
type blockingFleet struct {
	pb.AdminServiceClient
	grpc.ClientStream
}

func (f blockingFleet) Await(context.Context, *pb.AwaitRequest, ...grpc.CallOption) (pb.AdminService_AwaitClient, error) {
	return f, nil
}

func (blockingFleet) Recv() (*pb.AwaitResponse, error) {
	return &pb.AwaitResponse{Frontends: 2, InForce: []string{"fe1", "fe2"}, Blocks: []*pb.Block{{Frontend: "fe1", Kind: pb.Kind_KIND_PUPPET, Name: "web1"}}}, nil
}

func TestAnAdmissionIsNotInForceWhereItsHostIsBlocked(t *testing.T) {
	s := signedIn(t)
	s.console.admin = blockingFleet{AdminServiceClient: s.console.admin}
	s.ask("web1")
	assert.Regexp(t, `(?s)message warn.*Not confirmed at fe1:.*unblock web1.*In force at fe2\.`, notice(s.press(s.forms("./")[0], "admit")))
	assert.Regexp(t, `(?s)message good.*In force at every frontend`, notice(s.decideAll("host?name=web1", "revoke")))
}

func TestARevocationNamesWhatMayStillLetTheMachineIn(t *testing.T) {
	s := signedIn(t)
	s.offer(1, "web1", "clone")
	s.offer(2, "WEB1")
	_, err := s.Admin.Accept(t.Context(), &pb.AcceptRequest{Selection: fleettest.Names("web1", "clone", "WEB1")})
	require.NoError(t, err)
	page := s.decideAll("host?name=web1", "revoke")
	assert.Regexp(t, `>clone<.*\shas the same key`, page)
	assert.Regexp(t, `>WEB1<.*\shas this name, perhaps in another letter case`, page)
	assert.Equal(t, []string{"accepted"}, s.states("WEB1"))
}

func TestARevocationOfOneKindNamesTheOther(t *testing.T) {
	s := signedIn(t)
	names := []string{"puppet1", "salt1", "both1"}
	for i, name := range names {
		s.Enrol(name)
		s.offer(i, name)
	}
	_, err := s.Admin.Accept(t.Context(), &pb.AcceptRequest{Selection: fleettest.Names(names...)})
	require.NoError(t, err)
	assert.Regexp(t, `salt</span> .*>puppet1<.*\shas this name`, notice(s.decideAll("hosts?q=puppet1&kind=puppet", "revoke")))
	assert.Regexp(t, `puppet</span> .*>salt1<.*\shas this name`, notice(s.decideAll("hosts?q=salt1&kind=salt", "clean")))
	assert.NotContains(t, notice(s.decideAll("hosts?q=both1", "revoke")), "may still let")
}
