//go:build linux

package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"log"
	"math/big"
	mathrand "math/rand/v2"
	"runtime"
	"slices"
	"syscall"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	link "github.com/fleetpki/fleetpki/internal/link/client"
)

const revocationsPerTurn = 5

// victims are enrolled hosts that have yet to be revoked.
type victims struct {
	names   []string
	serials []*big.Int
}

func (v *victims) take(count int) ([]string, []*big.Int) {
	names, serials := v.names[:count], v.serials[:count]
	v.names, v.serials = v.names[count:], v.serials[count:]
	return names, serials
}

// withLongCRL imports a fleet, applies the command revoke or clean to all of it, and enrols some spare hosts.
// It runs the authority for as long as use takes.
func (b *bench) withLongCRL(ctx context.Context, db *database, size int, verb string, spare int, use func(*node, *victims) error) error {
	f := &fleet{size: size}
	if err := b.importInto(ctx, db, f); err != nil {
		return err
	}
	return b.withFleet(ctx, f, nil, func(authority *node) error {
		log.Print("revoking ", f.label)
		if _, err := b.cli(ctx, authority, verb, "--kind", "puppet", "--yes", "host*.test"); err != nil {
			return err
		}
		c := &client{address: authority.address, config: authority.agent}
		defer c.close()
		crl, err := c.do(authority.getCRL())
		if err != nil {
			return err
		}
		if entries, err := authority.checkCRLs(crl); err != nil || len(entries) < size {
			return authority.wrong("a long CRL", cmp.Or(err, fmt.Errorf("it has only %d entries of %d", len(entries), size)))
		}
		hosts, err := b.agents.next(spare)
		if err != nil {
			return err
		}
		_, serials, err := b.enrol(authority.server, hosts)
		if err != nil {
			return err
		}
		return use(authority, &victims{namesOf(hosts), serials})
	})
}

// measureLongCRL covers the target revocation. Each revocation reaches the frontend
// before the next is made, so that none shares its work with another.
func (b *bench) measureLongCRL(ctx context.Context) error {
	return b.withLongCRL(ctx, b.database, b.revoked, "revoke", b.runs*turns*revocationsPerTurn, func(authority *node, spare *victims) error {
		frontend, err := b.newFrontend(ctx, authority, nil)
		if err != nil {
			return err
		}
		defer frontend.discard()
		admin, watchers := &client{address: authority.address, config: authority.admin}, pool{{address: frontend.address, config: frontend.agent}}
		defer admin.close()
		defer watchers.close()
		revoke := func() (figure, error) {
			names, serials := spare.take(revocationsPerTurn)
			return rate("revocation", "one revocation", authority.pids, func() (int, error) {
				return len(names), each(1, len(names), func(_, n int) error {
					_, err := spread(authority.server, admin, watchers, names[n], serials[n])
					return err
				})
			})
		}
		authority.name = "one enrolment"
		enrol := func() (figure, error) { return b.enrolNew(authority.server, (b.fleet+1)/2) }
		return b.eachRun(func(int) error {
			costs, err := inTurns([]func() (figure, error){revoke, enrol}, func(measure func() (figure, error), _ int) (figure, error) {
				f, err := measure()
				return f.cpuEach(), err
			})
			b.compare("revocation", fmt.Sprintf("The authority's CPU beside %d revoked, with a frontend", b.revoked), goal{AtMost: 100}, costs[0], costs[1])
			return err
		})
	})
}

// measureSpread covers the target spread.
func (b *bench) measureSpread(ctx context.Context) error {
	b.note("spread", "The clock stops when the last frontend has reported the revocation in force, since fetching so many long CRLs would take longer "+
		"than sending them. One frontend's CRL is checked at once each time, and those of all after each run. The revoked hosts are cleaned.")
	return b.withLongCRL(ctx, b.database, b.spreadRevoked, "clean", b.runs*b.revocations, func(authority *node, spare *victims) error {
		log.Printf("starting %d frontends", b.spreadFrontends)
		frontends := make([]*node, b.spreadFrontends)
		defer func() {
			for _, frontend := range frontends {
				if frontend != nil {
					frontend.discard()
				}
			}
		}()
		err := each(2*runtime.GOMAXPROCS(0), len(frontends), func(_, n int) (err error) {
			frontends[n], err = b.newFrontend(ctx, authority, nil)
			return err
		})
		if err != nil {
			return err
		}
		conn, err := link.Open(authority.dir, pb.Role_ROLE_ADMIN, []string{authority.grpc})
		if err != nil {
			return err
		}
		defer conn.Close()
		// Or the replicas would be written back during a measurement.
		syscall.Sync()
		return b.eachRun(func(int) error { return b.timeSpread(ctx, pb.NewAdminServiceClient(conn), frontends, spare) })
	})
}

func (b *bench) timeSpread(ctx context.Context, admin pb.AdminServiceClient, frontends []*node, spare *victims) error {
	names, serials := spare.take(b.revocations)
	delays := make([]time.Duration, len(names))
	for n, name := range names {
		start := time.Now()
		if err := revokeEverywhere(ctx, admin, name, len(frontends)); err != nil {
			return err
		}
		delays[n] = time.Since(start)
		if err := checkServed(serials[n:n+1], frontends[mathrand.IntN(len(frontends))]); err != nil { //nolint:gosec // Any will do.
			return err
		}
	}
	if err := checkServed(serials, frontends...); err != nil {
		return err
	}
	label := fmt.Sprintf("%d frontends, %d revoked", len(frontends), b.spreadRevoked)
	log.Printf("a revocation's way to %s: median %s, longest %s", label, percentile(delays, 50), slices.Max(delays))
	b.limit("spread", "From asking for a revocation to the last frontend's CRL, p99", figure{Of: label, Value: milliseconds(percentile(delays, 99)), Unit: "ms"}, spreadLimitMS)
	return nil
}

// revokeEverywhere revokes a host and waits for the frontends, as `fleetpki revoke` does.
func revokeEverywhere(ctx context.Context, admin pb.AdminServiceClient, name string, frontends int) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	reply, err := admin.Revoke(ctx, &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: name, Kind: pb.Kind_KIND_PUPPET}}}})
	if err != nil {
		return err
	}
	stream, err := admin.Await(ctx, &pb.AwaitRequest{Revision: reply.GetDecision().GetRevision(), Enforcement: pb.Enforcement_ENFORCEMENT_CERTIFICATES})
	if err != nil {
		return err
	}
	for {
		progress, err := stream.Recv()
		switch {
		case err != nil:
			return fmt.Errorf("wait for the revocation of %s: %w", name, err)
		case int(progress.GetFrontends()) != frontends:
			return fmt.Errorf("the authority waits for %d frontends, not %d", progress.GetFrontends(), frontends)
		case len(progress.GetStragglers()) == 0:
			return nil
		}
	}
}

// checkServed checks that each frontend serves a CRL with these serials.
func checkServed(serials []*big.Int, frontends ...*node) error {
	var checked []byte
	for _, frontend := range frontends {
		c := &client{address: frontend.address, config: frontend.agent}
		crl, err := c.do(frontend.getCRL())
		if c.close(); err != nil {
			return err
		}
		if checked != nil && bytes.Equal(crl, checked) {
			continue
		}
		if err := frontend.checkInCRL(serials, crl); err != nil {
			return frontend.wrong("a long CRL", err)
		}
		checked = crl
	}
	return nil
}
