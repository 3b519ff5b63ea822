//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/big"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

const (
	spreadLimitMS = 250
	// idleLimit is the percentage of a core below which CPU counts as not measurable.
	idleLimit = 0.1
	// pollInterval is the most that polling adds to a delay. Less would starve the frontends.
	pollInterval = 20 * time.Millisecond
)

// measureFrontends covers target 6, but for Salt.
func (b *bench) measureFrontends(ctx context.Context) error {
	hosts, err := b.agents.next(b.revocations)
	if err != nil {
		return err
	}
	authority, err := b.newAuthority(ctx, ca.RSA4096)
	if err != nil {
		return err
	}
	defer authority.stop()
	_, serials, err := b.enrol(authority.server, hosts)
	if err != nil {
		return err
	}
	log.Printf("starting %d frontends", b.frontends)
	var frontends []*node
	var watchers pool
	for range b.frontends {
		frontend, err := b.newFrontend(ctx, authority, nil)
		if err != nil {
			return err
		}
		defer frontend.stop()
		frontends, watchers = append(frontends, frontend), append(watchers, &client{address: frontend.address, config: frontend.agent})
	}
	admin := &client{address: authority.address, config: authority.admin}
	defer admin.close()
	defer watchers.close()
	var delays []time.Duration
	for n, h := range hosts {
		more, err := spread(authority.server, admin, watchers, h.name, serials[n])
		if err != nil {
			return err
		}
		delays = append(delays, slices.Max(more))
	}
	watchers.close()
	label := fmt.Sprint(b.frontends, " frontends")
	b.limit("6", "From asking for a revocation to the last frontend's CRL, p99", figure{Of: label, Value: milliseconds(percentile(delays, 99)), Unit: "ms"}, spreadLimitMS)
	return b.watchIdle(ctx, label, frontends...)
}

// spread revokes a host, and returns how long each frontend took to serve a CRL with it.
func spread(authority *server, admin *client, watchers pool, name string, serial *big.Int) ([]time.Duration, error) {
	getCRL, crls := authority.getCRL(), make([]string, len(watchers))
	for n, watcher := range watchers {
		body, err := watcher.do(getCRL)
		if err != nil {
			return nil, err
		}
		crls[n] = string(body)
	}
	start, delays := time.Now(), make([]time.Duration, len(watchers))
	if _, err := admin.do(authority.putRevoked(name)); err != nil {
		return nil, err
	}
	err := each(len(watchers), len(watchers), func(_, n int) error {
		for ; time.Since(start) < patience; time.Sleep(pollInterval) {
			if body, err := watchers[n].do(getCRL); err != nil || string(body) != crls[n] {
				delays[n], crls[n] = time.Since(start), string(body)
				return err
			}
		}
		return errors.New("a revocation never reached a frontend")
	})
	if err != nil {
		return nil, err
	}
	if err := authority.checkRevoked(slices.Repeat([]*big.Int{serial}, len(crls)), crls); err != nil {
		return nil, authority.wrong("a frontend's CRL", err)
	}
	return delays, nil
}

func (b *bench) watchIdle(ctx context.Context, label string, frontends ...*node) error {
	log.Print("watching at rest: ", label)
	var pids []int
	for _, frontend := range frontends {
		pids = append(pids, frontend.pids...)
	}
	// What was asked of them last may still be finishing.
	sleep(ctx, b.idle/3)
	before := cpuTime(pids)
	sleep(ctx, b.idle)
	share := float64(cpuTime(pids)-before) / float64(b.idle) / float64(len(frontends))
	if slices.ContainsFunc(frontends, (*node).exited) {
		return fmt.Errorf("%s: a frontend ended while idle", label)
	}
	b.limit("6", "CPU of an idle frontend", figure{Of: label, Value: 100 * share, Unit: "% of a core"}, idleLimit)
	return nil
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
