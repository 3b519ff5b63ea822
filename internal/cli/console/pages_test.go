package console

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func names(page string) []string { return find(page, `<bdi>([^<]*)</bdi></a>`) }

func TestPagesShowEveryHostOnce(t *testing.T) {
	s := signedIn(t)
	var want []string
	for i := range 2*hostsPerPage + 1 {
		name := fmt.Sprintf("host%03d", i)
		s.offer(1, name)
		if want = append(want, name); i%7 == 0 {
			s.ask(name)
			want = append(want, name)
		}
	}
	for _, list := range []string{"hosts", "./"} {
		var got []string
		pages := 0
		for next := []string{list}; len(next) > 0; pages++ {
			page := s.page(next[0])
			assert.Contains(t, page, fmt.Sprintf("Page %d of 3", pages+1))
			assert.Contains(t, page, "116 in all")
			assert.Len(t, find(page, `href="([^"]*)" rel="prev"`), min(pages, 1))
			got, next = append(got, names(page)...), find(page, `href="([^"]*)" rel="next"`)
		}
		assert.Equal(t, want, got)
		assert.Equal(t, 3, pages)
	}
}

func withRole(role string) func(*x509.CertificateRequest) {
	return func(r *x509.CertificateRequest) {
		r.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1, 1, 13}, Value: []byte(role)}}
	}
}

func (s *site) signFor(name string, ttl time.Duration, change ...func(*x509.CertificateRequest)) {
	s.Puppet().Submit(name, fleettest.CSR(s.t, name, fleettest.NewKey(s.t), change...))
	// A short lifetime may be over before a busy machine has signed.
	for s.states(name)[0] == "requested" {
		_, err := s.Admin.Sign(s.t.Context(), &pb.SignRequest{Selection: fleettest.Names(name), Ttl: durationpb.New(ttl)})
		require.NoError(s.t, err)
	}
}

func TestFiltersAndOrders(t *testing.T) {
	s := signedIn(t)
	seen := s.Enrol("web1", withRole("web"))
	s.signFor("app", 20*24*time.Hour, withRole("worker"))
	s.signFor("old", time.Second)
	s.offer(1, "WEB2", "db-web")
	s.Puppet(seen).Get("expirations")
	require.Eventually(t, func() bool {
		return len(names(s.page("hosts?seen=1h")))+len(names(s.page("hosts?show=expired"))) == 2
	}, time.Minute, 50*time.Millisecond)
	issuer := find(s.page("rotation"), `hosts\?issuer=(\w+)`)

	for query, want := range map[string]string{
		"q=+wEb+": "db-web web1 WEB2", "q=Web*": "web1 WEB2", "q=[V-X]EB?": "web1 WEB2", "q=mail": "", "q=web&show=waiting": "db-web WEB2",
		"show=trusted": "app web1", "show=expired": "old", "kind=salt&sort=-name": "WEB2 db-web", "page=9": "app db-web old web1 WEB2",
		"ends=30d": "app old", "ends=30d&show=trusted": "app", "ends=" + seen.Leaf.NotAfter.Format("2006-01"): "web1", "ends=from-2001-01&sort=ends": "app web1",
		"seen=1h": "web1", "seen=never&kind=puppet": "app old", "seen=not-7d&q=web": "db-web WEB2",
		"issuer=" + issuer[0]: "app old web1", "issuer=" + issuer[1]: "", "master=fe1": "db-web WEB2", "master=fe": "",
		"fact=pp_role%3Dweb": "web1", "fact=1.3.6.1.4.1.34380.1.1.13%3Dweb": "web1", "fact=pp_role%3Dw": "", "fact=pp_role&sort=fact": "web1 app", "fact=pp_role&sort=-fact": "app web1", "fact=pp_": "",
		"sort=ends": "old app web1 db-web WEB2", "sort=-ends": "web1 app old db-web WEB2", "sort=state": "db-web WEB2 app old web1",
		"sort=-seen": "web1 WEB2 old db-web app", "sort=master": "db-web WEB2 app old web1", "sort=issuer": "app old web1 db-web WEB2",
	} {
		assert.Equal(t, want, strings.Join(names(s.page("hosts?"+query)), " "), query)
	}
	for address, want := range map[string]int{
		"hosts?q=%ff": http.StatusBadRequest, "hosts?q=" + strings.Repeat("x", 256): http.StatusBadRequest, "hosts?show=gone": http.StatusBadRequest,
		"hosts?ends=soon": http.StatusBadRequest, "hosts?sort=fact": http.StatusBadRequest, "hosts?page=0": http.StatusBadRequest,
		"audit?from=today": http.StatusBadRequest, "host?name=..": http.StatusNotFound, "review?id=-1": http.StatusNotFound,
	} {
		assert.Equal(t, want, s.get(address).Status, address)
	}

	assert.Contains(t, s.page("host?name=old"), `"tag expired"`)
	assert.NotContains(t, s.page("host?name=old"), `"tag signed"`)
	months := find(s.page("expiries"), `<dt><a href="([^"]*)"`)
	require.Len(t, months, 2)
	assert.Equal(t, []string{"app"}, names(s.page(months[0])))
}

