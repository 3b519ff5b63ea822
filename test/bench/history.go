//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"

	"github.com/fleetpki/fleetpki/ca"
)

const (
	cyclesPerTurn = 30
	auditedHosts  = 200
)

// measureChurn covers the target churn. Each turn of the old name is set against the first cycles in a new authority.
func (b *bench) measureChurn(ctx context.Context) error {
	old, err := b.newAuthority(ctx, ca.ECP256)
	if err != nil {
		return err
	}
	defer old.stop()
	old.name = fmt.Sprintf("after %d cycles", b.cycles)
	for done := 0; done < b.cycles; done += 1000 {
		if _, err := b.cycle(old.server, min(1000, b.cycles-done)); err != nil {
			return err
		}
	}
	b.note("churn", "The runs follow each other in one authority, so the name's history goes on growing.")
	return b.eachRun(func(int) error {
		costs, err := inTurns([]*node{old, nil}, func(authority *node, _ int) (_ figure, err error) {
			if authority == nil {
				if authority, err = b.newAuthority(ctx, ca.ECP256); err != nil {
					return figure{}, err
				}
				defer authority.stop()
				authority.name = "the first cycles"
				// What a process does only once would make the first cycles look dear.
				if _, err := b.enrolNew(authority.server, 100); err != nil {
					return figure{}, err
				}
			}
			f, err := b.cycle(authority.server, cyclesPerTurn)
			return f.cpuEach(), err
		})
		b.compare("churn", "Enrol and clean one name", goal{AtMost: 2}, costs[0], costs[1])
		return err
	})
}

// cycle enrols and cleans one name so many times, each time with a new key.
func (b *bench) cycle(s *server, times int) (figure, error) {
	const what, name = "enrol and clean", "autoscaled.bench.test"
	hosts, err := b.agents.named(times, func(int) string { return name })
	if err != nil {
		return figure{}, err
	}
	agent, err := s.connect(s.agent, 1)
	if err != nil {
		return figure{}, err
	}
	defer agent.close()
	admin, err := s.connect(s.admin, 1)
	if err != nil {
		return figure{}, err
	}
	defer admin.close()
	clean, certificates := s.request(http.MethodDelete, "certificate_status/"+name, "application/json", nil), make([][]byte, times)
	f, err := rate(what, s.name, s.pids, func() (int, error) {
		return times, each(1, times, func(_, n int) (err error) {
			if certificates[n], err = agent[0].enrol(s, hosts[n]); err == nil {
				_, err = admin[0].do(clean)
			}
			return err
		})
	})
	if err != nil {
		return figure{}, err
	}
	crl, err := agent[0].do(s.getCRL())
	if err != nil {
		return figure{}, err
	}
	serials, err := s.checkIssued(hosts, certificates)
	if err == nil {
		err = s.checkInCRL(serials, crl)
	}
	if err != nil {
		return figure{}, s.wrong(what, err)
	}
	return f, nil
}

// measureAudit covers the target audit. It is always on bbolt, since the log is the same in each store.
func (b *bench) measureAudit(ctx context.Context) error {
	at, err := b.newSite(nil)
	if err != nil {
		return err
	}
	// These hosts shake hands, which takes a real key.
	key, err := ca.RSA2048.Generate()
	if err != nil {
		return err
	}
	hosts, callers := make([]host, auditedHosts), make([]*tls.Config, auditedHosts)
	enrol := func(s *server, n int) (err error) {
		if hosts[n], err = newHost(fmt.Sprintf("web%06d.bench.test", n), key); err == nil {
			callers[n], err = s.enrolAgent(hosts[n])
		}
		return err
	}
	renew := func(s *server, n int) error { return s.renew(hosts[n], callers[n]) }
	var logged, stored int
	for _, step := range []struct {
		what string
		do   func(s *server, n int) error
	}{{}, {"enrolment", enrol}, {"renewal", renew}} {
		authority, err := b.serve(ctx, at, ca.ECP256, nil, "--init", "--key-type", string(ca.ECP256))
		if err != nil {
			return err
		}
		if step.do != nil {
			err = each(b.clients, auditedHosts, func(_, n int) error { return step.do(authority.server, n) })
		}
		authority.stop()
		nowLogged, logErr := at.logBytes(ctx)
		nowStored, storeErr := at.storedBytes(ctx)
		if err := errors.Join(err, logErr, storeErr); err != nil {
			return err
		}
		if step.do != nil {
			b.once("audit", "Bytes per "+step.what+" of an RSA-2048 host, P-256 CA", goal{},
				bytesEach("the audit log", nowLogged-logged, auditedHosts), bytesEach("the whole store", nowStored-stored, auditedHosts))
		}
		logged, stored = nowLogged, nowStored
	}
	return nil
}

func bytesEach(of string, size, count int) figure {
	return figure{Of: of, Value: float64(size) / float64(count), Unit: "bytes"}
}

func (s *server) renew(h host, caller *tls.Config) error {
	c := &client{address: s.address, config: caller}
	defer c.close()
	text, err := c.do(s.request(http.MethodPost, "certificate_renewal", "text/plain", []byte{}))
	if err != nil {
		return err
	}
	serial, err := s.checkCertificate(h, text)
	if err == nil && serial.Cmp(caller.Certificates[0].Leaf.SerialNumber) == 0 {
		err = fmt.Errorf("%s got its old certificate", h.name)
	}
	if err != nil {
		return s.wrong("renewal", err)
	}
	return nil
}
