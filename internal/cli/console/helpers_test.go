package console

import (
	"context"
	"html"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// site is an authority, a console on it, and a browser.
type site struct {
	*fleettest.Authority
	t        *testing.T
	console  *Console
	browser  *http.Client
	frontend pb.FrontendServiceClient
}

// newSite has not opened the link yet. Patterns limit the console's admin.
func newSite(t *testing.T, patterns ...string) *site {
	t.Helper()
	return newSiteOf(t, &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "operator", Patterns: patterns})
}

func newSiteOf(t *testing.T, user *pb.Grant) *site {
	t.Helper()
	t.Parallel()
	a := fleettest.StartAuthority(t)
	admin, _ := a.Join(user)
	frontend, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"})
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	c, err := New(admin, l)
	require.NoError(t, err)
	ended := make(chan error)
	go func() { ended <- c.Serve(t.Context(), slog.New(slog.DiscardHandler)) }()
	t.Cleanup(func() { require.NoError(t, <-ended) })
	jar, err := cookiejar.New(nil)
	require.NoError(t, err)
	return &site{a, t, c, &http.Client{Jar: jar}, pb.NewFrontendServiceClient(frontend)}
}

func signedIn(t *testing.T, patterns ...string) *site {
	t.Helper()
	s := newSite(t, patterns...)
	require.Equal(t, http.StatusOK, s.get(s.console.Link()).Status)
	return s
}

// request takes an address as a page would give it.
func (s *site) request(ctx context.Context, method, address string, form url.Values) *http.Request {
	s.t.Helper()
	base, err := url.Parse(s.console.session.origin() + s.console.session.path)
	require.NoError(s.t, err)
	target, err := base.Parse(address)
	require.NoError(s.t, err)
	r, err := http.NewRequestWithContext(ctx, method, target.String(), strings.NewReader(form.Encode()))
	require.NoError(s.t, err)
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	return r
}

func (s *site) do(client *http.Client, r *http.Request) fleettest.Reply {
	s.t.Helper()
	response, err := client.Do(r)
	require.NoError(s.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(s.t, err)
	return fleettest.Reply{Status: response.StatusCode, Header: response.Header, Body: string(body)}
}

func (s *site) get(address string) fleettest.Reply {
	s.t.Helper()
	return s.do(s.browser, s.request(s.t.Context(), http.MethodGet, address, nil))
}

func (s *site) page(address string) string {
	s.t.Helper()
	reply := s.get(address)
	require.Equal(s.t, http.StatusOK, reply.Status, reply.Body)
	return reply.Body
}

// find returns the first group of each match, as text.
func find(page, pattern string) []string {
	var found []string
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(page, -1) {
		found = append(found, html.UnescapeString(match[1]))
	}
	return found
}

type form struct {
	action string
	fields url.Values
	// approvals are the values of its boxes that approve.
	approvals []string
}

func formsIn(page, action string) []form {
	var forms []form
	for _, markup := range find(page, `(?s)(<form[^>]* action="`+action+`".*?</form>)`) {
		f := form{action, url.Values{}, find(markup, `name="approved" value="([^"]*)"`)}
		for _, name := range []string{"token", "back", "item"} {
			f.fields[name] = find(markup, `type="hidden" name="`+name+`" value="([^"]*)"`)
		}
		forms = append(forms, f)
	}
	return forms
}

// forms returns those of a page that decide.
func (s *site) forms(address string) []form {
	s.t.Helper()
	return formsIn(s.page(address), "decide")
}

// approved ticks every box of a form.
func (f form) approved() form {
	f.fields = maps.Clone(f.fields)
	f.fields["approved"], f.fields["confirmed"] = f.approvals, []string{"yes"}
	return f
}

// press submits a form and returns the page that follows.
func (s *site) press(f form, verb string) string {
	s.t.Helper()
	f.fields.Set("verb", verb)
	return s.do(s.browser, s.request(s.t.Context(), http.MethodPost, f.action, f.fields)).Body
}

// review ticks every box of a list, and returns the page that reviews them.
func (s *site) review(address, verb string) string {
	s.t.Helper()
	page := s.page(address)
	f := formsIn(page, "select")[0]
	f.fields["item"] = append(f.fields["item"], find(page, `form="selection" name="item" value="([^"]*)"`)...)
	return s.press(f, verb)
}

// decideAll approves and confirms what a review offers.
func (s *site) decideAll(address, verb string) string {
	s.t.Helper()
	return s.press(formsIn(s.review(address, verb), "decide")[0].approved(), verb)
}

// notice returns the outcome that a page shows.
func notice(page string) string {
	return strings.Join(find(page, `(?s)(<aside id="outcome".*</aside>)`), "")
}

func (s *site) offer(key int, ids ...string) {
	s.t.Helper()
	request := &pb.OfferRequest{}
	for _, id := range ids {
		request.Keys = append(request.Keys, &pb.OfferedKey{Id: []byte(id), Text: []byte(fleettest.SaltKey(s.t, key))})
	}
	reply, err := s.frontend.Offer(s.t.Context(), request)
	require.NoError(s.t, err)
	for _, result := range reply.GetResults() {
		require.Empty(s.t, result.GetRefusal())
	}
}

func (s *site) ask(name string) {
	s.t.Helper()
	require.Equal(s.t, http.StatusOK, s.Puppet().Submit(name, fleettest.CSR(s.t, name, fleettest.NewKey(s.t))).Status)
}

// states asks the authority, not the console.
func (s *site) states(name string) []string {
	s.t.Helper()
	known, err := s.Admin.Show(s.t.Context(), &pb.ShowRequest{Name: name})
	require.NoError(s.t, err)
	var states []string
	for _, entry := range known.GetEntries() {
		states = append(states, word(entry.GetState()))
	}
	return states
}
