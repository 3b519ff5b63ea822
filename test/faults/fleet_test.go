//go:build faults && linux

package faults

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const (
	bundlePath = "certificate/ca"
	crlPath    = "certificate_revocation_list/ca"
)

var errNotFound = errors.New("not found")

// fleet is an authority that signs every request, its frontends, and a ledger of what they acknowledged.
type fleet struct {
	t         *testing.T
	authority *authority
	// authorities begins with authority. Any others share its database.
	authorities []*authority
	frontends   []*frontend
	// adminDir is the --dir of every admin's call.
	adminDir string
	chain    *ca.Chain
	client   *http.Client
	ledger   *ledger
	// rest is the longest that a worker of the load idles between two names.
	rest time.Duration
}

type authority struct {
	*server
	grpc string
}

// frontend stands beside the directories of a Salt master, whose part the tests play.
type frontend struct {
	*server
	pkiDir, cacheDir string
	// metrics is the address of /readyz.
	metrics string
	master  *fleettest.SaltMaster
}

func newAuthority(t *testing.T, dir string, flags ...string) *authority {
	t.Helper()
	grpc := freeAddress(t)
	args := append([]string{"serve", "--grpc-listen", grpc, "--autosign", "true", "--request-rate", "0"}, flags...)
	return &authority{newServer(t, dir, args...), grpc}
}

var initFlags = []string{"--init", "--key-type", "ec-p256"}

// startFleet makes a CA under parent.
func startFleet(t *testing.T, parent string, flags ...string) *fleet {
	t.Helper()
	a := newAuthority(t, filepath.Join(parent, "authority"), slices.Concat(initFlags, flags)...)
	a.start()
	return fleetOf(t, a)
}

func fleetOf(t *testing.T, a *authority) *fleet {
	t.Helper()
	bundle := readFile(t, datadir.Dir(a.dir).Bundle())
	chain, err := ca.ParseChain(bundle)
	require.NoError(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(chain.Root())
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, ServerName: "localhost"}, MaxIdleConnsPerHost: 8}
	t.Cleanup(transport.CloseIdleConnections)
	return &fleet{t: t, authority: a, authorities: []*authority{a}, adminDir: a.dir, chain: chain, client: &http.Client{Transport: transport, Timeout: patience}, ledger: newLedger()}
}

// addSecondAuthority starts one under parent, and has the admin log in to both.
func (f *fleet) addSecondAuthority(parent string, flags ...string) *authority {
	f.t.Helper()
	second := newAuthority(f.t, filepath.Join(parent, "authority"), flags...)
	require.NoError(f.t, os.Mkdir(second.dir, 0o700))
	_, err := output(f.t.Context(), "cp", "-a", datadir.Dir(f.authority.dir).SigningKeys(), second.dir)
	require.NoError(f.t, err)
	second.start()
	f.authorities = append(f.authorities, second)
	token := f.tokenFile("--role", "admin", "--name", "alice")
	f.adminDir = f.t.TempDir()
	f.cli("login", "--authority", f.authority.grpc+","+second.grpc, "--token-file", token)
	return second
}

func (f *fleet) addFrontend(authorities ...string) *frontend {
	f.t.Helper()
	return f.addFrontendUnder(f.t.TempDir(), authorities...)
}

func (f *fleet) addFrontendUnder(parent string, authorities ...string) *frontend {
	f.t.Helper()
	name := fmt.Sprintf("master%d.test", len(f.frontends))
	front := &frontend{pkiDir: fleettest.PKIDir(f.t), cacheDir: f.t.TempDir(), metrics: freeAddress(f.t)}
	front.master = fleettest.StartSaltMaster(f.t, front.cacheDir)
	require.NoError(f.t, os.Mkdir(filepath.Join(front.pkiDir, "minions_pre"), 0o700))
	front.server = newServer(f.t, filepath.Join(parent, "frontend"), "frontend", "--authority", strings.Join(authorities, ","), "--metrics-listen", front.metrics,
		"--token-file", f.tokenFile("--role", "frontend", "--name", name, "--alt-name", "localhost"),
		"--salt-pki-dir", front.pkiDir, "--salt-cache-dir", front.cacheDir, "--salt-sock-dir", front.master.SockDir)
	front.start()
	f.frontends = append(f.frontends, front)
	return front
}

func (f *fleet) tokenFile(flags ...string) string {
	f.t.Helper()
	path := filepath.Join(f.t.TempDir(), "token")
	writeFile(f.t, path, []byte(f.cli(append([]string{"token", "create"}, flags...)...)))
	return path
}

func (f *fleet) tryCLI(args ...string) (string, error) {
	return output(f.t.Context(), binary, slices.Concat(args, []string{"--dir", f.adminDir})...)
}

func (f *fleet) cli(args ...string) string {
	f.t.Helper()
	stdout, err := f.tryCLI(args...)
	require.NoError(f.t, err)
	return stdout
}

type row struct{ Name, State, Serial string }

// list returns every host and minion by name.
func (f *fleet) list() map[string]row {
	f.t.Helper()
	var rows []row
	require.NoError(f.t, json.Unmarshal([]byte(f.cli("list", "--all", "--json")), &rows))
	byName := map[string]row{}
	for _, r := range rows {
		byName[r.Name] = r
	}
	return byName
}

// call makes one call of the Puppet CA API without a certificate.
func (f *fleet) call(ctx context.Context, s *server, method, path string, body []byte) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, "https://"+s.address+"/puppet-ca/v1/"+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	response, err := f.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	switch {
	case err != nil || response.StatusCode == http.StatusOK:
		return text, err
	case response.StatusCode == http.StatusNotFound:
		return nil, errNotFound
	default:
		return nil, fmt.Errorf("%s %s: %s: %s", method, path, response.Status, text)
	}
}

func (f *fleet) get(s *server, path string) ([]byte, error) {
	return f.call(f.t.Context(), s, http.MethodGet, path, nil)
}

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return data
}

func writeFile(t *testing.T, path string, data []byte) {
	t.Helper()
	require.NoError(t, os.WriteFile(path, data, 0o600))
}
