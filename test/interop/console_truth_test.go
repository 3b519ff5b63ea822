//go:build interop && linux

package interop

import (
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	// showsGreen holds while anything on the page is drawn in the colour of good news.
	showsGreen = `(() => {
		const probe = document.body.appendChild(document.createElement("i"));
		probe.style.color = "var(--good)";
		const green = getComputedStyle(probe).color;
		probe.remove();
		return [...document.querySelectorAll("body *")].some((e) =>
			[getComputedStyle(e).color, getComputedStyle(e).borderLeftColor, getComputedStyle(e, "::before").backgroundColor].includes(green));
	})()`
	// noticeWithin is many times what the console needs, and less than a page that hangs would take.
	noticeWithin = 45 * time.Second
)

func says(text string) string { return fmt.Sprintf(`document.body.innerText.includes(%q)`, text) }

func TestConsoleUpdatesATableThatIsInUse(t *testing.T) {
	need(t, "chromium")
	f := startFleet(t, "--key-type", "ec-p256")
	frontend := f.addFrontend(t, "master1.example.com")
	frontend.submit(t, "web1")
	b, home, _ := openConsole(t, f.authority.dir)

	t.Log("a click in the table, and then a selection in it")
	b.do(chromedp.Navigate(home + "frontends"))
	b.await(says("In step"))
	b.do(chromedp.Click("tbody td"))
	frontend.stop(t)
	b.notices(says("Not connected") + " && !" + says("In step"))
	evaluate[bool](b, `getSelection().selectAllChildren(document.querySelector("tbody td")), true`)
	frontend.start(t)
	b.notices(says("In step"))
	assert.Equal(t, "master1.example.com", evaluate[string](b, `getSelection().toString()`))

	t.Log("the focus and a tick stay with their host while rows come before it")
	b.do(chromedp.Navigate(home + "hosts"))
	b.do(chromedp.Click("tbody input"))
	evaluate[bool](b, `document.querySelector("tbody a").focus(), true`)
	frontend.submit(t, "app1")
	b.notices(says("app1"))
	assert.Equal(t, "web1", b.focus())
	assert.Equal(t, "Sign web1?", b.click("#selection button"))
}

func TestConsoleReportsADoubleClickAsOneDecision(t *testing.T) {
	need(t, "chromium")
	f := startFleet(t, "--key-type", "ec-p256")
	offer := offerThrough(t, f, f.addFrontend(t, "master1.example.com"))
	b, home, _ := openConsole(t, f.loginFarAway(t, "admin"))

	// The second click comes while the first is being checked, is being stored, or has been stored.
	for n, gap := range []time.Duration{30 * time.Millisecond, 140 * time.Millisecond, 230 * time.Millisecond} {
		name := func(word string) string { return fmt.Sprint(word, n) }
		f.authority.submit(t, name("web"))
		f.authority.submit(t, name("spam"))
		offer(name("db"), n)
		for _, step := range []struct{ verb, name, heading, state string }{
			{"admit", name("web"), "Signed", "signed"},
			{"admit", name("db"), "Accepted", "accepted"},
			{"reject", name("spam"), "Rejected", ""},
			{"revoke", name("web"), "Revoked", "revoked"},
		} {
			b.do(chromedp.Navigate(home + "host?name=" + step.name))
			if step.verb == "revoke" {
				b.click("[value=revoke]")
				b.do(chromedp.Click("[name=confirmed]"))
			}
			// The page times the clicks, since the browser takes no commands while a form is being sent.
			evaluate[int](b, fmt.Sprintf(`setTimeout(() => { const button = document.querySelector("[value=%s]"); button.click(); setTimeout(() => button.click(), %d) })`,
				step.verb, gap.Milliseconds()))
			b.await(`document.getElementById("outcome") != null`)
			assert.Equal(t, step.heading+": "+step.name, evaluate[string](b, `document.querySelector("#outcome h2").textContent`), gap)
			assert.Equal(t, step.state, f.states(t)[step.name])
		}
	}
}

func TestConsoleShowsNothingGreenThatItCannotConfirm(t *testing.T) {
	need(t, "chromium")
	for _, tt := range []struct {
		name    string
		console bool
		signal  syscall.Signal
	}{
		{"authority down", false, syscall.SIGKILL},
		{"authority hangs", false, syscall.SIGSTOP},
		{"console down", true, syscall.SIGKILL},
		{"console hangs", true, syscall.SIGSTOP},
	} {
		t.Run(tt.name, func(t *testing.T) {
			f := startFleet(t, "--key-type", "ec-p256")
			f.addFrontend(t, "master1.example.com")
			b, home, pid := openConsole(t, f.authority.dir)
			if !tt.console {
				pid = f.authority.pid
			}
			b.do(chromedp.Navigate(home + "frontends"))
			b.await(says("In step") + " && " + showsGreen)

			require.NoError(t, syscall.Kill(pid, tt.signal))
			b.notices("!" + says("In step") + " && !" + showsGreen + " && " + says("out of date"))
			b.shoot(tt.name)

			switch {
			case tt.signal == syscall.SIGSTOP:
				require.NoError(t, syscall.Kill(pid, syscall.SIGCONT))
			case tt.console:
				return // Its session has ended with it.
			default:
				<-f.authority.ended
				f.authority.start(t)
			}
			b.await(says("In step") + " && " + showsGreen + " && !" + says("out of date"))
		})
	}
}

func TestConsoleSaysWhenARevocationIsInForce(t *testing.T) {
	need(t, "chromium")
	f := startFleet(t, "--key-type", "ec-p256")
	frontend := f.addFrontend(t, "master1.example.com")
	frontend.submit(t, "web1")
	f.cli(t, "sign", "web1").ok(t)
	frontend.stop(t)
	b, home, _ := openConsole(t, f.authority.dir)
	b.do(chromedp.Navigate(home + "host?name=web1"))
	b.click("[value=revoke]")
	b.do(chromedp.Click("[name=confirmed]"))
	b.do(chromedp.Click("[value=revoke]"))
	const isGood = `document.getElementById("outcome").matches(".good")`
	b.notices(says("not known to be in force") + " && " + says("master1.example.com") + " && !" + isGood)
	b.shoot("not in force")
	frontend.start(t)
	b.await(says("In force at every frontend: master1.example.com") + " && !" + says("not known to be") + " && " + isGood)
}

// loginFarAway returns the directory of an admin or a viewer whose authority is 50 ms away.
func (f *fleet) loginFarAway(t *testing.T, role string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	token := writeFile(t, t.TempDir(), "token", f.cli(t, "token", "create", "--role", role, "--name", "remote").ok(t))
	fleetpki(t, dir, "login", "--authority", farAway(t, f.grpc, 50*time.Millisecond), "--token-file", token).ok(t)
	return dir
}

// farAway returns an address through which each byte takes so long to reach target, and as long to come back.
func farAway(t *testing.T, target string, delay time.Duration) string {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	carry := func(to, from net.Conn) {
		defer to.Close()
		_, _ = io.Copy(slowWriter{to, delay}, from)
	}
	go func() {
		for {
			near, err := l.Accept()
			if err != nil {
				return
			}
			if far, err := net.Dial("tcp", target); err == nil {
				go carry(far, near)
				go carry(near, far)
			}
		}
	}()
	return l.Addr().String()
}

type slowWriter struct {
	io.Writer
	delay time.Duration
}

func (w slowWriter) Write(data []byte) (int, error) {
	time.Sleep(w.delay)
	return w.Writer.Write(data)
}
