//go:build linux

package main

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"math/big"
	"net/http"
	"runtime"
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

// ownHosts is room in a list for the certificates of a CA's servers and admins.
const ownHosts = 10

type host struct {
	name   string
	key    crypto.PublicKey
	csr    []byte
	signer crypto.Signer
}

func newHost(name string, key crypto.Signer) (host, error) {
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: pkix.Name{CommonName: name}}, key)
	return host{name, key.Public(), ca.EncodeRequest(der), key}, err
}

// newHosts returns the same hosts to every CA. Their keys are RSA, as an agent's
// is, and they take turns with a few because each is slow to make.
func (b *bench) newHosts(count int) (_ []host, err error) {
	if count <= len(b.hosts) {
		return b.hosts[:count], nil
	}
	var keys [7]crypto.Signer
	for n := range keys {
		if keys[n], err = ca.RSA2048.Generate(); err != nil {
			return nil, err
		}
	}
	b.hosts = make([]host, count)
	return b.hosts, each(runtime.GOMAXPROCS(0), count, func(_, n int) (err error) {
		b.hosts[n], err = newHost(fmt.Sprintf("%s-%d.bench.test", b.prefix, n), keys[n%len(keys)])
		return err
	})
}

func namesOf(hosts []host) []string {
	names := make([]string, len(hosts))
	for n, h := range hosts {
		names[n] = h.name
	}
	return names
}

// enrolInTurns has each server enrol the hosts, a share at a time.
func (b *bench) enrolInTurns(servers []*server, hosts []host) ([]figure, error) {
	return inTurns(servers, func(s *server, turn int) (figure, error) {
		f, _, err := b.enrol(s, shareOf(hosts, turn))
		return f, err
	})
}

func shareOf(hosts []host, turn int) []host {
	return hosts[turn*len(hosts)/turns : (turn+1)*len(hosts)/turns]
}

// enrol submits each host's request and fetches its certificate.
func (b *bench) enrol(s *server, hosts []host) (figure, []*big.Int, error) {
	what := fmt.Sprint("enrolment, ", s.keyType)
	puts, gets, certificates := make([][]byte, len(hosts)), make([][]byte, len(hosts)), make([][]byte, len(hosts))
	for n, h := range hosts {
		puts[n], gets[n] = s.request(http.MethodPut, "certificate_request/"+h.name, "text/plain", h.csr), s.getPEM("certificate/"+h.name)
	}
	p, err := s.connect(s.agent, b.clients)
	if err != nil {
		return figure{}, nil, err
	}
	defer p.close()
	f, err := rate(what, s.name, s.pids, func() (int, error) {
		return len(hosts), each(len(p), len(hosts), func(worker, n int) error {
			if _, err := p[worker].do(puts[n]); err != nil {
				return err
			}
			body, err := p[worker].do(gets[n])
			certificates[n] = bytes.Clone(body)
			return err
		})
	})
	if err != nil {
		return figure{}, nil, err
	}
	serials, err := s.checkIssued(hosts, certificates)
	if err != nil {
		return figure{}, nil, s.wrong(what, err)
	}
	return f, serials, nil
}

// revoke revokes each host and at once fetches the CRL, which it returns for the last.
func (s *server) revoke(clients int, names []string, serials []*big.Int) (figure, []byte, error) {
	const what = "revocation"
	p, err := s.connect(s.admin, clients)
	if err != nil {
		return figure{}, nil, err
	}
	defer p.close()
	getCRL, crls := s.getCRL(), make([]string, len(names))
	f, err := rate(what, s.name, s.pids, func() (int, error) {
		return len(names), each(clients, len(names), func(worker, n int) error {
			if _, err := p[worker].do(s.putRevoked(names[n])); err != nil {
				return err
			}
			body, err := p[worker].do(getCRL)
			crls[n] = string(body)
			return err
		})
	})
	if err != nil {
		return figure{}, nil, err
	}
	if err := s.checkRevoked(serials, crls); err != nil {
		return figure{}, nil, s.wrong(what, err)
	}
	return f, []byte(crls[len(crls)-1]), nil
}

func (b *bench) readCRL(s *server) (figure, error) {
	return s.read("CRL fetches", s.agent, b.clients, b.duration, [][]byte{s.getCRL()}, func(_ int, body []byte) error {
		_, err := s.checkCRLs(body)
		return err
	})
}

func (b *bench) readStatus(s *server, names []string, duration time.Duration) (figure, error) {
	requests := make([][]byte, len(names))
	for n, name := range names {
		requests[n] = s.getJSON("certificate_status/" + name)
	}
	return s.read("status reads", s.admin, b.clients, duration, requests, func(n int, body []byte) error {
		return checkStatus(body, status{names[n], "signed"})
	})
}

// listAll has one client, as an operator is.
func (b *bench) listAll(s *server, names []string) (figure, error) {
	return s.read("list all", s.admin, 1, b.duration, [][]byte{s.getJSON("certificate_statuses/any")}, func(_ int, body []byte) error {
		return checkList(body, names, "signed", ownHosts)
	})
}

// listOnce times a list that no earlier one has filled a cache for.
func (s *server) listOnce(names []string) (figure, error) {
	const what = "first list"
	p, err := s.connect(s.admin, 1)
	if err != nil {
		return figure{}, err
	}
	defer p.close()
	var body []byte
	f, err := rate(what, s.name, s.pids, func() (_ int, err error) {
		body, err = p[0].do(s.getJSON("certificate_statuses/any"))
		return 1, err
	})
	if err != nil {
		return figure{}, err
	}
	if err := checkList(body, names, "signed", ownHosts); err != nil {
		return figure{}, s.wrong(what, err)
	}
	return f, nil
}
