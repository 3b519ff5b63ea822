//go:build faults && linux

package faults

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

// judge keeps the revocations for which `fleetpki revoke` exited 0, and holds
// each frontend that is ready to them. The openssl program gives the verdicts.
type judge struct {
	*fleet
	openssl string
	// dir holds the CA bundle, and the hosts' certificates under their names.
	dir string
	// control is never revoked. OpenSSL must accept it, or its refusals would prove nothing.
	control string

	mu             sync.Mutex
	hosts, minions []string
	// shown counts the hosts that OpenSSL has judged at each frontend.
	shown map[*frontend]int
	// looks counts the CRLs that OpenSSL has judged by.
	looks int
}

func newJudge(f *fleet) *judge {
	f.t.Helper()
	openssl, err := exec.LookPath("openssl")
	require.NoError(f.t, err, "install the openssl package")
	j := &judge{fleet: f, openssl: openssl, dir: f.t.TempDir(), control: f.host(), shown: map[*frontend]int{}}
	writeFile(f.t, filepath.Join(j.dir, "ca.pem"), readFile(f.t, datadir.Dir(f.authority.dir).Bundle()))
	require.NoError(f.t, j.keepCertificate(f.authority.server, j.control))
	return j
}

func (j *judge) keepCertificate(from *server, name string) error {
	text, err := j.get(from, "certificate/"+name)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(j.dir, name), text, 0o600)
}

// start keeps revoking hosts and minions with the real command, and looking at each frontend.
func (j *judge) start() (stop func()) {
	steps := []func(*worker){func(w *worker) {
		if id, err := w.offer(j.frontends[rand.N(len(j.frontends))]); err == nil && w.decide(id, accepted) == nil {
			j.revoke(w.ctx, id, rejected, &j.minions)
		}
	}}
	for _, a := range j.authorities {
		steps = append(steps, func(w *worker) {
			if name, err := w.enrol(a.server); err == nil && j.keepCertificate(a.server, name) == nil {
				j.revoke(w.ctx, name, revoked, &j.hosts)
			}
		})
	}
	for _, front := range j.frontends {
		steps = append(steps, func(*worker) { _ = j.hold(front) }) // A frontend may be away.
	}
	return j.repeat(steps...)
}

// revoke repeats the command until it exits 0, as an admin would, and then adds the name to a list.
func (j *judge) revoke(ctx context.Context, name, state string, inForce *[]string) {
	for recorded := false; pause(ctx) && !j.t.Failed(); time.Sleep(rand.N(j.rest + 1)) {
		var exit error
		_ = j.ledger.attempt(revocation, name, state, func() error { // The ledger has the error.
			var stdout string
			stdout, exit = output(ctx, binary, "revoke", name, "--json", "--timeout", "3s", "--dir", j.adminDir)
			var report struct{ Outcomes []struct{ Result string } }
			if json.Unmarshal([]byte(stdout), &report) != nil || len(report.Outcomes) == 0 {
				return errors.Join(errors.New("no outcome"), exit)
			}
			// A repeat would otherwise hide the loss of the first.
			allowed := []string{"unchanged"}
			if !recorded {
				allowed = append(allowed, "changed")
			}
			if result := report.Outcomes[0].Result; !slices.Contains(allowed, result) {
				j.t.Errorf("an acknowledged change of %s is lost, since revoke says %q", name, result)
			}
			recorded = true
			return nil
		})
		if exit == nil {
			j.mu.Lock()
			defer j.mu.Unlock()
			*inForce = append(*inForce, name)
			return
		}
	}
}

func (j *judge) counts() (hosts, minions, looks int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return len(j.hosts), len(j.minions), j.looks
}

// hold fails the test if a frontend is ready and admits what it must not. Its error means that there is no verdict.
func (j *judge) hold(front *frontend) error {
	admitted, err := j.look(front)
	assert.Empty(j.t, admitted, "%s is ready, and admits these although their revocation was called in force", front.address)
	return err
}

