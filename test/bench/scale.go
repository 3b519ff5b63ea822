//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"fmt"
	"log"
	"math"
	"math/big"
	mathrand "math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

const (
	heapLimitMB = 100
	starts      = 7
)

// fleet is an imported fleet, and what was measured of it.
type fleet struct {
	site
	size  int
	label string
	// names are shuffled, so that reads jump about the store.
	names []string

	startUp, status, waiting, enrol, revoke, bareCRL, ownCRL, growth figure
	importHeap, listHeap, snapshotHeap, frontendHeap, revokeHeap     figure
}

// measureScale covers target 5.
func (b *bench) measureScale(ctx context.Context) error {
	small, large := &fleet{size: b.fleet}, &fleet{size: b.bigFleet}
	// Each step takes both fleets in turn, so that both meet the same machine.
	both := func(step func(context.Context, *fleet) error) func() error {
		return func() error { return errors.Join(step(ctx, small), step(ctx, large)) }
	}
	load := func() error { return b.loadFleets(ctx, small, large) }
	for _, step := range []func() error{both(b.importFleet), both(b.timeStartUp), both(b.traceFleet), load, both(b.revokeInFleet)} {
		if err := step(); err != nil {
			return err
		}
	}
	flat := goal{AtMost: 1.5}
	b.compare("5", "Time per P-256 enrolment", flat, large.enrol.timeEach(), small.enrol.timeEach())
	b.compare("5", "Time per status read", flat, large.status.timeEach(), small.status.timeEach())
	b.compare("5", "Time to list five waiting requests", flat, large.waiting.timeEach(), small.waiting.timeEach())
	b.compare("5", "Start-up", flat, large.startUp, small.startUp)
	b.limit("5", "Peak heap, import", large.importHeap, heapLimitMB)
	b.limit("5", "Peak heap, full list", large.listHeap, heapLimitMB)
	b.limit("5", "Peak heap, first sync: frontend", large.frontendHeap, heapLimitMB)
	b.limit("5", "Peak heap, first sync: authority", large.snapshotHeap, heapLimitMB)
	b.limit("5", "Peak heap, revoking half", large.revokeHeap, heapLimitMB)
	b.compare("5", "One more revocation and its CRL, with half revoked", flat, large.revoke.timeEach(), large.bareCRL.timeEach())
	b.compare("5", "One more revocation and its CRL, with half revoked", goal{}, large.revoke.timeEach(), large.ownCRL.timeEach())
	b.compare("5", "Store growth per revocation, with half revoked", flat, large.growth, small.growth)
	return nil
}

func (b *bench) importFleet(ctx context.Context, f *fleet) error {
	return b.importInto(ctx, b.database, f)
}

func (b *bench) importInto(ctx context.Context, db *database, f *fleet) error {
	f.label = fmt.Sprint(f.size, " hosts")
	for _, n := range mathrand.Perm(f.size) {
		f.names = append(f.names, fleetName(n))
	}
	source, err := b.fleetSource(f.size)
	if err != nil {
		return err
	}
	if f.site, err = b.newSite(db); err != nil {
		return err
	}
	log.Print("importing ", f.label)
	_, trace, err := output(command(ctx, traceHeap, b.binary, append([]string{"import", "puppet", source}, f.flags()...)...))
	f.importHeap = peakHeap(f.label, trace)
	// Or the source's files would be written back during a measurement.
	syscall.Sync()
	return err
}

// withFleet runs the fleet's authority for as long as use takes.
func (b *bench) withFleet(ctx context.Context, f *fleet, env []string, use func(*node) error) error {
	authority, err := b.serve(ctx, f.site, ca.ECP256, env)
	if err != nil {
		return err
	}
	defer authority.stop()
	authority.name = f.label
	return use(authority)
}

func (b *bench) timeStartUp(ctx context.Context, f *fleet) error {
	times := make([]time.Duration, starts)
	for n := range times {
		err := b.withFleet(ctx, f, nil, func(authority *node) error {
			times[n] = authority.startUp
			return nil
		})
		if err != nil {
			return err
		}
	}
	f.startUp = figure{Of: f.label, Value: milliseconds(percentile(times, 50)), Unit: "ms"}
	return nil
}

