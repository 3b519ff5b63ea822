//go:build linux

package main

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"math"
	"math/big"
	"runtime"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

// p256Fleets is how many fleets a P-256 CA enrols in each run, which gives target 4 its long list.
const p256Fleets = 5

// figures are those of one CA in one run.
type figures struct{ enrol, bare, crl, longCRL, status, firstList, list, revoke figure }

// measureRSA covers targets 1, 3 and 4. A peer cannot be made anew, so all CAs
// stay for all runs, and each run adds a fleet to each.
func (b *bench) measureRSA(ctx context.Context) error {
	hosts, err := b.agents.next(b.runs * b.fleet)
	if err != nil {
		return err
	}
	key, err := ca.RSA4096.Generate()
	if err != nil {
		return err
	}
	authority, err := b.newAuthority(ctx, ca.RSA4096)
	if err != nil {
		return err
	}
	all, err := b.measureCAs(append([]*server{authority.server}, b.peersWith(ca.RSA4096)...), hosts, key)
	b.fail(err)
	authority.stop()
	// It runs alone, since a JVM goes on compiling after its turn.
	all = append(all, b.measurePuppetServer(ctx, hosts, key)...)
	for _, peer := range b.orNoPeer(all[1:]) {
		b.compareRSA(len(hosts), all[0], peer)
	}
	if !b.wants("1") {
		return nil
	}
	return b.withFrontend(ctx, ca.RSA4096, func(frontend *server) error {
		return b.eachRun(func(run int) error {
			ours := all[0][run]
			forwarded, _, err := b.enrol(frontend, part(hosts, run, b.runs))
			b.compare("1", "RSA-4096 enrolment", goal{AtLeast: 0.8}, ours.enrol, ours.bare)
			b.compare("1", "RSA-4096 enrolment through a frontend", goal{}, forwarded, ours.enrol)
			return err
		})
	})
}

func (b *bench) compareRSA(hosts int, ourRuns, peerRuns []figures) {
	for run, ours := range ourRuns {
		peer := peerRuns[run]
		if b.wants("1") {
			b.compare("1", "RSA-4096 enrolment", goal{AtLeast: 2.5}, ours.enrol, peer.enrol)
		}
		if b.wants("3") {
			b.compare("3", "Revocation, each with the next CRL", goal{AtLeast: 10}, ours.revoke, peer.revoke)
		}
		if b.wants("4") {
			b.compare("4", "CRL fetches, none revoked", goal{AtLeast: 1}, ours.crl, peer.crl)
			b.compare("4", fmt.Sprintf("CRL fetches, %d revoked", hosts), goal{AtLeast: 1}, ours.longCRL, peer.longCRL)
			b.compare("4", "Status reads", goal{AtLeast: 1.5}, ours.status, peer.status)
		}
	}
	if b.wants("4") {
		b.compareLists(hosts, ourRuns, peerRuns)
	}
}

func (b *bench) peersWith(keyType ca.KeyType) []*server {
	return slices.DeleteFunc(slices.Clone(b.peers), func(peer *server) bool { return peer.keyType != keyType })
}

func (b *bench) measurePuppetServer(ctx context.Context, hosts []host, key crypto.Signer) [][]figures {
	if !b.puppetServer || !hasPuppetServer() {
		return nil
	}
	s, d, err := b.startPuppetServer(ctx)
	if b.fail(err); err != nil {
		return nil
	}
	defer d.stop()
	all, err := b.measureCAs([]*server{s}, hosts, key)
	b.fail(err)
	return all
}

// noFigures returns empty figures for so many CAs, by CA and then by run.
func (b *bench) noFigures(servers int) [][]figures {
	all := make([][]figures, servers)
	for i := range all {
		all[i] = make([]figures, b.runs)
	}
	return all
}

// orNoPeer returns empty figures if there is no peer, so that ours are still shown.
func (b *bench) orNoPeer(peers [][]figures) [][]figures {
	if len(peers) == 0 {
		return b.noFigures(1)
	}
	return peers
}

