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

// p256Fleets is how many fleets a P-256 CA enrols, which gives target 4 its long list.
const p256Fleets = 10

// figures are those of one CA.
type figures struct{ enrol, bare, crl, longCRL, status, firstList, list, revoke figure }

// measureRSA covers targets 1, 3 and 4.
func (b *bench) measureRSA(ctx context.Context) error {
	hosts, err := b.newHosts(b.fleet)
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
	all := b.measureCAs(append([]*server{authority.server}, b.peersWith(ca.RSA4096)...), hosts, key)
	authority.stop()
	// It runs alone, since a JVM goes on compiling after its turn.
	all = append(all, b.measurePuppetServer(ctx, hosts, key)...)
	ours, peers := all[0], orNoPeer(all[1:])
	for _, peer := range peers {
		if b.wants("1") {
			b.compare(1, "RSA-4096 enrolment", goal{AtLeast: 2.5}, ours.enrol, peer.enrol)
		}
		if b.wants("3") {
			b.compare(3, "Revocation, each with the next CRL", goal{AtLeast: 10}, ours.revoke, peer.revoke)
		}
		if b.wants("4") {
			b.compare(4, "CRL fetches, none revoked", goal{AtLeast: 1}, ours.crl, peer.crl)
			b.compare(4, "CRL fetches, all revoked", goal{AtLeast: 1}, ours.longCRL, peer.longCRL)
			b.compare(4, "Status reads", goal{AtLeast: 1.5}, ours.status, peer.status)
			b.compareLists(b.fleet, ours, peer)
		}
	}
	if !b.wants("1") {
		return nil
	}
	b.compare(1, "RSA-4096 enrolment", goal{AtLeast: 0.8}, ours.enrol, ours.bare)
	return b.withFrontend(ctx, ca.RSA4096, func(frontend *server) error {
		forwarded, _, err := b.enrol(frontend, hosts)
		b.compare(1, "RSA-4096 enrolment through a frontend", goal{}, forwarded, ours.enrol)
		return err
	})
}

func (b *bench) peersWith(keyType ca.KeyType) []*server {
	return slices.DeleteFunc(slices.Clone(b.peers), func(peer *server) bool { return peer.keyType != keyType })
}

func (b *bench) measurePuppetServer(ctx context.Context, hosts []host, key crypto.Signer) []figures {
	if !b.puppetServer || !hasPuppetServer() {
		return nil
	}
	s, d, err := b.startPuppetServer(ctx)
	if b.fail(err); err != nil {
		return nil
	}
	defer d.stop()
	return b.measureCAs([]*server{s}, hosts, key)
}

// orNoPeer returns empty figures if there is no peer, so that ours are still shown.
func orNoPeer(peers []figures) []figures {
	if len(peers) == 0 {
		return []figures{{}}
	}
	return peers
}

// measureCAs has the servers enrol in turns, with each other and with bare signing by key.
func (b *bench) measureCAs(servers []*server, hosts []host, key crypto.Signer) []figures {
	serials, all := map[*server][]*big.Int{}, make([]figures, len(servers))
	rates, err := inTurns(append([]*server{nil}, servers...), func(s *server, turn int) (figure, error) {
		if s == nil {
			return bareSigning(key, b.duration/3)
		}
		f, more, err := b.enrol(s, shareOf(hosts, turn))
		serials[s] = append(serials[s], more...)
		return f, err
	})
	if b.fail(err); err != nil {
		return all
	}
	for i, s := range servers {
		all[i] = b.measureEnrolled(s, namesOf(hosts), serials[s])
		all[i].bare, all[i].enrol = rates[0], rates[i+1]
	}
	return all
}

func (b *bench) measureEnrolled(s *server, names []string, serials []*big.Int) (f figures) {
	if b.wants("4") {
		f.crl = b.keepFigure(b.readCRL(s))
		f.status = b.keepFigure(b.readStatus(s, names, b.duration))
		f.firstList, f.list = b.keepFigure(s.listOnce(names)), b.keepFigure(b.listAll(s, names))
	}
	if b.wants("34") {
		revocation, _, err := s.revoke(b.clients, names, serials)
		f.revoke = b.keepFigure(revocation, err)
	}
	if b.wants("4") {
		f.longCRL = b.keepFigure(b.readCRL(s))
	}
	return f
}

func (b *bench) compareLists(hosts int, ours, theirs figures) {
	b.compare(4, fmt.Sprintf("First list of %d hosts", hosts), goal{}, ours.firstList, theirs.firstList)
	b.compare(4, fmt.Sprintf("Repeated list of %d hosts", hosts), goal{AtLeast: 1.5}, ours.list, theirs.list)
}

// keepFigure lets the run go on after a measurement that failed.
func (b *bench) keepFigure(f figure, err error) figure {
	b.fail(err)
	return f
}

// measureP256 covers target 2, and target 4's long list.
func (b *bench) measureP256(ctx context.Context) error {
	hosts, err := b.newHosts(p256Fleets * b.fleet)
	if err != nil {
		return err
	}
	authority, err := b.newAuthority(ctx, ca.ECP256)
	if err != nil {
		return err
	}
	defer authority.stop()
	return b.withFrontend(ctx, ca.ECP256, func(frontend *server) error {
		servers := append([]*server{frontend, authority.server}, b.peersWith(ca.ECP256)...)
		rates, err := b.enrolInTurns(servers, hosts)
		if err != nil {
			return err
		}
		if forwarded, ours := rates[0], rates[1]; b.wants("2") {
			b.compare(2, "P-256 enrolment", goal{AtLeast: 6}, ours, rates[2:]...)
			b.compare(2, "P-256 enrolment through a frontend", goal{AtLeast: 0.5}, forwarded, ours)
		}
		if b.wants("4") {
			b.measureLongLists(servers[1:], namesOf(hosts))
		}
		return nil
	})
}

// measureLongLists compares the first of the servers with the others.
func (b *bench) measureLongLists(servers []*server, names []string) {
	lists := make([]figures, len(servers))
	for i, s := range servers {
		lists[i] = figures{firstList: b.keepFigure(s.listOnce(names)), list: b.keepFigure(b.listAll(s, names))}
	}
	for _, peer := range orNoPeer(lists[1:]) {
		b.compareLists(len(names), lists[0], peer)
	}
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
