package proxy_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/proxy"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestLocalMistakesSpendNoToken(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	running, f := startFrontend(t, a, "running"), newFrontend(t, a, "fe1")
	file, missing := filepath.Join(t.TempDir(), "file"), filepath.Join(t.TempDir(), "missing")
	writeFile(t, file, "not a token")

	good := f.config
	for _, tt := range []struct {
		name    string
		mistake func(*proxy.Config)
		want    string
	}{
		{"no directory", func(c *proxy.Config) { c.Dir = "" }, "pass --dir"},
		{"unwritable directory", func(c *proxy.Config) { c.Dir = filepath.Join(file, "dir") }, "cannot write to the data directory"},
		{"the authority's directory", func(c *proxy.Config) { c.Dir = a.Dir }, "is an authority's data directory"},
		{"another frontend's directory", func(c *proxy.Config) { c.Dir = running.config.Dir }, "in use by another fleetpki process"},
		{"port in use", func(c *proxy.Config) { c.Listen = running.address }, "--listen"},
		{"missing pki_dir", func(c *proxy.Config) { c.SaltPKIDir = missing }, "give the master's pki_dir"},
		{"missing cachedir", func(c *proxy.Config) { c.SaltCacheDir = missing }, "--salt-cache-dir"},
		{"cachedir alone", func(c *proxy.Config) { c.SaltPKIDir = "" }, "pass --salt-pki-dir"},
		{"no authority", func(c *proxy.Config) { c.Authorities = nil }, "pass --authority"},
		{"no token", func(c *proxy.Config) { c.TokenFile = "" }, "fleetpki token create --role frontend"},
		{"not a token", func(c *proxy.Config) { c.TokenFile = file }, "not a fleetpki token"},
	} {
		tt.mistake(&f.config)
		require.ErrorContains(t, f.try(), tt.want, tt.name)
		f.config = good
	}

	f.start()
	assert.Equal(t, "running", f.Get("/status/v1/simple").Body)
	assert.Equal(t, "running", running.Get("/status/v1/simple").Body)
}

func TestBadTokensJoinNothing(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	expired := filepath.Join(t.TempDir(), "token")
	grant := &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "late"}
	writeFile(t, expired, a.Token(&pb.CreateTokenRequest{Grant: grant, Ttl: durationpb.New(time.Nanosecond)}).Reveal())

	for _, tt := range []struct{ name, file, want string }{
		{"spent", startFrontend(t, a, "first").config.TokenFile, "used|spent"},
		{"expired", expired, "expired"},
		{"an admin's", a.TokenFile(pb.Role_ROLE_ADMIN, "alice"), "admin"},
		{"another authority's", fleettest.StartAuthority(t).TokenFile(pb.Role_ROLE_FRONTEND, "unrelated"), "another CA"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			f := newFrontend(t, a, "fe1")
			f.config.TokenFile = tt.file
			err := f.try()
			require.ErrorContains(t, err, "cannot join")
			assert.Regexp(t, tt.want, err.Error())
			assert.NoFileExists(t, filepath.Join(f.config.Dir, "frontend", "cert.pem"))
		})
	}
	status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	assert.Len(t, status.GetFrontends(), 1)
}

func TestJoinWaitsForTheAuthority(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f, impatient := newFrontend(t, a, "fe1"), newFrontend(t, a, "fe2")
	a.Stop()
	f.launch()
	impatient.launch()
	f.awaitLog("cannot join yet")
	impatient.awaitLog("cannot join yet")
	impatient.stop()

	a.Start()
	require.NoError(t, f.await())
	assert.Equal(t, 1, f.log.count("cannot join yet"))
}

func TestAJoinedFrontendNeedsNoToken(t *testing.T) {
	t.Parallel()
	f := startFrontend(t, fleettest.StartAuthority(t), "fe1")
	certificate := readFile(t, filepath.Join(f.config.Dir, "tls", "ec-p256.pem"))
	f.stop()
	require.NoError(t, os.Remove(f.config.TokenFile))

	f.start()
	assert.Equal(t, http.StatusOK, f.Get("certificate/ca").Status)
	assert.Equal(t, certificate, readFile(t, filepath.Join(f.config.Dir, "tls", "ec-p256.pem")), "a restart renews nothing")
}