// look returns those that a ready frontend admits. To spare time, OpenSSL is shown
// only the hosts that are new to it, the latest, and any whose serial the CRL lacks.
func (j *judge) look(front *frontend) (admitted []string, err error) {
	// Only what was in force before the look can be held against it.
	j.mu.Lock()
	hosts, minions, shown := j.hosts, j.minions, j.shown[front]
	j.mu.Unlock()
	if err := j.ready(front); err != nil {
		return nil, err
	}
	crl, err := j.get(front.server, crlPath)
	for _, id := range minions {
		if _, err := os.Stat(filepath.Join(front.pkiDir, "minions", id)); err == nil {
			admitted = append(admitted, id)
		}
	}
	if err := errors.Join(err, j.ready(front)); err != nil {
		return nil, err
	}

	listed := map[string]bool{}
	if crls, err := ca.ParseCRLs(crl); err == nil {
		listed = serialsIn(crls[0])
	}
	var doubted []string
	for i, name := range hosts {
		if i >= shown-1 || !listed[j.ledger.serial(name)] {
			doubted = append(doubted, name)
		}
	}
	for some := range slices.Chunk(doubted, 200) {
		unrefused, err := j.unrefused(crl, some)
		if err != nil {
			return admitted, err
		}
		admitted = append(admitted, unrefused...)
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.shown[front] = len(hosts)
	j.looks += min(1, len(doubted))
	return admitted, nil
}

func (j *judge) ready(front *frontend) error {
	request, err := http.NewRequestWithContext(j.t.Context(), http.MethodGet, "http://"+front.metrics+"/readyz", nil)
	if err != nil {
		return err
	}
	response, err := j.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s is not ready: %s", front.address, response.Status)
	}
	return nil
}

// unrefused returns the hosts that OpenSSL does not call revoked, given a frontend's CRLs.
func (j *judge) unrefused(crls []byte, hosts []string) ([]string, error) {
	args := append([]string{"verify", "-crl_check_all", "-CAfile", "ca.pem", "-CRLfile", "/dev/stdin", j.control}, hosts...)
	cmd := command(j.t.Context(), j.openssl, args...)
	var stdout, stderr strings.Builder
	cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr = j.dir, strings.NewReader(string(crls)), &stdout, &stderr
	_ = cmd.Run() // It fails if it refuses any, so only its words tell.
	if err := j.t.Context().Err(); err != nil {
		return nil, err
	}
	if !strings.HasPrefix(stdout.String(), j.control+": OK\n") {
		j.t.Errorf("by a ready frontend's CRLs, OpenSSL does not accept a host that nobody revoked:\n%.1000s", &stderr)
		return nil, errors.New("a bad CRL")
	}
	return slices.DeleteFunc(slices.Clone(hosts), func(name string) bool {
		return strings.Contains(stderr.String(), "certificate revoked\nerror "+name+": verification failed\n")
	}), nil
}

// holdAll waits until every frontend is ready, and has been looked at.
func (j *judge) holdAll() {
	j.t.Helper()
	for _, front := range j.frontends {
		eventually(j.t, func() error { return j.hold(front) })
	}
}

func TestTheJudgeCatchesAFalseClaim(t *testing.T) {
	t.Parallel()
	f := startFleet(t, t.TempDir())
	front := f.addFrontend(f.authority.grpc)
	j := newJudge(f)
	gone, spared, minion := f.host(revoked), f.host(), f.minion(front)
	f.awaitEqualFrontends()
	for _, name := range []string{gone, spared} {
		require.NoError(t, j.keepCertificate(f.authority.server, name))
	}
	j.hosts, j.minions = []string{spared, gone}, []string{minion}
	for range 2 { // The second time, no host is new.
		admitted, err := j.look(front)
		require.NoError(t, err)
		assert.ElementsMatch(t, []string{spared, minion}, admitted)
	}
}
