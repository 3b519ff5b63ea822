//go:build interop && linux

package interop

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/require"
)

// browser is one tab of a Chromium with a fresh profile.
type browser struct {
	t   *testing.T
	ctx context.Context
}

func startBrowser(t *testing.T) browser {
	t.Helper()
	path, err := exec.LookPath("chromium")
	require.NoError(t, err)
	options := []chromedp.ExecAllocatorOption{chromedp.ExecPath(path), chromedp.WSURLReadTimeout(patience), chromedp.Flag("no-sandbox", os.Geteuid() == 0)}
	for _, flag := range []string{
		"headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking",
		"disable-component-update", "disable-sync", "disable-dev-shm-usage",
	} {
		options = append(options, chromedp.Flag(flag, true))
	}
	ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	return browser{t, ctx}
}

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	require.NoError(b.t, chromedp.Do(b.ctx, steps...))
}

func call[P any](b browser, command cdp.Command[P, cdp.Empty], params P) {
	b.t.Helper()
	_, err := chromedp.Call(b.ctx, command, params)
	require.NoError(b.t, err)
}

func evaluate[T any](b browser, expression string) T {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](expression))
	require.NoError(b.t, err, expression)
	return value
}

// await bears with errors, which an expression meets while a page loads.
func (b browser) await(condition string) {
	b.t.Helper()
	waitFor(b.t, condition, func() bool {
		holds, err := chromedp.Run(b.ctx, chromedp.Evaluate[bool](condition))
		return err == nil && holds
	})
}

// notices is await for what a page must show in time to be of use.
func (b browser) notices(condition string) {
	b.t.Helper()
	require.Eventually(b.t, func() bool {
		holds, err := chromedp.Run(b.ctx, chromedp.Evaluate[bool](condition))
		return err == nil && holds
	}, noticeWithin, 50*time.Millisecond, condition)
}

// tabTo presses Tab until the focus is on a control whose label starts so.
func (b browser) tabTo(label string) (presses int) {
	b.t.Helper()
	const most = 60
	for presses = 1; presses <= most; presses++ {
		if b.do(chromedp.KeyEvent(kb.Tab)); strings.HasPrefix(b.focus(), label) {
			return presses
		}
	}
	b.t.Fatalf("the keyboard does not reach %q", label)
	return 0
}

// focus returns what the control with the focus is called.
func (b browser) focus() string {
	return evaluate[string](b, `(e => (e.ariaLabel ?? e.labels?.[0]?.textContent ?? e.textContent).trim())(document.activeElement)`)
}

// click follows a link or presses a button with the mouse, and returns the heading of the page that follows.
func (b browser) click(selector string) string {
	b.t.Helper()
	// A page takes no click for a moment after a decision.
	b.await(`document.getAnimations().length == 0`)
	return b.load(chromedp.Click(selector))
}

func (b browser) load(step chromedp.Action[chromedp.Void]) string {
	b.t.Helper()
	_, err := chromedp.RunResponse(b.ctx, step)
	require.NoError(b.t, err)
	return evaluate[string](b, `(document.querySelector("#outcome h2") ?? document.querySelector("h1")).textContent`)
}

// enter presses Enter, and returns the outcome on the page that follows, or else its heading.
func (b browser) enter() string {
	b.t.Helper()
	return b.load(chromedp.KeyEvent(kb.Enter))
}

func (b browser) shoot(name string) {
	b.t.Helper()
	if dir := os.Getenv(screenshotsVariable); dir != "" {
		picture, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
		require.NoError(b.t, err)
		require.NoError(b.t, os.WriteFile(filepath.Join(dir, name+".png"), picture, 0o644))
	}
}
