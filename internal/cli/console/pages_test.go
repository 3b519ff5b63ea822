package console

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

func names(page string) []string { return find(page, `<bdi>([^<]*)</bdi></a>`) }

func TestPagesShowEveryHostOnce(t *testing.T) {
	s := signedIn(t)
	var want []string
	for i := range 2*namesPerPage + 1 {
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
		for next := []string{""}; len(next) > 0; pages++ {
			page := s.page(list + next[0])
			got, next = append(got, names(page)...), find(page, `href="([^"]*)" rel="next"`)
		}
		assert.Equal(t, want, got)
		assert.Equal(t, 3, pages)
	}
}

func TestSearch(t *testing.T) {
	s := signedIn(t)
	s.Enrol("web1.example.com")
	s.offer(1, "WEB2", "db-web")
	for query, want := range map[string][]string{
		"q=+wEb+": {"WEB2", "db-web", "web1.example.com"}, "q=web*": {"web1.example.com"}, "q=mail": nil,
		"q=web&show=waiting": {"WEB2", "db-web"}, "show=trusted": {"web1.example.com"}, "show=expiring": nil,
	} {
		assert.Equal(t, want, names(s.page("hosts?"+query)), query)
	}
	for address, want := range map[string]int{
		"hosts?q=%ff": http.StatusBadRequest, "hosts?q=" + strings.Repeat("x", 256): http.StatusBadRequest,
		"host?name=..": http.StatusNotFound, "outcome?id=-1": http.StatusNotFound, "revoke?name=operator&kind=KIND_ADMIN": http.StatusBadRequest,
	} {
		assert.Equal(t, want, s.get(address).Status, address)
	}
}

func TestFrontendsAndExpiries(t *testing.T) {
	s := signedIn(t)
	assert.Contains(t, s.page("expiries"), "No host holds")
	end := s.Enrol("web1").Leaf.NotAfter
	assert.Contains(t, s.page("expiries"), "<dt>"+end.Format("Jan 2006")+"</dt><dd>1</dd>")
	assert.Regexp(t, `(?s)fe1.*Not connected`, s.page("frontends"))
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
	require.Eventually(t, func() bool { return strings.Contains(s.get("frontends").Body, "the disk is full") }, time.Minute, 10*time.Millisecond)
	page := s.page("frontends")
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
	f.Findings = nil
	assert.Zero(t, f.InStep(), "an authority that keeps no findings vouches for nothing")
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
	assert.Contains(t, s.press(f, "sign"), "Not signed")

	s.Start()
	require.Eventually(t, func() bool { return s.get("edition").Status == http.StatusOK }, time.Minute, 10*time.Millisecond)
	assert.Contains(t, s.press(f, "sign"), "Signed: ")
}
