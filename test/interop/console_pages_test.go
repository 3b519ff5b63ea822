//go:build interop && linux

package interop

import (
	"fmt"
	"testing"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// cutOff returns the text of each cell and fact that cannot be read without scrolling sideways.
const cutOff = `[...document.querySelectorAll("main :is(td, dd, h2, li, select, button)")].filter((e) => {
	const box = e.getBoundingClientRect();
	return e.textContent.trim() && !e.closest("details") && (!e.checkVisibility() || box.right > innerWidth || e.scrollWidth > e.clientWidth + 5);
}).map((e) => e.textContent.trim())`

func TestEachConsolePageByMouseAndByKeyboard(t *testing.T) {
	need(t, "chromium")
	f := startFleet(t, "--key-type", "ec-p256", "--request-rate", "0")
	populate(t, f, f.addFrontend(t, "master1.example.com"))
	f.cli(t, "revoke", "app03.example.com").ok(t)
	f.cli(t, "ca", "rotate", "publish", "--key-type", "ec-p256").ok(t)
	f.addFrontend(t, "master2.example.com").stop(t)
	b, home, _ := openConsole(t, f.loginFarAway(t, "admin"))
	sections := []struct{ link, address, heading string }{
		{"Hosts", "hosts", "Hosts"},
		{"Frontends", "frontends", "Frontends"},
		{"Health", "health", "Health"},
		{"Expiries", "expiries", "Expiries"},
		{"Rotation", "rotation", "Rotation"},
		{"Audit", "audit", "Audit trail"},
		{"Waiting", "./", "Waiting for a decision"},
	}

	backgrounds := map[string]bool{}
	for _, look := range []struct {
		scheme   string
		width    int64
		keyboard bool
	}{{"dark", 375, false}, {"light", 375, true}, {"dark", 1180, true}, {"light", 1180, false}} {
		call(b, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: look.scheme}}})
		b.do(chromedp.EmulateViewport(look.width, 900))
		follow := func(label, selector string) string {
			if !look.keyboard {
				return b.click(selector)
			}
			b.tabTo(label)
			return b.enter()
		}
		check := func(name string) {
			b.shoot(fmt.Sprintf("%s-%s-%d", name, look.scheme, look.width))
			assert.False(t, evaluate[bool](b, overflows), "%s at %d", name, look.width)
			assert.Empty(t, evaluate[[]string](b, cutOff), "%s at %d", name, look.width)
		}
		b.do(chromedp.Navigate(home + "hosts?q=app03"))
		require.Equal(t, "app03.example.com", follow("app03", "tbody a"))
		check("Host")
		require.Equal(t, "Clean app03.example.com?", follow("Clean app03", "[value=clean]"))
		check("Review")
		for _, section := range sections {
			require.Equal(t, section.heading, follow(section.link, fmt.Sprintf("nav [href=%q]", section.address)))
			check(section.link)
		}
		backgrounds[evaluate[string](b, `getComputedStyle(document.documentElement).backgroundColor`)] = true
	}
	assert.Len(t, backgrounds, 2)

	t.Log("a month leads to its hosts, and a heading turns their order round")
	const ends = `[...document.querySelectorAll("[data-label=Expires]")].map((cell) => cell.textContent)`
	b.do(chromedp.Navigate(home + "expiries"))
	b.click("rect")
	assert.NotEmpty(t, evaluate[[]string](b, ends))
	assert.Equal(t, "Expires", evaluate[string](b, `document.querySelector("[aria-sort=ascending]").textContent`))
	b.click("[aria-sort] a")
	assert.Contains(t, evaluate[string](b, `location.search`), "sort=-ends")

	t.Log("the trail is searched by keyboard")
	b.do(chromedp.Navigate(home + "audit"))
	b.tabTo("Search by name")
	b.do(chromedp.KeyEvent("APP03"))
	b.enter()
	assert.Regexp(t, `app03.example.com.*\s+revoked`, evaluate[string](b, `document.querySelector("tbody tr").innerText`))

	t.Log("a rotation is held up only by those that have yet to move")
	f.cli(t, "ca", "rotate", "activate", "--force").ok(t)
	b.do(chromedp.Navigate(home + "rotation"))
	b.await(says("Yet to move") + " && " + says("Still on the old CA, frontend") + " && !" + says("Still on the old CA, authority"))

	t.Log("a viewer has no button but Search")
	b, home, _ = openConsole(t, f.loginFarAway(t, "viewer"))
	for _, address := range []string{"", "hosts", "host?name=app01.example.com"} {
		b.do(chromedp.Navigate(home + address))
		assert.Subset(t, []string{"Search"}, evaluate[[]string](b, `[...document.querySelectorAll("button, .button, [type=checkbox]")].map((e) => e.textContent)`))
	}
}