// traceFleet starts an authority for each figure, since a trace tells only a process's peak.
func (b *bench) traceFleet(ctx context.Context, f *fleet) error {
	if f.size != b.bigFleet {
		return nil
	}
	log.Print("tracing the heap with ", f.label)
	err := b.withFleet(ctx, f, traceHeap, func(authority *node) error {
		c := &client{address: authority.address, config: authority.admin}
		defer c.close()
		overHTTP, err := c.do(authority.getJSON("certificate_statuses/any"))
		if err != nil {
			return err
		}
		overGRPC, err := b.cli(ctx, authority, "list", "--all", "--json")
		if err != nil {
			return err
		}
		f.listHeap = peakHeap(f.label, authority.logged())
		for _, list := range [][]byte{overHTTP, overGRPC} {
			if err := checkList(list, f.names, "signed", len(waitingNames)); err != nil {
				return authority.wrong("full list", err)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return b.withFleet(ctx, f, traceHeap, func(authority *node) error {
		frontend, err := b.newFrontend(ctx, authority, traceHeap)
		if err != nil {
			return err
		}
		frontend.stop()
		f.frontendHeap, f.snapshotHeap = peakHeap(f.label, frontend.logged()), peakHeap(f.label, authority.logged())
		return nil
	})
}

func (b *bench) loadFleets(ctx context.Context, small, large *fleet) error {
	hosts, err := b.agents.next(b.fleet)
	if err != nil {
		return err
	}
	return b.withFleet(ctx, small, nil, func(first *node) error {
		return b.withFleet(ctx, large, nil, func(second *node) error {
			servers, names := []*server{first.server, second.server}, map[*server][]string{first.server: small.names, second.server: large.names}
			status, statusErr := inTurns(servers, func(s *server, turn int) (figure, error) {
				// Each turn starts elsewhere, or a large fleet would be read only in part.
				all, start := names[s], turn*len(names[s])/turns
				return b.readStatus(s, slices.Concat(all[start:], all[:start]), b.duration/3)
			})
			waiting, waitingErr := inTurns(servers, func(s *server, _ int) (figure, error) { return b.listWaiting(s) })
			enrol, enrolErr := b.enrolInTurns(servers, hosts)
			for i, f := range []*fleet{small, large} {
				f.status, f.waiting, f.enrol = status[i], waiting[i], enrol[i]
			}
			return errors.Join(statusErr, waitingErr, enrolErr)
		})
	})
}

func (b *bench) listWaiting(s *server) (figure, error) {
	requests := [][]byte{s.getJSON("certificate_statuses/any?state=requested")}
	return s.read("list waiting", s.admin, 1, b.duration/3, requests, func(_ int, body []byte) error {
		return checkList(body, waitingNames, "requested", 0)
	})
}

// revokeInFleet revokes half of the fleet at once, and then a few more one by one.
func (b *bench) revokeInFleet(ctx context.Context, f *fleet) error {
	log.Print("revoking half of ", f.label)
	err := b.withFleet(ctx, f, traceHeap, func(authority *node) error {
		_, err := b.cli(ctx, authority, "revoke", "--kind", "puppet", "--yes", retiredHosts)
		f.revokeHeap = peakHeap(f.label, authority.logged())
		return err
	})
	if err != nil {
		return err
	}
	before, err := f.storedBytes(ctx)
	if err != nil {
		return err
	}
	if err := b.withFleet(ctx, f, nil, func(authority *node) error { return b.revokeOneByOne(authority.server, f) }); err != nil {
		return err
	}
	after, err := f.storedBytes(ctx)
	f.growth = figure{Of: f.label, Value: float64(after-before) / float64(b.revocations), Unit: "bytes"}
	return err
}

func (b *bench) revokeOneByOne(s *server, f *fleet) error {
	names, serials := make([]string, b.revocations), make([]*big.Int, b.revocations)
	for n := range names {
		names[n], serials[n] = fleetName(2*n), fleetSerial(2*n)
	}
	revocation, crl, err := s.revoke(1, names, serials)
	if err != nil {
		return err
	}
	entries, err := s.checkCRLs(crl)
	if err != nil {
		return s.wrong("revocation", err)
	}
	if want := f.size/2 + b.revocations; len(entries) != want {
		return s.wrong("revocation", fmt.Errorf("the CRL has %d entries, not %d", len(entries), want))
	}
	f.revoke = revocation
	f.bareCRL, f.ownCRL, err = b.bareCRLSigning(s.keyType, entries)
	return err
}

// bareCRLSigning encodes and signs a CRL in memory: with the standard library, and with package ca.
func (b *bench) bareCRLSigning(keyType ca.KeyType, entries []x509.RevocationListEntry) (standard, own figure, err error) {
	key, err := keyType.Generate()
	if err != nil {
		return figure{}, figure{}, err
	}
	now := time.Now()
	issuer, err := ca.NewRoot("bench", key, now, time.Hour)
	if err != nil {
		return figure{}, figure{}, err
	}
	template := &x509.RevocationList{Number: big.NewInt(1), ThisUpdate: now, NextUpdate: now.Add(time.Hour), RevokedCertificateEntries: entries}
	revoked := make([]ca.Revoked, len(entries))
	for i, entry := range entries {
		revoked[i] = ca.Revoked{Serial: entry.SerialNumber, Time: entry.RevocationTime, Reason: entry.ReasonCode}
	}
	const goEncoder, ourEncoder = "signing by crypto/x509", "signing by package ca"
	signers := map[string]func() ([]byte, error){
		goEncoder: func() ([]byte, error) {
			return x509.CreateRevocationList(rand.Reader, template, issuer.Certificate(), key)
		},
		ourEncoder: func() ([]byte, error) { return issuer.SignCRL(revoked, nil, now) },
	}
	rates, err := inTurns([]string{goEncoder, ourEncoder}, func(name string, _ int) (figure, error) {
		f, err := rate(fmt.Sprint("CRL of ", len(entries)), name, nil, func() (int, error) {
			return parallel(1, math.MaxInt, b.duration/10, func(_, _ int) error {
				_, err := signers[name]()
				return err
			})
		})
		return f.inProcess(), err
	})
	return rates[0], rates[1], err
}
