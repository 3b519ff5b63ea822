//go:build linux

package main

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"math/big"
	"net/http"
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

// ownHosts is room in a list for the certificates of a CA's servers and admins.
const ownHosts = 10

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

func shareOf[T any](all []T, turn int) []T { return part(all, turn, turns) }

// part returns the nth of so many equal parts.
func part[T any](all []T, n, parts int) []T { return all[n*len(all)/parts : (n+1)*len(all)/parts] }

// enrolNew enrols so many hosts that no CA has seen.
func (b *bench) enrolNew(s *server, count int) (figure, error) {
	hosts, err := b.agents.next(count)
	if err != nil {
		return figure{}, err
	}
	f, _, err := b.enrol(s, hosts)
	return f, err
}

// enrol submits a host's request and fetches its certificate.
func (c *client) enrol(s *server, h host) ([]byte, error) {
	if _, err := c.do(s.request(http.MethodPut, "certificate_request/"+h.name, "text/plain", h.csr)); err != nil {
		return nil, err
	}
	body, err := c.do(s.getPEM("certificate/" + h.name))
	return bytes.Clone(body), err
}

// enrolAgent enrols a host, and returns the TLS settings with which it calls.
func (s *server) enrolAgent(h host) (*tls.Config, error) {
	c := &client{address: s.address, config: s.agent}
	defer c.close()
	text, err := c.enrol(s, h)
	if err != nil {
		return nil, err
	}
	certs, err := ca.ParseCertificates(text)
	if err != nil {
		return nil, err
	}
	config := s.agent.Clone()
	config.Certificates = []tls.Certificate{{Certificate: [][]byte{certs[0].Raw}, PrivateKey: h.signer, Leaf: certs[0]}}
	return config, nil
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