func TestARequestUnderWayOutlastsAStop(t *testing.T) {
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	submitAcross := func(stop func(), address, name string) {
		conn, err := tls.Dial("tcp", address, a.TLS())
		require.NoError(t, err)
		defer conn.Close()
		replies := bufio.NewReader(conn)
		send := func(text string) int {
			_, err := conn.Write([]byte(text))
			require.NoError(t, err)
			reply, err := http.ReadResponse(replies, nil)
			require.NoError(t, err)
			require.NoError(t, reply.Body.Close())
			return reply.StatusCode
		}
		csr := fleettest.CSR(t, name, fleettest.NewKey(t))
		require.Equal(t, http.StatusContinue, send(fmt.Sprintf(
			"PUT /puppet-ca/v1/certificate_request/%s HTTP/1.1\r\nHost: ca\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n", name, len(csr))))

		stopped := make(chan struct{})
		go func() {
			defer close(stopped)
			stop()
		}()
		eventually(t, "the port to close", func() bool {
			probe, err := net.Dial("tcp", address)
			if err == nil {
				_ = probe.Close()
			}
			return err != nil
		})
		assert.Equal(t, http.StatusOK, send(string(csr)))
		<-stopped
	}
	submitAcross(f.stop, f.address, "web1")
	submitAcross(a.Stop, a.PuppetAddress, "web2")

	a.Start()
	for _, name := range []string{"web1", "web2"} {
		assert.Equal(t, http.StatusOK, a.Puppet().Get("certificate_request/"+name).Status)
	}
}

// newPuppetFrontend is named c1, and has no Salt master.
func newPuppetFrontend(t *testing.T, a *fleettest.Authority) *frontend {
	t.Helper()
	return newNamedPuppetFrontend(t, a, "c1")
}

func newNamedPuppetFrontend(t *testing.T, a *fleettest.Authority, name string) *frontend {
	t.Helper()
	f := newFrontend(t, a, name)
	f.config.SaltPKIDir, f.config.SaltCacheDir, f.config.SaltMasterID = "", "", ""
	return f
}

// awaitInForce waits as `revoke --wait` does.
func (f *frontend) awaitInForce(revision uint64) {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), patience)
	defer cancel()
	stream, err := f.authority.Admin.Await(ctx, &pb.AwaitRequest{Revision: revision})
	for err == nil {
		_, err = stream.Recv()
	}
	require.ErrorIs(f.t, err, io.EOF)
}

func (f *frontend) awaitNoProblem() {
	f.t.Helper()
	eventually(f.t, "the report has no problem", func() bool {
		report, _ := f.report()
		return report != nil && len(report.GetProblems()) == 0
	})
}

// awaitFinding checks the level of a finding, and that its fix has the words that the test goes on to follow.
func (f *frontend) awaitFinding(code string, level pb.Level, fix string) {
	f.t.Helper()
	var found *pb.HealthFinding
	eventually(f.t, "the report has "+code, func() bool {
		report, _ := f.report()
		for _, problem := range report.GetProblems() {
			if found = problem.GetFinding(); found.GetCode() == code {
				return true
			}
		}
		return false
	})
	assert.Equal(f.t, level, found.GetLevel(), code)
	assert.Contains(f.t, found.GetFix(), fix, code)
}

func TestMistakesAboutTheCompilerSpendNoToken(t *testing.T) {
	t.Parallel()
	f, file := newPuppetFrontend(t, fleettest.StartAuthority(t)), filepath.Join(t.TempDir(), "file")
	writeFile(t, file, "")
	good := f.config
	for want, mistake := range map[string]func(*proxy.Config){
		"is not a URL":              func(c *proxy.Config) { c.PuppetUpstream = "127.0.0.1:18140" },
		"must not hold credentials": func(c *proxy.Config) { c.PuppetUpstream = "http://me:hunter2@127.0.0.1" },
		"as --puppet-ssldir":        func(c *proxy.Config) { c.PuppetSSLDir = file },
		"names no user":             func(c *proxy.Config) { c.PuppetSSLDir, c.PuppetOwner = t.TempDir(), "no such user" },
		"pass --puppet-ssldir":      func(c *proxy.Config) { c.PuppetReload = "true" },
		"pass --puppet-reload":      func(c *proxy.Config) { c.PuppetReloadOnCRL = true },
		"ends TLS itself":           func(c *proxy.Config) { c.PuppetProbe = "127.0.0.1:1" },
		"must be the HOST:PORT":     func(c *proxy.Config) { c.PuppetSSLDir, c.PuppetProbe = t.TempDir(), "https://c1:8140" },
	} {
		mistake(&f.config)
		err := f.try()
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "hunter2")
		f.config = good
	}
	f.start()
}