// measureCAs has the servers enrol in turns, with each other and with bare signing by key,
// and then revoke in turns. It returns the figures by CA and then by run.
func (b *bench) measureCAs(servers []*server, hosts []host, key crypto.Signer) ([][]figures, error) {
	names, serials, all := namesOf(hosts), map[*server][]*big.Int{}, b.noFigures(len(servers))
	err := b.eachRun(func(run int) error {
		rates, err := inTurns(append([]*server{nil}, servers...), func(s *server, turn int) (figure, error) {
			if s == nil {
				return bareSigning(key, b.duration/6)
			}
			f, more, err := b.enrol(s, shareOf(part(hosts, run, b.runs), turn))
			serials[s] = append(serials[s], more...)
			return f, err
		})
		for i := range servers {
			all[i][run].bare, all[i][run].enrol = rates[0], rates[i+1]
		}
		return err
	})
	if err != nil || !b.wants("3", "4") {
		return all, err
	}
	b.measureReads(servers, all, func(s *server, f *figures) {
		f.crl, f.status = b.keepFigure(b.readCRL(s)), b.keepFigure(b.readStatus(s, names, b.duration))
	})
	b.measureLists(servers, all, names)
	err = b.eachRun(func(run int) error {
		rates, err := inTurns(servers, func(s *server, turn int) (figure, error) {
			f, _, err := s.revoke(b.clients, shareOf(part(names, run, b.runs), turn), shareOf(part(serials[s], run, b.runs), turn))
			return f, err
		})
		for i := range servers {
			all[i][run].revoke = rates[i]
		}
		return err
	})
	if err == nil {
		b.measureReads(servers, all, func(s *server, f *figures) { f.longCRL = b.keepFigure(b.readCRL(s)) })
	}
	return all, err
}

// measureReads takes the servers in rotation, once for each run, if target 4 is wanted.
func (b *bench) measureReads(servers []*server, all [][]figures, read func(*server, *figures)) {
	if !b.wants("4") {
		return
	}
	for run := range b.runs {
		for i, s := range servers {
			read(s, &all[i][run])
		}
	}
}

// measureLists has a first list only in the first run, since a peer cannot be restarted.
func (b *bench) measureLists(servers []*server, all [][]figures, names []string) {
	listed := map[*server]bool{}
	b.measureReads(servers, all, func(s *server, f *figures) {
		if !listed[s] {
			f.firstList, listed[s] = b.keepFigure(s.listOnce(names)), true
		}
		f.list = b.keepFigure(b.listAll(s, names))
	})
}

func (b *bench) compareLists(hosts int, ours, theirs []figures) {
	b.once("4", fmt.Sprintf("First list of %d hosts", hosts), goal{}, ours[0].firstList, theirs[0].firstList)
	for run := range ours {
		b.compare("4", fmt.Sprintf("Repeated list of %d hosts", hosts), goal{AtLeast: 1.5}, ours[run].list, theirs[run].list)
	}
}

// keepFigure lets the run go on after a measurement that failed.
func (b *bench) keepFigure(f figure, err error) figure {
	b.fail(err)
	return f
}

// measureP256 covers target 2, and target 4's long list.
func (b *bench) measureP256(ctx context.Context) error {
	hosts, err := b.agents.next(b.runs * p256Fleets * b.fleet)
	if err != nil {
		return err
	}
	authority, err := b.newAuthority(ctx, ca.ECP256)
	if err != nil {
		return err
	}
	defer authority.stop()
	direct := append([]*server{authority.server}, b.peersWith(ca.ECP256)...)
	err = b.withFrontend(ctx, ca.ECP256, func(frontend *server) error {
		return b.eachRun(func(run int) error {
			rates, err := b.enrolInTurns(append([]*server{frontend}, direct...), part(hosts, run, b.runs))
			if forwarded, ours := rates[0], rates[1]; b.wants("2") {
				b.compare("2", "P-256 enrolment", goal{AtLeast: 6}, ours, rates[2:]...)
				b.compare("2", "P-256 enrolment through a frontend", goal{AtLeast: 0.5}, forwarded, ours)
			}
			return err
		})
	})
	if err != nil || !b.wants("4") {
		return err
	}
	lists := b.noFigures(len(direct))
	b.measureLists(direct, lists, namesOf(hosts))
	for _, peer := range b.orNoPeer(lists[1:]) {
		b.compareLists(len(hosts), lists[0], peer)
	}
	return nil
}

// withFrontend runs a new authority and its frontend for as long as use takes. The CPU is that of both.
func (b *bench) withFrontend(ctx context.Context, keyType ca.KeyType, use func(*server) error) error {
	authority, err := b.newAuthority(ctx, keyType)
	if err != nil {
		return err
	}
	defer authority.stop()
	frontend, err := b.newFrontend(ctx, authority, nil)
	if err != nil {
		return err
	}
	defer frontend.stop()
	frontend.pids = append(frontend.pids, authority.pids...)
	return use(frontend.server)
}

// bareSigning signs a digest on all cores, and does nothing else.
func bareSigning(key crypto.Signer, duration time.Duration) (figure, error) {
	digest := sha256.Sum256(nil)
	f, err := rate(string(ca.KeyTypeOf(key.Public())), "bare signing", nil, func() (int, error) {
		return parallel(runtime.GOMAXPROCS(0), math.MaxInt, duration, func(_, _ int) error {
			_, err := key.Sign(rand.Reader, digest[:], crypto.SHA256)
			return err
		})
	})
	return f.inProcess(), err
}

// inProcess is for work that this program did itself.
func (f figure) inProcess() figure {
	f.ServerCPU, f.ClientCPU = f.ClientCPU, 0
	return f
}
