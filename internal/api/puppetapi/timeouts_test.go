package puppetapi_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

const puppet8 = "Puppet/8.10.0 Ruby/3.3.8-p144 (x86_64-linux-gnu)"

// failingBackend takes its time over everything, and then fails.
type failingBackend struct {
	puppetapi.Backend
	delay time.Duration
	err   error
	// identifies is so at a frontend, whose replica knows the peer.
	identifies bool
	// renewals gets the state of each renewal's context at its end.
	renewals chan error
}

func (b failingBackend) fail() error {
	time.Sleep(b.delay)
	return b.err
}

func (b failingBackend) Ready() bool { return b.fail() == nil }

func (b failingBackend) Trust() *state.Trust {
	_ = b.fail()
	return nil
}

func (b failingBackend) Identify(_ context.Context, conn *tls.ConnectionState) (state.Peer, error) {
	switch {
	case len(conn.PeerCertificates) == 0:
		return state.Peer{}, nil
	case b.identifies:
		return state.Peer{Certificate: conn.PeerCertificates[0]}, nil
	default:
		return state.Peer{}, b.fail()
	}
}

func (b failingBackend) Submit(context.Context, string, string, []byte) error { return b.fail() }

func (b failingBackend) Renew(ctx context.Context, _ string, _ []byte) ([]byte, error) {
	err := b.fail()
	if b.renewals != nil {
		b.renewals <- ctx.Err()
	}
	return nil, err
}

// ask sends a request such as "GET /path".
func (b failingBackend) ask(line, userAgent string, certified bool) *httptest.ResponseRecorder {
	method, path, _ := strings.Cut(line, " ")
	request, reply := httptest.NewRequest(method, "https://ca"+path, nil), httptest.NewRecorder()
	request.Header.Set("User-Agent", userAgent)
	if certified {
		request.TLS.PeerCertificates = []*x509.Certificate{{}}
	}
	(&puppetapi.Handler{Backend: b, Logger: slog.New(slog.DiscardHandler)}).ServeHTTP(reply, request)
	return reply
}

func TestAnEnrolledAgentNeverWaits(t *testing.T) {
	outage := errkind.Unavailable.Errorf("down")
	for name, backend := range map[string]failingBackend{
		"the store is down":       {err: outage},
		"the store hangs":         {err: outage, delay: time.Hour},
		"the authority is down":   {err: outage, identifies: true},
		"the authority is silent": {err: outage, identifies: true, delay: time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				for line, certified := range map[string]bool{
					"GET /status/v1/simple/server":                     true,
					"GET /status/v1/simple":                            false,
					"GET /puppet-ca/v1/certificate/ca":                 false,
					"GET /puppet-ca/v1/certificate_revocation_list/ca": false,
					"GET /production/certificate_revocation_list/ca":   true,
					"POST /puppet-ca/v1/certificate_renewal":           true,
				} {
					began := time.Now()
					reply := backend.ask(line, puppet8, certified)
					assert.Equal(t, http.StatusServiceUnavailable, reply.Code, line)
					assert.Empty(t, reply.Header().Get("Retry-After"), line)
					assert.LessOrEqual(t, time.Since(began), 3*time.Second, line)
				}
				time.Sleep(backend.delay)
			})
		})
	}
}

func TestARenewalOverTheLimitIsNotToldToWait(t *testing.T) {
	reply := failingBackend{err: errkind.Exhausted.Errorf("too often"), identifies: true}.ask("POST /puppet-ca/v1/certificate_renewal", puppet8, true)
	assert.Equal(t, http.StatusTooManyRequests, reply.Code)
	assert.Empty(t, reply.Header().Get("Retry-After"))
}

func TestASlowRenewalGoesOnWithoutItsAgent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		backend := failingBackend{delay: 10 * time.Second, identifies: true, renewals: make(chan error)}
		assert.Equal(t, http.StatusServiceUnavailable, backend.ask("POST /puppet-ca/v1/certificate_renewal", puppet8, true).Code)
		assert.NoError(t, <-backend.renewals)
	})
}

func TestANewHostIsToldToWaitIfItCan(t *testing.T) {
	for userAgent, want := range map[string]string{
		"Puppet/5.5.22 Ruby/2.7.4-p191 (x86_64-linux-gnu)": "15",
		"Puppet/6.28.0 Ruby/2.5.9-p229 (x86_64-linux)":     "",
		"Puppet/7.23.0 Ruby/3.1.2-p20 (x86_64-linux-gnu)":  "",
		"Puppet/7.26.0 Ruby/2.7.8-p225 (x86_64-linux)":     "15",
		"Puppet/8.1.0 Ruby/3.2.2-p53 (x86_64-linux)":       "",
		puppet8:              "15",
		"Go-http-client/1.1": "15",
	} {
		for _, kind := range []errkind.Kind{errkind.Unavailable, errkind.Exhausted} {
			reply := failingBackend{err: kind.Errorf("not now")}.ask("PUT /puppet-ca/v1/certificate_request/new1", userAgent, false)
			assert.Equal(t, want, reply.Header().Get("Retry-After"), userAgent)
		}
	}
}