func TestALimitedAdminCountsOnlyItsOwn(t *testing.T) {
	s := signedIn(t, "web*")
	s.offer(1, "web1", "db1")
	s.offer(2, "web1")
	s.offer(3, "web1")
	s.Enrol("db2")
	page := s.page("./")
	assert.Equal(t, []string{"3"}, find(page, `that wait</dt><dd data-now>(\d+)`))
	assert.Contains(t, page, ">1 in all<")
	assert.Contains(t, s.page("expiries"), "No host holds")
	assert.NotContains(t, s.page("audit"), "db")
}

func TestARequestSaysWhyItWaitsAndAHostWhoLetItIn(t *testing.T) {
	s := signedIn(t)
	admin, _ := s.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "keeper"})
	_, err := pb.NewPolicyServiceClient(admin).SetPolicy(t.Context(), &pb.SetPolicyRequest{Text: "protected_extensions: [pp_role]\n"})
	require.NoError(t, err)
	s.Puppet().Submit("web1", fleettest.CSR(t, "web1", fleettest.NewKey(t), withRole("db")))
	assert.Regexp(t, `(?s)pp_role = <bdi>db<.*Why it waits.*which the policy protects\.`, s.page("./"))
	s.press(s.forms("./")[0], "admit")
	assert.Contains(t, s.page("host?name=web1"), "<dt>Let in by</dt><dd>The admin operator")
}

func TestTheTrailIsSearchedNewestFirst(t *testing.T) {
	s := signedIn(t)
	var ids []string
	for i := range 70 {
		ids = append(ids, fmt.Sprintf("Web%02d", i))
	}
	s.offer(1, ids...)
	s.offer(1, "web0")
	s.decideAll("./?q=web1*", "admit")
	search := func(query string) (found []string) {
		for next := []string{"audit?" + query}; len(next) > 0; {
			page := s.page(next[0])
			found, next = append(found, names(page)...), find(page, `id="older" href="([^"]*)"`)
		}
		return found
	}
	slices.Reverse(ids)
	assert.Equal(t, append([]string{"web0"}, ids...), search("action=offered"))
	assert.Equal(t, ids[50:60], search("by=OPER&q=web*"))
	assert.Equal(t, []string{"Web11", "Web11"}, search("q=wEB11"))
	today := time.Now().UTC()
	assert.Len(t, search("q=web2&from="+today.AddDate(0, 0, -1).Format(time.DateOnly)+"&to="+today.Format(time.DateOnly)), 10)
	assert.Empty(t, search("from="+today.AddDate(0, 0, 2).Format(time.DateOnly)))
	assert.Empty(t, search("to=2001-01-01"))
}

func TestAFrontendThatHasNotReportedHasNoKnownLag(t *testing.T) {
	assert.Regexp(t, `(?s)fe1.*Not connected.*"Lag">Unknown<`, signedIn(t).page("frontends"))
}

func TestARevokedAdminIsToldSo(t *testing.T) {
	s := signedIn(t)
	_, err := s.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "operator", Kind: pb.Kind_KIND_ADMIN}}}})
	require.NoError(t, err)
	assert.Regexp(t, `^Not allowed\n.*was revoked`, s.get("edition").Body)
	assert.Regexp(t, `(?s)dot bad">Not allowed<.*was revoked`, s.get("./").Body)
}

func TestFindingsAreShown(t *testing.T) {
	s := signedIn(t)
	s.Stop()
	s.Options.Autosign = "true"
	s.Start()
	stream, err := s.frontend.Watch(t.Context(), grpc.WaitForReady(true))
	require.NoError(t, err)
	full := finding.Check{Code: "disk", Level: finding.Fault, Fix: "free <some> space"}.Problem(pb.ProblemKind_PROBLEM_KIND_DRIFT, errors.New("the disk is full"))
	require.NoError(t, stream.Send(&pb.WatchRequest{Report: &pb.Report{Problems: []*pb.Problem{full}}}))
	require.Eventually(t, func() bool { return strings.Contains(s.get("health").Body, "the disk is full") }, time.Minute, 10*time.Millisecond)
	assert.Contains(t, s.page("frontends"), "the disk is full")
	page := s.page("health")
	assert.Regexp(t, `>fault<.*>fe1<.*\s.*the disk is full.*free &lt;some&gt; space`, page)
	assert.Regexp(t, `>warning<.*>authority<.*\s.*gets a certificate.*outside a closed network`, page)
}

