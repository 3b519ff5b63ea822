//go:build linux

package main

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"math"
	"runtime"

	"github.com/fleetpki/fleetpki/ca"
)

const (
	// p256Fleets is how many fleets a P-256 CA enrols: one is over too soon to time.
	p256Fleets = 5
	// listedFleets is how many it holds for the long list. An RSA CA would take minutes to enrol them.
	listedFleets = 10
)

// figures are those of one CA.
type figures struct{ enrol, crl, status, firstList, list, revoke figure }

// measureRSA covers targets 1, 3 and 4.
func (b *bench) measureRSA(ctx context.Context) error {
	hosts, err := b.newHosts(b.fleet)
	if err != nil {
		return err
	}
	authority, err := b.newAuthority(ctx, ca.RSA4096)
	if err != nil {
		return err
	}
	var bare figure
	if b.wants("1") {
		bare = b.keepFigure(b.bareSigning(ca.RSA4096))
	}
	ours := b.measureCA(authority.server, hosts)
	authority.stop()
	peers := b.measureRSAPeers(ctx, hosts)
	for _, peer := range peers {
		if b.wants("1") {
			b.compare(1, "RSA-4096 enrolment", goal{AtLeast: 2.5}, ours.enrol, peer.enrol)
		}
		if b.wants("3") {
			b.compare(3, "Revocation, each with the next CRL", goal{AtLeast: 10}, ours.revoke, peer.revoke)
		}
		if b.wants("4") {
			b.compare(4, "CRL fetches", goal{AtLeast: 1}, ours.crl, peer.crl)
			b.compare(4, "Status reads", goal{AtLeast: 1.5}, ours.status, peer.status)
			b.compareLists(b.fleet, ours, peer)
		}
	}
	if b.wants("1") {
		b.compare(1, "RSA-4096 enrolment", goal{AtLeast: 0.8}, ours.enrol, bare)
		b.compare(1, "RSA-4096 enrolment through a frontend", goal{}, b.keepFigure(b.enrolThroughFrontend(ctx, ca.RSA4096, hosts)), ours.enrol)
	}
	return nil
}

func (b *bench) measureRSAPeers(ctx context.Context, hosts []host) []figures {
	var all []figures
	for _, peer := range b.peers {
		if peer.keyType == ca.RSA4096 && ctx.Err() == nil {
			all = append(all, b.measureCA(peer, hosts))
		}
	}
	if b.puppetServer && hasPuppetServer() {
		s, d, err := b.startPuppetServer(ctx)
		if b.fail(err); err == nil {
			defer d.stop()
			all = append(all, b.measureCA(s, hosts))
		}
	}
	return orNoPeer(all)
}

// orNoPeer returns empty figures if there is no peer, so that ours are still shown.
func orNoPeer(peers []figures) []figures {
	if len(peers) == 0 {
		return []figures{{}}
	}
	return peers
}

func (b *bench) measureCA(s *server, hosts []host) figures {
	enrolment, serials, err := b.enrol(s, hosts)
	f, names := figures{enrol: enrolment}, namesOf(hosts)
	if b.fail(err); err != nil {
		return f
	}
	if b.wants("4") {
		f.crl = b.keepFigure(b.readCRL(s))
		f.status = b.keepFigure(b.readStatus(s, names))
		f.firstList, f.list = b.keepFigure(s.listOnce(names)), b.keepFigure(b.listAll(s, names))
	}
	if b.wants("3") {
		f.revoke, _, err = s.revoke(b.clients, names, serials)
		b.fail(err)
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
	hosts, err := b.newHosts(listedFleets * b.fleet)
	if err != nil {
		return err
	}
	timed := hosts[:p256Fleets*b.fleet]
	authority, err := b.newAuthority(ctx, ca.ECP256)
	if err != nil {
		return err
	}
	ours := b.measureP256CA(authority.server, hosts, len(timed))
	authority.stop()
	var peers []figures
	for _, peer := range b.peers {
		if peer.keyType == ca.ECP256 && ctx.Err() == nil {
			peers = append(peers, b.measureP256CA(peer, hosts, len(timed)))
		}
	}
	for _, peer := range orNoPeer(peers) {
		if b.wants("2") {
			b.compare(2, "P-256 enrolment", goal{AtLeast: 6}, ours.enrol, peer.enrol)
		}
		if b.wants("4") {
			b.compareLists(len(hosts), ours, peer)
		}
	}
	if b.wants("2") {
		b.compare(2, "P-256 enrolment", goal{}, ours.enrol, b.keepFigure(b.bareSigning(ca.ECP256)))
		b.compare(2, "P-256 enrolment through a frontend", goal{AtLeast: 0.5}, b.keepFigure(b.enrolThroughFrontend(ctx, ca.ECP256, timed)), ours.enrol)
	}
	return nil
}

func (b *bench) measureP256CA(s *server, hosts []host, timed int) (f figures) {
	var err error
	if f.enrol, _, err = b.enrol(s, hosts[:timed]); err == nil && b.wants("4") {
		if _, _, err = b.enrol(s, hosts[timed:]); err == nil {
			f.firstList, f.list = b.keepFigure(s.listOnce(namesOf(hosts))), b.keepFigure(b.listAll(s, namesOf(hosts)))
		}
	}
	b.fail(err)
	return f
}

// enrolThroughFrontend counts the CPU of both processes.
func (b *bench) enrolThroughFrontend(ctx context.Context, keyType ca.KeyType, hosts []host) (figure, error) {
	authority, err := b.newAuthority(ctx, keyType)
	if err != nil {
		return figure{}, err
	}
	defer authority.stop()
	frontend, err := b.newFrontend(ctx, authority, nil)
	if err != nil {
		return figure{}, err
	}
	defer frontend.stop()
	frontend.pids = append(frontend.pids, authority.pids...)
	f, _, err := b.enrol(frontend.server, hosts)
	return f, err
}

// bareSigning signs a digest on all cores, and does nothing else.
func (b *bench) bareSigning(keyType ca.KeyType) (figure, error) {
	key, err := keyType.Generate()
	if err != nil {
		return figure{}, err
	}
	digest := sha256.Sum256(nil)
	f, err := rate(string(keyType), "bare signing", nil, func() (int, error) {
		return parallel(runtime.GOMAXPROCS(0), math.MaxInt, b.duration, func(_, _ int) error {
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