func TestConsoleSignsFortyInThreePageLoads(t *testing.T) {
	need(t, "chromium")
	f := startFleet(t, "--key-type", "ec-p256", "--request-rate", "0")
	submit := func(prefix string, n int) {
		for i := range n {
			f.authority.submit(t, fmt.Sprintf("%s%02d", prefix, i))
		}
	}
	submit("web", 40)
	b, home, _ := openConsole(t, f.loginFarAway(t, "admin"))
	// That was the first page, and each enter loads one more.
	b.tabTo("Select all")
	b.do(chromedp.KeyEvent(" "))
	require.Equal(t, "Sign these 40?", b.enter())
	assert.Equal(t, 40, evaluate[int](b, `document.querySelectorAll("main .fingerprint").length`))
	b.tabTo("Skip to the decision")
	b.do(chromedp.KeyEvent("\r"))
	b.tabTo("Sign 40")
	b.shoot("forty")
	require.Equal(t, "Signed: all 40", b.enter())
	assert.Len(t, f.list(t, "--all"), 40)
	assert.Empty(t, f.list(t))

	t.Log("after a decision the admin is where they were")
	submit("db", 80)
	b.do(chromedp.Navigate(home + "?q=DB&page=2"))
	evaluate[bool](b, `document.querySelector("[aria-label='Sign db70']").focus(), true`)
	scrolled := evaluate[float64](b, `scrollY`)
	require.Equal(t, "Signed: db70", b.enter())
	b.await(`document.activeElement.ariaLabel?.startsWith("Select db71") ?? false`)
	assert.InDelta(t, scrolled, evaluate[float64](b, `scrollY`), 50)
	assert.Equal(t, 1, b.tabTo("Sign db71"))

	t.Log("and after a review, cancelled or not, also when a request has come before that place")
	for _, name := range []string{"db55", "db75"} {
		evaluate[bool](b, fmt.Sprintf(`document.querySelector("[aria-label^='Select %s']").focus(), true`, name))
		b.do(chromedp.KeyEvent(" "))
	}
	require.Equal(t, "Sign these 2?", b.enter())
	b.click("#confirm a")
	b.await(`document.activeElement.ariaLabel?.startsWith("Select db75") ?? false`)
	b.do(chromedp.KeyEvent(" "))
	require.Equal(t, "Sign db75?", b.enter())
	f.authority.submit(t, "db60a")
	require.Equal(t, "Signed: db75", b.click("#confirm button"))
	b.await(`document.activeElement.ariaLabel?.startsWith("Select db76") ?? false`)

	t.Log("a request that new ones push to the next page is not out of date")
	b.do(chromedp.Navigate(home))
	submit("app", 2)
	f.cli(t, "reject", "db49").ok(t)
	b.await(says("app01") + ` && document.querySelector(".stale") != null`)
	assert.Equal(t, []string{"db49"}, evaluate[[]string](b, `[...document.querySelectorAll(".stale h2")].map((name) => name.textContent)`))

	t.Log("a revoked admin is told so")
	f.cli(t, "revoke", "--kind", "admin", "remote").ok(t)
	b.await(`document.getElementById("connection").textContent == "Not allowed" && ` + says("was revoked"))
}
