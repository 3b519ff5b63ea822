//go:build faults && linux

package faults

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

// revokedSerials fetches a server's CRL. One that is unsound, or older than any
// it served before, fails the test.
func (f *fleet) revokedSerials(s *server) (map[string]bool, error) {
	text, err := f.get(s, crlPath)
	if err != nil {
		return nil, err
	}
	crls, err := ca.ParseCRLs(text)
	if err != nil || f.chain.IssuerOfCRL(crls[0]) == nil {
		f.t.Errorf("%s serves a CRL that its CA did not sign", s.address)
		return nil, errors.New("a bad CRL")
	}
	if newest := f.ledger.sawCRL(s, crls[0].Number); newest.Cmp(crls[0].Number) > 0 {
		f.t.Errorf("%s serves CRL %d, having served %d", s.address, crls[0].Number, newest)
	}
	return serialsIn(crls[0]), nil
}

func serialsIn(crl *x509.RevocationList) map[string]bool {
	serials := map[string]bool{}
	for _, entry := range crl.RevokedCertificateEntries {
		serials[entry.SerialNumber.Text(16)] = true
	}
	return serials
}

// breaches says where the authority, now at rest, departs from the ledger.
func (f *fleet) breaches() (found []string) {
	f.t.Helper()
	listed := f.list()
	crl, err := f.revokedSerials(f.authority.server)
	require.NoError(f.t, err)
	for name, r := range f.ledger.snapshot() {
		breach := func(format string, args ...any) { found = append(found, name+" "+fmt.Sprintf(format, args...)) }
		state := cmp.Or(listed[name].State, absent)
		if !slices.Contains(r.states, state) {
			breach("is %s, not %s", state, strings.Join(r.states, " or "))
		}
		if r.saltKey != "" {
			continue
		}
		serial, err := f.servedSerial(f.authority.server, name)
		if !errors.Is(err, errNotFound) {
			require.NoError(f.t, err)
		}
		if serial != strings.TrimLeft(strings.ToLower(listed[name].Serial), "0") {
			breach("is not listed with the certificate that is served")
		}
		if r.serial == "" {
			if serial != "" { // Serving it now is an acknowledgement too.
				f.ledger.edit(name, func(r *record) { r.serial, r.states = serial, []string{signed} })
			}
			continue
		}
		if serial != "" && serial != r.serial {
			breach("has another certificate than was first served")
		}
		if r.states[0] != signed && !crl[r.serial] {
			breach("is not in the CRL")
		}
		if state == signed && crl[r.serial] {
			breach("is in the CRL")
		}
	}
	return found
}

// differences says how a frontend differs from the authority, by doctor and by looking.
func (f *fleet) differences(front *frontend) error {
	for _, each := range f.frontends {
		each.master.Maintain() // Doctor judges them all.
	}
	if _, err := f.tryCLI("doctor"); err != nil {
		return err
	}
	for _, path := range []string{bundlePath, crlPath} {
		want, wantErr := f.get(f.authority.server, path)
		if got, err := f.get(front.server, path); wantErr != nil || err != nil || !bytes.Equal(got, want) {
			return errors.Join(fmt.Errorf("the frontend's %s is not the authority's", path), wantErr, err)
		}
	}
	want, got, records := map[string]string{}, map[string]string{}, f.ledger.snapshot()
	for id, row := range f.list() {
		if dir, mirrored := map[string]string{accepted: "minions", rejected: "minions_rejected"}[row.State]; mirrored {
			want[filepath.Join(front.pkiDir, dir, id)] = records[id].saltKey
		}
	}
	paths, err := filepath.Glob(filepath.Join(front.pkiDir, "minions*", "*"))
	for _, path := range paths {
		key, readErr := os.ReadFile(path)
		got[path], err = string(key), errors.Join(err, readErr)
	}
	if !maps.Equal(got, want) {
		return fmt.Errorf("the %d keys in the pki_dir are not the authority's %d", len(got), len(want))
	}
	return err
}

func (f *fleet) awaitEqualFrontends() {
	f.t.Helper()
	for _, front := range f.frontends {
		eventually(f.t, func() error { return f.differences(front) })
		_, err := f.revokedSerials(front.server)
		require.NoError(f.t, err)
	}
}

// verify holds a fleet at rest to all its promises. It ends by revoking every host by name.
func (f *fleet) verify() {
	f.t.Helper()
	f.awaitEqualFrontends()
	require.Empty(f.t, f.breaches())
	f.cli("audit", "verify")

	f.cli("revoke", "--kind", "puppet", "--yes", "*")
	crl, err := f.revokedSerials(f.authority.server)
	require.NoError(f.t, err)
	served := 0
	for name, r := range f.ledger.snapshot() {
		if r.serial != "" {
			served++
			require.True(f.t, crl[r.serial], "the certificate of %s was served, and cannot be revoked", name)
		}
	}
	f.awaitEqualFrontends()
	f.t.Logf("%s; none lost, and all %d certificates served could be revoked", f.ledger, served)
}

func TestTheChecksCatchAStoreThatForgets(t *testing.T) {
	t.Parallel()
	f := startFleet(t, t.TempDir())
	front := f.addFrontend(f.authority.grpc)
	toRevoke, toClean := f.host(), f.host()
	path := datadir.Dir(f.authority.dir).Store()
	f.authority.kill()
	older := readFile(t, path)
	f.authority.start()

	w := f.newWorker(t.Context())
	require.NoError(t, w.decide(toRevoke, revoked))
	require.NoError(t, w.decide(toClean, absent))
	host, minion := f.host(), f.minion(front)
	f.awaitEqualFrontends()
	require.Empty(t, f.breaches())

	f.authority.kill()
	writeFile(t, path, older)
	f.authority.start()
	// The older CRL would fail this test, where it is meant to be served.
	delete(f.ledger.newestCRL, f.authority.server)
	assert.ElementsMatch(t, []string{
		toRevoke + " is signed, not revoked", toRevoke + " is not in the CRL",
		toClean + " is signed, not absent", toClean + " is not in the CRL",
		host + " is absent, not signed", minion + " is absent, not accepted",
	}, f.breaches())
	assert.Error(t, f.differences(front))
}
