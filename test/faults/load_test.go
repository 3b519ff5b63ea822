//go:build faults && linux

package faults

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// worker is one caller, who waits for each answer. As an admin it uses the CLI's
// client, since a process for each decision would leave the authority idle.
type worker struct {
	*fleet
	ctx  context.Context
	conn *client.Client
}

func (f *fleet) newWorker(ctx context.Context) *worker {
	w := &worker{fleet: f, ctx: ctx}
	f.t.Cleanup(w.hangUp)
	return w
}

func (w *worker) hangUp() {
	if w.conn != nil {
		_ = w.conn.Close()
		w.conn = nil
	}
}

// enrol returns a new host, and an error unless its certificate was served.
func (w *worker) enrol(through *server) (name string, err error) {
	change := frontendEnrolment
	if slices.ContainsFunc(w.authorities, func(a *authority) bool { return a.server == through }) {
		change = directEnrolment
	}
	name, _ = w.ledger.newName()
	if err := w.ledger.attempt(change, name, signed, func() error {
		_, err := w.call(w.ctx, through, http.MethodPut, "certificate_request/"+name, fleettest.CSR(w.t, name, fleettest.NewKey(w.t)))
		return err
	}); err != nil {
		return name, err
	}
	serial, err := w.servedSerial(through, name)
	assert.NotErrorIs(w.t, err, errNotFound, "%s was acknowledged a moment ago", name) //nolint:testifylint // require must not run outside the test's goroutine.
	w.ledger.edit(name, func(r *record) { r.serial = serial })
	return name, err
}

func (f *fleet) servedSerial(s *server, name string) (string, error) {
	text, err := f.get(s, "certificate/"+name)
	if err != nil {
		return "", err
	}
	certs, err := ca.ParseCertificates(text)
	if err != nil || f.chain.IssuerOf(certs[0]) == nil || certs[0].Subject.CommonName != name {
		f.t.Errorf("%s serves for %s what is not its certificate:\n%s", s.address, name, text)
		return "", errors.New("a bad certificate")
	}
	return certs[0].SerialNumber.Text(16), nil
}

// decide takes a name to a state, as accept, revoke or clean does.
func (w *worker) decide(name, state string) (err error) {
	if w.conn == nil {
		if w.conn, err = client.Open(w.adminDir, pb.Role_ROLE_ADMIN, nil); err != nil {
			return err
		}
	}
	change := map[string]string{accepted: saltAccept, revoked: revocation, rejected: revocation, absent: cleaning}[state]
	return w.ledger.attempt(change, name, state, func() (err error) {
		var reply interface{ GetDecision() *pb.Decision }
		switch admin, names := pb.NewAdminServiceClient(w.conn), fleettest.Names(name); change {
		case saltAccept:
			reply, err = admin.Accept(w.ctx, &pb.AcceptRequest{Selection: names})
		case revocation:
			reply, err = admin.Revoke(w.ctx, &pb.RevokeRequest{Selection: names})
		case cleaning:
			reply, err = admin.Clean(w.ctx, &pb.CleanRequest{Selection: names})
		}
		if err != nil {
			w.hangUp() // A new connection has no backoff to sit out.
			return err
		}
		outcome := reply.GetDecision().GetOutcomes()[0]
		// A call that failed over may find its own work done.
		assert.Contains(w.t, []pb.Result{pb.Result_RESULT_CHANGED, pb.Result_RESULT_UNCHANGED}, outcome.GetResult(), "make %s %s: %s", name, state, outcome.GetMessage())
		return nil
	})
}

// offer leaves a new minion's key where a Salt master would, and returns once
// the frontend has taken it, which is its acknowledgement.
func (w *worker) offer(front *frontend) (id string, err error) {
	id, number := w.ledger.newName()
	key, path := fleettest.SaltKey(w.t, number), filepath.Join(front.pkiDir, "minions_pre", id)
	w.ledger.edit(id, func(r *record) { r.saltKey = key })
	return id, w.ledger.attempt(saltOffer, id, pending, func() error {
		err := os.WriteFile(path, []byte(key), 0o600)
		for err == nil && pause(w.ctx) {
			_, err = os.Stat(path)
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return errors.Join(err, w.ctx.Err())
	})
}

// live takes a name through some of its life, and leaves it at the first failure.
func (w *worker) live(name string, err error, lives ...[]string) {
	for _, state := range lives[rand.N(len(lives))] {
		if err == nil {
			err = w.decide(name, state)
		}
	}
}

func pause(ctx context.Context) bool {
	time.Sleep(10 * time.Millisecond)
	return ctx.Err() == nil
}

// repeat has a worker of its own take each step again and again, until stop is called or the test ends.
func (f *fleet) repeat(steps ...func(*worker)) (stop func()) {
	ctx, cancel := context.WithCancel(f.t.Context())
	var workers sync.WaitGroup
	for _, step := range steps {
		w := f.newWorker(ctx)
		workers.Go(func() {
			for pause(ctx) {
				step(w)
				time.Sleep(rand.N(f.rest + 1))
			}
		})
	}
	stop = func() {
		cancel()
		workers.Wait()
	}
	f.t.Cleanup(stop)
	return stop
}

// startLoad keeps hosts and minions coming and going, at each authority and
// through each frontend, and watches every server's CRL.
func (f *fleet) startLoad() (stop func()) {
	var steps []func(*worker)
	var servers []*server
	for _, a := range f.authorities {
		servers = append(servers, a.server)
	}
	for _, front := range f.frontends {
		servers = append(servers, front.server)
		steps = append(steps, func(*worker) { front.master.Maintain() }, func(w *worker) {
			id, err := w.offer(front)
			w.live(id, err, nil, []string{accepted}, []string{accepted, rejected}, []string{accepted, absent})
		})
	}
	for _, s := range servers {
		host := func(w *worker) {
			name, err := w.enrol(s)
			w.live(name, err, nil, nil, nil, []string{revoked}, []string{absent}, []string{revoked, absent})
		}
		steps = append(steps, host, host, func(*worker) {
			_, _ = f.revokedSerials(s) // An outage is no fault; an older CRL is.
			time.Sleep(100 * time.Millisecond)
		})
	}
	return f.repeat(steps...)
}

// awaitMore waits until the load has had n more of each of these changes acknowledged.
func (f *fleet) awaitMore(n int, changes ...string) {
	f.t.Helper()
	before, _ := f.ledger.counts()
	eventually(f.t, func() error {
		now, _ := f.ledger.counts()
		for _, change := range changes {
			if now[change] < before[change]+n {
				return fmt.Errorf("no more %s are acknowledged", change)
			}
		}
		return nil
	})
}

// awaitFailures waits until n more of the load's calls have failed.
func (f *fleet) awaitFailures(n int) {
	f.t.Helper()
	_, before := f.ledger.counts()
	eventually(f.t, func() error {
		if _, now := f.ledger.counts(); now < before+n {
			return errors.New("calls do not fail")
		}
		return nil
	})
}

// host enrols a host at the authority and takes it through states, all of which must succeed.
func (f *fleet) host(states ...string) string {
	f.t.Helper()
	w := f.newWorker(f.t.Context())
	name, err := w.enrol(f.authority.server)
	require.NoError(f.t, err)
	for _, state := range states {
		require.NoError(f.t, w.decide(name, state))
	}
	return name
}

// minion returns a new minion that was accepted.
func (f *fleet) minion(front *frontend) string {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), patience)
	defer cancel()
	w := f.newWorker(ctx)
	id, err := w.offer(front)
	require.NoError(f.t, err)
	require.NoError(f.t, w.decide(id, accepted))
	return id
}
