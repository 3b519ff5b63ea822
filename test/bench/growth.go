//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	mathrand "math/rand/v2"

	"golang.org/x/sync/errgroup"

	"github.com/fleetpki/fleetpki/ca"
)

const (
	memoryLimitMB  = 200
	bytesLimit     = 2500
	enrolmentBatch = 10_000
)

// grown is a fleet that was enrolled over HTTP.
type grown struct {
	fleet
	// cpu is what enrolling all of its hosts took the authority, in milliseconds.
	cpu float64
}

// measureGrowth covers the target growth.
func (b *bench) measureGrowth(ctx context.Context) error {
	size := b.bigFleet
	if b.million {
		size = 1_000_000
	}
	b.note("growth", "One fleet is enrolled, over HTTP and with an RSA-2048 key for each host. The turns against a small fleet and the first sync are "+
		"repeated on it in each run. Its enrolment, the full list, the console and its size are measured once. Memory is RssAnon, read every 10 ms.")
	authority, err := b.newAuthority(ctx, ca.ECP256)
	if err != nil {
		return err
	}
	defer authority.stop()
	g := &grown{fleet: fleet{site: authority.site, label: fmt.Sprint(size, " hosts")}}
	authority.name = g.label
	if err := b.limitMemory(b.limitOnce, "enrolling", g, func() error { return b.grow(authority.server, g, size) }, "serve"); err != nil {
		return err
	}
	b.fail(b.eachRun(func(int) error { return b.compareGrown(ctx, authority.server, g, max(b.fleet, size/100)) }))
	b.fail(b.eachRun(func(int) error {
		return b.limitMemory(b.limit, "a first sync", g, func() error { return b.firstSync(ctx, authority, g) }, "serve", "frontend")
	}))
	b.fail(b.limitMemory(b.limitOnce, "a full list", g, func() error { return b.listGrown(ctx, authority, g) }, "serve", "list"))
	b.fail(b.limitMemory(b.limitOnce, "a console open", g, func() error { return b.browseGrown(ctx, authority, g) }, "serve", "console"))
	authority.stop()
	onDisk, diskErr := g.diskBytes(ctx)
	inUse, useErr := g.storedBytes(ctx)
	if err := errors.Join(diskErr, useErr); err != nil {
		return err
	}
	b.limitOnce("growth", "Store per host, on disk", bytesEach(g.label, onDisk, len(g.names)), bytesLimit)
	b.limitOnce("growth", "Store per host, in use", bytesEach(g.label, inUse, len(g.names)), bytesLimit)
	return nil
}

// limitMemory records the peak of each of these commands during some work.
func (b *bench) limitMemory(record func(target, what string, ours figure, ceiling float64), during string, g *grown, work func() error, commands ...string) error {
	peaks, err := b.peakMemory(work)
	if err != nil {
		return err
	}
	for _, name := range commands {
		var peak figure
		if peaks[name] > 0 {
			peak = figure{Of: g.label, Value: peaks[name], Unit: "MB"}
		}
		what := fmt.Sprintf("Peak memory of `fleetpki %s`, %s", name, during)
		log.Printf("%s, %s", what, peak)
		record("growth", what, peak, memoryLimitMB)
	}
	return nil
}

// grow enrols so many more hosts. It makes each batch's requests while the one before is enrolled.
func (b *bench) grow(s *server, g *grown, count int) error {
	var ready []host
	for left := count; left > 0 || len(ready) > 0; left -= len(ready) {
		var group errgroup.Group
		hosts := ready
		group.Go(func() (err error) {
			ready, err = b.agents.next(min(left, enrolmentBatch))
			return err
		})
		if len(hosts) > 0 {
			group.Go(func() error {
				_, err := b.enrolInto(s, g, hosts)
				return err
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
		log.Printf("%d of %d are enrolled", len(g.names), count)
	}
	return nil
}

func (b *bench) enrolInto(s *server, g *grown, hosts []host) (figure, error) {
	f, _, err := b.enrol(s, hosts)
	g.names, g.cpu = append(g.names, namesOf(hosts)...), g.cpu+f.ServerCPU*float64(len(hosts))
	return f, err
}

// compareGrown takes turns between the big fleet and a new, small one.
func (b *bench) compareGrown(ctx context.Context, large *server, g *grown, smallSize int) error {
	small, err := b.newAuthority(ctx, ca.ECP256)
	if err != nil {
		return err
	}
	defer small.stop()
	small.name = fmt.Sprint(smallSize, " hosts")
	servers, fleets := []*server{large, small.server}, map[*server]*grown{large: g, small.server: {}}
	if err := b.grow(small.server, fleets[small.server], smallSize); err != nil {
		return err
	}
	enrol, err := inTurns(servers, func(s *server, _ int) (figure, error) {
		hosts, err := b.agents.next(max(b.fleet, smallSize/2) / turns)
		if err != nil {
			return figure{}, err
		}
		return b.enrolInto(s, fleets[s], hosts)
	})
	if err != nil {
		return err
	}
	status, err := inTurns(servers, func(s *server, _ int) (figure, error) {
		all, names := fleets[s].names, make([]string, 10*b.fleet)
		for n := range names {
			names[n] = all[mathrand.IntN(len(all))] //nolint:gosec // Any will do.
		}
		return b.readStatus(s, names, b.duration/15)
	})
	flat := goal{AtMost: 1.5}
	b.compare("growth", "CPU per P-256 enrolment", flat, enrol[0].cpuEach(), enrol[1].cpuEach())
	b.compare("growth", "Time per P-256 enrolment", flat, enrol[0].timeEach(), enrol[1].timeEach())
	b.compare("growth", "Time per status read", flat, status[0].timeEach(), status[1].timeEach())
	return err
}

// firstSync counts the CPU of both processes until a new frontend is ready.
func (b *bench) firstSync(ctx context.Context, authority *node, g *grown) error {
	before := cpuTime(authority.pids)
	frontend, err := b.newFrontend(ctx, authority, nil)
	if err != nil {
		return err
	}
	defer frontend.discard()
	sending, taking := cpuTime(authority.pids)-before, cpuTime(frontend.pids)
	log.Printf("first sync of %s: %s, with %s of the authority's CPU and %s of the frontend's", g.label, frontend.startUp, sending, taking)
	b.compare("growth", "A first sync of "+g.label, goal{AtMost: 0.05},
		figure{Of: "authority and frontend", Value: (sending + taking).Seconds(), Unit: "CPU-s"}, figure{Of: "enrolling them", Value: g.cpu / 1000, Unit: "CPU-s"})
	return nil
}

func (b *bench) listGrown(ctx context.Context, authority *node, g *grown) error {
	if _, err := authority.listOnce(g.names); err != nil {
		return err
	}
	list, err := b.cli(ctx, authority, "list", "--all", "--json")
	if err != nil {
		return err
	}
	if err := checkList(list, g.names, "signed", ownHosts+b.runs); err != nil {
		return authority.wrong("full list", err)
	}
	return nil
}

// browseGrown has the authority index its hosts, and sort them in each order.
func (b *bench) browseGrown(ctx context.Context, authority *node, g *grown) error {
	last := g.names[len(g.names)-1]
	return b.browse(ctx, authority, &g.fleet, consolePage{"One of the hosts", "hosts?q=" + last, last + "</bdi>"}, func(at browser, _ figure) error {
		for _, order := range []string{"-state", "ends", "seen", "issuer"} {
			if err := at.load(ctx, consolePage{"Hosts by " + order, "hosts?sort=" + order, ".bench.test"}); err != nil {
				return err
			}
		}
		return nil
	})
}
