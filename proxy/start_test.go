package proxy_test

import (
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
		{"another authority's", fleettest.StartAuthority(t).TokenFile(pb.Role_ROLE_FRONTEND, "stranger"), "another CA"},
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