func TestAFrontendIsInStepOnlyWithoutLagOrFindings(t *testing.T) {
	f := fleet{&pb.StatusResponse{
		Frontends: []*pb.FrontendStatus{
			{Name: "sound", Connected: true},
			{Name: "away"},
			{Name: "slow", Connected: true, Lag: 1},
			{Name: "broken", Connected: true},
			{Name: "blind", Connected: true},
			{Name: "odd", Connected: true},
		},
		Findings: []*pb.HealthFinding{
			{Subject: "broken", Level: finding.Fault},
			{Subject: "hosts", Level: finding.Fault},
			{Subject: "blind", Level: finding.Unknown},
			{Subject: "broken", Level: finding.Warning},
			{Subject: "odd", Level: finding.Warning},
		},
	}}
	var words []string
	for _, frontend := range f.GetFrontends() {
		words = append(words, f.Standing(frontend).Word)
	}
	assert.Equal(t, []string{"In step", "Not connected", "Behind", "Has a fault", "Unknown", "Has a warning"}, words)
	assert.Equal(t, 1, f.InStep())
}

func TestChart(t *testing.T) {
	in := func(year int, month time.Month, hosts uint64) *pb.MonthCount {
		return &pb.MonthCount{Start: timestamppb.New(time.Date(year, month, 1, 0, 0, 0, 0, time.UTC)), Hosts: hosts}
	}
	counts := &pb.CountExpiriesResponse{Months: []*pb.MonthCount{in(2031, 1, 1), in(2032, 2, 100000), in(9999, 12, 7)}}
	c := newChart(counts, time.Date(2031, 1, 31, 0, 0, 0, 0, time.UTC))
	require.Len(t, c.Bars, 14)
	assert.Equal(t, time.February, c.Bars[1].Month.Month())
	assert.Equal(t, []float64{1.5, 0, 100}, []float64{c.Bars[0].Height, c.Bars[1].Height, c.Bars[13].Height})
	assert.Equal(t, []string{"100,008", "7"}, []string{number(c.Total), number(c.Later)})
}

func TestAPageCanTellWhetherItIsOutOfDate(t *testing.T) {
	s := signedIn(t)
	shown := find(s.page("./"), `data-edition="([^"]+)"`)[0]
	assert.Equal(t, shown, s.page("edition"))
	s.ask("web1")
	assert.NotEqual(t, shown, s.page("edition"))
	s.Stop()
	assert.Equal(t, http.StatusServiceUnavailable, s.get("edition").Status)
}

func TestTheConsoleOutlivesTheAuthority(t *testing.T) {
	s := signedIn(t)
	s.ask("web1")
	f := s.forms("./")[0]
	s.Stop()
	down := s.get("./")
	assert.Equal(t, http.StatusServiceUnavailable, down.Status)
	assert.Contains(t, down.Body, "The authority is not answering")
	assert.Contains(t, s.press(f, "admit"), "Not signed")

	s.Start()
	require.Eventually(t, func() bool { return s.get("edition").Status == http.StatusOK }, time.Minute, 10*time.Millisecond)
	assert.Contains(t, s.press(f, "admit"), "Signed: ")
}

func TestAViewerSeesEveryPageAndNoDecision(t *testing.T) {
	s := newSiteOf(t, &pb.Grant{Role: pb.Role_ROLE_VIEWER, Name: "auditor"})
	s.get(s.console.Link())
	s.ask("web1")
	s.Enrol("db1")
	for _, address := range []string{"./", "hosts", "host?name=web1", "host?name=db1", "frontends", "health", "expiries", "rotation", "audit"} {
		page := s.page(address)
		assert.Contains(t, page, "auditor, viewer")
		assert.NotRegexp(t, `method="post"|type="checkbox"`, page, address)
	}
	assert.Contains(t, s.page("audit"), "joined")
	item := find(s.page("./"), `data-item="([^"]*)"`)[0]
	item = strings.Replace(item, "&p=&", "&p="+url.QueryEscape(find(s.page("./"), `class="fingerprint">([^<]+)`)[0])+"&", 1)
	assert.Contains(t, notice(s.press(form{action: "decide", fields: url.Values{"token": {s.console.session.formToken}, "item": {item}}}, "admit")), "has the role viewer")
	assert.Equal(t, []string{"requested"}, s.states("web1"))
}

func TestAPageThatWaitsForTheIndexFetchesItselfAgain(t *testing.T) {
	w, status := httptest.NewRecorder(), &pb.StatusResponse{Caller: &pb.Grant{Name: "operator"}}
	renderProblem(w, view{Page: "hosts", Fleet: &fleet{status}, Edition: edition(status)}, errkind.Unavailable.Errorf("it is indexing"))
	assert.Contains(t, w.Body.String(), "<h1>The authority is busy</h1>")
	assert.Contains(t, w.Body.String(), `data-edition=""`)
}
