//go:build interop && linux

package interop

import (
	"bufio"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// screenshotsVariable names a directory for pictures of the pages. docs/console.png is one.
const screenshotsVariable = "FLEETPKI_INTEROP_SCREENSHOTS"

func TestConsoleInChromium(t *testing.T) {
	need(t, "chromium")
	f := startFleet(t, "--key-type", "ec-p256", "--request-rate", "0")
	frontend := f.addFrontend(t, "master1.example.com")
	offer := populate(t, f, frontend)
	b, home, _ := openConsole(t, f.authority.dir)
	b.await(`document.querySelectorAll("article").length == 3`)

	t.Log("a server on another port is sent no cookie")
	neighbour := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprintf(w, "cookie=%q", r.Header.Get("Cookie")) }))
	defer neighbour.Close()
	b.do(chromedp.Navigate(neighbour.URL))
	assert.Equal(t, `cookie=""`, evaluate[string](b, `document.body.textContent`))

	t.Log("a live update moves neither the focus nor a button")
	b.do(chromedp.Navigate(home))
	b.tabTo("Sign web7.example.com")
	const place = `JSON.stringify([document.activeElement.ariaLabel, document.activeElement.getBoundingClientRect()])`
	before := evaluate[string](b, place)
	offer("aaa.example.com", 10)
	f.cli(t, "reject", "api1.example.com").ok(t)
	b.await(`document.querySelector("article").matches(".stale") && document.querySelector("article:last-child h2").textContent == "aaa.example.com"`)
	assert.Equal(t, before, evaluate[string](b, place))
	b.do(chromedp.EmulateViewport(375, 900))
	b.shoot("stale")
	assert.True(t, evaluate[bool](b, `(card => {
		const badge = getComputedStyle(card, "::after");
		return card.getBoundingClientRect().top + parseFloat(badge.top) + parseFloat(badge.height) < card.querySelector("h2").getBoundingClientRect().top;
	})(document.querySelector(".stale"))`), "the badge is clear of the name")
	b.do(chromedp.EmulateViewport(1180, 900))
	assert.Equal(t, "Signed: web7.example.com", b.enter())
	b.shoot("outcome")

	t.Log("hostile ids stay text, and are decided by keyboard")
	// They sort before the other names, so the first button is always one of theirs.
	hostile := []string{`"><img src=x onerror=alert(1)>`, "1\u202emoc.elpmaxe", "2\nlines\r", "...", "3w\u0435b", strings.Repeat("4", 255)}
	for _, id := range hostile {
		offer(id, 11)
	}
	b.do(chromedp.Navigate(home))
	b.shoot("hostile")
	assert.False(t, evaluate[bool](b, `document.querySelector("main img") != null || /\u202e/.test(document.body.textContent) || `+overflows))
	for range hostile {
		b.do(chromedp.Navigate(home))
		b.tabTo("Accept ")
		assert.Contains(t, b.enter(), "Accepted: ")
	}
	states := f.states(t)
	for _, id := range hostile {
		assert.Equal(t, "accepted", states[id], "%q", id)
	}

	t.Log("an open page follows the authority down and up")
	b.do(chromedp.Navigate(home))
	f.authority.stop(t)
	b.await(`document.getElementById("connection").textContent == "No authority"`)
	b.do(chromedp.Navigate(home + "hosts"))
	b.shoot("down")
	f.authority.start(t)
	b.await(`document.querySelector("h1").textContent == "Hosts"`)

	t.Log("revoking works without JavaScript")
	call(b, emulation.SetScriptExecutionDisabled, emulation.SetScriptExecutionDisabledParams{Value: true})
	b.do(chromedp.Navigate(home + "host?name=web7.example.com"))
	b.tabTo("Revoke web7")
	assert.Equal(t, "Revoke web7.example.com?", b.enter())
	b.tabTo("Yes, cut")
	// Enter in the tick box must not press the button.
	b.do(chromedp.KeyEvent(" "), chromedp.KeyEvent(kb.Enter), chromedp.KeyEvent(kb.Tab))
	b.shoot("revoke")
	assert.Equal(t, "Revoked: web7.example.com", b.enter())
	assert.Equal(t, "revoked", f.states(t)["web7.example.com"])
}

func (f *fleet) connectAs(t *testing.T, s *server, role pb.Role) *client.Client {
	t.Helper()
	conn, err := client.Open(s.dir, role, []string{f.grpc})
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// offerThrough returns a way to offer Salt keys in a frontend's name.
func offerThrough(t *testing.T, f *fleet, frontend *server) func(id string, key int) {
	t.Helper()
	master := pb.NewFrontendServiceClient(f.connectAs(t, frontend, pb.Role_ROLE_FRONTEND))
	return func(id string, key int) {
		_, err := master.Offer(t.Context(), &pb.OfferRequest{Keys: []*pb.OfferedKey{{Id: []byte(id), Text: []byte(fleettest.SaltKey(t, key))}}})
		require.NoError(t, err)
	}
}

// populate gives a fleet hosts in each state, and returns a way to offer Salt keys.
func populate(t *testing.T, f *fleet, frontend *server) (offer func(id string, key int)) {
	t.Helper()
	offer = offerThrough(t, f, frontend)
	admin := pb.NewAdminServiceClient(f.connectAs(t, f.authority, pb.Role_ROLE_ADMIN))
	for i := range 40 {
		name := fmt.Sprintf("app%02d.example.com", i)
		frontend.submit(t, name)
		offer(name, 100+i)
		ttl := durationpb.New(time.Duration(1+i*i%23) * 30 * 24 * time.Hour)
		_, err := admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names(name), Ttl: ttl})
		require.NoError(t, err)
	}
	offer("db2.example.com", 1)
	f.cli(t, "accept", "--all").ok(t)
	offer("db2.example.com", 2)
	frontend.submit(t, "web7.example.com")
	csr := fleettest.CSR(t, "api1.example.com", fleettest.NewKey(t), func(r *x509.CertificateRequest) {
		r.DNSNames = []string{"api.example.com"}
		r.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1, 1, 13}, Value: []byte("api")}}
	})
	frontend.call(t, http.MethodPut, requestPath+"api1.example.com", string(csr))
	return offer
}

// openConsole starts a console as the admin of dir, and signs a browser in. It returns the
// address of the first page, and the console's process id.
func openConsole(t *testing.T, dir string) (b browser, home string, pid int) {
	t.Helper()
	console := command(t.Context(), os.Getenv(binaryVariable), "console", "--dir", dir)
	stdout, err := console.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, console.Start())
	t.Cleanup(func() { _ = console.Wait() })
	link, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	b = startBrowser(t)
	b.do(chromedp.EmulateViewport(1180, 900), chromedp.Navigate(strings.TrimSpace(link)))
	b.await(`document.getElementById("summary") != null && document.readyState == "complete"`) // Its scripts add controls.
	return b, evaluate[string](b, `location.href`), console.Process.Pid
}

const overflows = `document.documentElement.scrollWidth > document.documentElement.clientWidth`
