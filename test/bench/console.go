//go:build linux

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math"
	"net/http"
	"net/http/cookiejar"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/flow"
)

// consolePage is an address of the console, and a text that shows that it has found what it should.
type consolePage struct{ what, address, shows string }

func consolePages(size int) []consolePage {
	some, end := fleetName(size/2), time.Now().UTC().AddDate(10, 0, 0)
	return []consolePage{
		{"Waiting", "", waitingNames[0]},
		{"Hosts", "hosts", fleetName(0)},
		{"Hosts, the last page", "hosts?page=1000000", `<a id="next">`},
		{"Hosts by part of a name", "hosts?q=RETIRED", fleetName(1)},
		{"Hosts by part of a name, finding one", "hosts?q=" + some, some + "</bdi>"},
		{"Hosts by end, finding none", "hosts?ends=7d", "No host matches"},
		{"Hosts by a glob", "hosts?q=host1*.live.*", fleetName(10)},
		{"Hosts by state", "hosts?show=trusted&sort=-state", ".test"},
		{"Hosts by end", "hosts?sort=ends&ends=from-" + end.AddDate(-1, 0, 0).Format("2006-01"), ".test"},
		{"Hosts by last seen", "hosts?seen=not-7d&sort=seen", ".test"},
		{"Hosts by issuer", "hosts?sort=issuer&kind=puppet", ".test"},
		{"Hosts by master, finding none", "hosts?master=none&sort=master", "No host matches"},
		{"Hosts by fact", "hosts?fact=pp_role%3Drole3&sort=fact", "role3"},
		{"One host", "host?name=" + some, "An import"},
		{"Frontends", "frontends", "No frontend"},
		{"Health", "health", "findings"},
		{"Expiries", "expiries", "in all"},
		{"Rotation, under way", "rotation", "have never said"},
		{"Audit", "audit", "ca rotated"},
		{"Audit of one name", "audit?q=" + some, some + "</bdi>"},
		{"Audit, one step of a search that finds nothing", "audit?by=nobody", `id="further"`},
	}
}

// browser is signed in to a console.
type browser struct {
	*fleet
	client *http.Client
	home   string
	pids   []int
}

func (b browser) get(ctx context.Context, address string) (http.Header, string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, "", err
	}
	response, err := b.client.Do(request)
	if err != nil {
		return nil, "", err
	}
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("the console answered %s", response.Status)
	}
	return response.Header, string(page), err
}

func (b browser) load(ctx context.Context, page consolePage) error {
	_, text, err := b.get(ctx, b.home+page.address)
	if err == nil && !strings.Contains(text, page.shows) {
		err = fmt.Errorf("%s: the page does not show %q", page.what, page.shows)
	}
	return err
}

// measureConsole covers target 9.
func (b *bench) measureConsole(ctx context.Context) error {
	return b.withConsole(ctx, &fleet{size: b.fleet}, func(small browser, smallFirst figure) error {
		return b.withConsole(ctx, &fleet{size: b.bigFleet}, func(large browser, largeFirst figure) error {
			b.compare("9", "The first page, while the authority indexes its hosts", goal{}, largeFirst, smallFirst)
			for i, page := range consolePages(0) {
				rates, err := inTurns([]browser{large, small}, func(at browser, _ int) (figure, error) {
					return rate(page.what, at.label, at.pids, func() (int, error) {
						return parallel(1, math.MaxInt, b.duration/10, func(_, _ int) error { return at.load(ctx, consolePages(at.size)[i]) })
					})
				})
				if err != nil {
					return err
				}
				b.compare("9", page.what, goal{AtMost: 2}, rates[0].timeEach(), rates[1].timeEach())
			}
			return nil
		})
	})
}

// withConsole imports a fleet, begins a rotation in it, and runs its authority and a console for as long as use takes.
func (b *bench) withConsole(ctx context.Context, f *fleet, use func(at browser, firstPage figure) error) error {
	if err := b.importFleet(ctx, f); err != nil {
		return err
	}
	return b.withFleet(ctx, f, nil, func(authority *node) error {
		if _, err := b.cli(ctx, authority, "ca", "rotate", "publish", "--key-type", string(ca.ECP256)); err != nil {
			return err
		}
		return b.browse(ctx, authority, f, consolePages(f.size)[0], use)
	})
}

// browse runs a console for as long as use takes, which begins once the first page shows what it should.
func (b *bench) browse(ctx context.Context, authority *node, f *fleet, first consolePage, use func(at browser, firstPage figure) error) error {
	cmd := command(ctx, nil, b.binary, "console", "--dir", authority.dir)
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	console, err := b.startDaemon(cmd)
	if err != nil {
		return err
	}
	defer console.stop()
	link, err := bufio.NewReader(stdout).ReadString('\n')
	jar, jarErr := cookiejar.New(nil)
	if err = errors.Join(err, jarErr); err != nil {
		return err
	}
	at := browser{fleet: f, client: &http.Client{Jar: jar}, pids: append([]int{cmd.Process.Pid}, authority.pids...)}
	entered, _, err := at.get(ctx, strings.TrimSpace(link))
	if err != nil {
		return err
	}
	origin, _, _ := strings.Cut(link, "/enter")
	_, path, _ := strings.Cut(entered.Get("Refresh"), "url=")
	at.home = origin + path

	log.Print("indexing ", f.label)
	began := time.Now()
	for err = at.load(ctx, first); err != nil && time.Since(began) < patience && flow.Sleep(ctx, 100*time.Millisecond); {
		err = at.load(ctx, first)
	}
	if err != nil {
		return err
	}
	return use(at, figure{Of: f.label, Value: milliseconds(time.Since(began)), Unit: "ms"})
}
