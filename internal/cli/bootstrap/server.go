package bootstrap

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
)

const (
	puppetCA       = "/puppet-ca/v1/"
	bundlePath     = puppetCA + "certificate/ca"
	successionPath = puppetCA + "succession"
	crlPath        = puppetCA + "certificate_revocation_list/ca"

	maxReply = 1 << 20
	maxCRLs  = 64 << 20

	errInternalAlert = tls.AlertError(80)

	// A call gets the time that is left, within these bounds.
	shortestCall, longestCall = 10 * time.Second, time.Minute
)

// server is the authority or frontend that a host enrols through.
type server struct {
	Options
	*waiter
	trust         *trust
	shownIdentity shownIdentity
}

type reply struct {
	status     int
	body       []byte
	reason     errkind.Code
	retryAfter time.Duration
	peer       *x509.Certificate
}

// text is the server's explanation, fit for a terminal.
func (r reply) text() string {
	return display.Text(fmt.Sprintf("%.500s", strings.TrimSpace(string(r.body))))
}

func (r reply) unexpected() error {
	return fmt.Errorf("the server answered %d %s: %s", r.status, http.StatusText(r.status), r.text())
}

// connect returns a server that is verified. known are the CRLs that the host has already.
func connect(ctx context.Context, o Options, known []*x509.RevocationList) (*server, error) {
	if o.Token != nil && o.Token.Root() != o.Root {
		return nil, errors.New("the token is from another CA than --fingerprint names; give only the one that belongs to this fleet")
	}
	s := &server{Options: o, waiter: newWaiter(o)}
	return s, s.fetchTrust(ctx, known)
}

// fetchTrust is the only exchange with an unverified peer, and says nothing about this host.
func (s *server) fetchTrust(ctx context.Context, known []*x509.RevocationList) error {
	distrust := func(err error) error { return fmt.Errorf("%s is not trusted: %w", s.Server, err) }
	bundle, err := s.fetchPublic(ctx, bundlePath)
	if err != nil {
		return err
	}
	chain, err := ca.ParseChain(bundle.body)
	if err != nil {
		return distrust(fmt.Errorf("its CA bundle is unsound: %w", err))
	}
	issuers, err := s.fetchIssuers(ctx, chain)
	if err != nil {
		return err
	}
	if len(issuers) == 0 || len(issuers) == 1 && issuers[0] == chain.Root() && !ca.IssuedBy(bundle.peer, chain.Root()) {
		return distrust(s.errNotPinned(chain))
	}
	crls, err := s.fetchPublic(ctx, crlPath)
	if err != nil {
		return err
	}
	if s.trust, err = newTrust(chain, issuers, crls.body, known); err != nil {
		return distrust(err)
	}
	if err := cmp.Or(s.verifyPeer(bundle.peer), s.verifyPeer(crls.peer)); err != nil {
		return distrust(err)
	}
	return nil
}

// fetchIssuers returns the CAs of chain that the pin names, which after a rotation takes the succession to tell.
func (s *server) fetchIssuers(ctx context.Context, chain *ca.Chain) ([]*x509.Certificate, error) {
	if issuers := s.pinnedIssuers(chain, nil); len(issuers) == len(chain.Certificates()) {
		return issuers, nil
	}
	r, err := s.persist(ctx, http.MethodGet, successionPath, noBody, nil)
	// A CA that never rotated has none, and a server that withholds it gains nothing.
	succession, _ := ca.ParseCertificates(r.body)
	return s.pinnedIssuers(chain, succession), err
}

func (s *server) fetchPublic(ctx context.Context, path string) (reply, error) {
	r, err := s.persist(ctx, http.MethodGet, path, noBody, nil)
	const fix = "give --server the Puppet port of the authority or a frontend"
	if _, notTLS := errors.AsType[tls.RecordHeaderError](err); notTLS {
		err = fmt.Errorf("%w; %s", err, fix)
	} else if err == nil && r.status != http.StatusOK {
		err = fmt.Errorf("%s serves no CA; %s (%w)", s.Server, fix, r.unexpected())
	}
	return r, err
}

func (s *server) verifyPeer(cert *x509.Certificate) error {
	return s.trust.verifyServer(cert, (&url.URL{Host: s.Server}).Hostname())
}

// body makes what is sent. It is asked for each attempt, since a JWT may not outlast an outage.
type body func() ([]byte, error)

func noBody() ([]byte, error) { return nil, nil }

// call sends nothing until the peer of its own connection is verified.
func (s *server) call(ctx context.Context, method, path string, body body) (reply, error) {
	return s.persist(ctx, method, path, body, func(state tls.ConnectionState) error { return s.verifyPeer(state.PeerCertificates[0]) })
}

// get returns what the server has at path. found is false after an error, a 404, or another of the statuses in absent.
func (s *server) get(ctx context.Context, path string, absent ...int) (body []byte, found bool, err error) {
	r, err := s.call(ctx, http.MethodGet, path, noBody)
	if err != nil || r.status == http.StatusNotFound || slices.Contains(absent, r.status) {
		return nil, false, err
	}
	if r.status != http.StatusOK {
		return nil, false, r.unexpected()
	}
	return r.body, true, nil
}

// persist repeats a request until the server is there and not too busy for it.
func (s *server) persist(ctx context.Context, method, path string, body body, verify func(tls.ConnectionState) error) (reply, error) {
	for {
		content, err := body()
		if err != nil {
			return reply{}, err
		}
		r, err := s.exchange(ctx, method, path, content, verify)
		switch {
		case err != nil && !isPassing(err):
			return r, fmt.Errorf("%s: %w", s.Server, err)
		case err != nil:
		case r.status == http.StatusTooManyRequests, http.StatusBadGateway <= r.status && r.status <= http.StatusGatewayTimeout:
			err = r.unexpected()
		default:
			return r, nil
		}
		if err := s.wait(ctx, fmt.Sprintf("%s: %v", s.Server, err), r.retryAfter); err != nil {
			return r, err
		}
	}
}

// isPassing picks out the faults of a network that is coming up, or a server that is restarting.
func isPassing(err error) bool {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		// A frontend that has yet to get its certificate sends this alert, whose type Go does not export.
		starting := op.Op == "remote error" && op.Err.Error() == errInternalAlert.Error()
		return starting || op.Op == "dial" || op.Op == "read" || op.Op == "write"
	}
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, context.DeadlineExceeded)
}

func (s *server) exchange(ctx context.Context, method, path string, body []byte, verify func(tls.ConnectionState) error) (reply, error) {
	ctx, cancel := context.WithTimeout(ctx, s.callLimit())
	defer cancel()
	address := url.URL{Scheme: "https", Host: s.Server, Path: path}
	request, err := http.NewRequestWithContext(ctx, method, address.String(), bytes.NewReader(body))
	if err != nil {
		return reply{}, err
	}
	mediaType := "application/json"
	if strings.HasPrefix(path, puppetCA) {
		mediaType = "text/plain"
	}
	request.Header.Set("Accept", mediaType)
	request.Header.Set("Content-Type", mediaType)
	// A bare transport follows no redirect.
	transport := &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{
		InsecureSkipVerify: true, //nolint:gosec // The pinned CA takes the place of the system's.
		VerifyConnection:   verify,
	}}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return reply{}, err
	}
	defer response.Body.Close()
	limit := maxReply
	if path == crlPath {
		limit = maxCRLs
	}
	r := reply{status: response.StatusCode, reason: errkind.Code(response.Header.Get(puppetapi.ReasonHeader)), peer: response.TLS.PeerCertificates[0]}
	if seconds, err := strconv.ParseUint(response.Header.Get("Retry-After"), 10, 16); err == nil {
		r.retryAfter = time.Duration(seconds) * time.Second
	}
	if r.body, err = io.ReadAll(io.LimitReader(response.Body, int64(limit)+1)); len(r.body) > limit {
		err = fmt.Errorf("its reply is over the limit of %d MiB; check --server", limit>>20)
	}
	return r, err
}

const (
	shortestPause, longestPause = 250 * time.Millisecond, 5 * time.Second
	longestRetryAfter           = time.Minute
	reminderInterval            = time.Minute
)

// waiter paces the attempts of one enrolment, and keeps its user told why it waits.
type waiter struct {
	notef    func(format string, args ...any)
	deadline time.Time
	pause    time.Duration
	shown    string
	shownAt  time.Time
	// impatient is set for a step that is not worth a second attempt.
	impatient bool
}

func newWaiter(o Options) *waiter {
	return &waiter{notef: o.Notef, deadline: time.Now().Add(o.Timeout), pause: shortestPause}
}

func (w *waiter) callLimit() time.Duration {
	return min(max(time.Until(w.deadline), shortestCall), longestCall)
}

// wait sleeps until the next attempt is due, or fails if the time is up.
// awaited completes the sentence "Waiting for ...".
func (w *waiter) wait(ctx context.Context, awaited string, retryAfter time.Duration) error {
	if w.impatient {
		return fmt.Errorf("it would have to wait for %s", awaited)
	}
	left := time.Until(w.deadline)
	if left <= 0 {
		return fmt.Errorf("timed out, but the same command will carry on from here; it was waiting for %s", awaited)
	}
	if awaited != w.shown || time.Since(w.shownAt) >= reminderInterval {
		w.notef("Waiting up to %s for %s", left.Round(time.Second), awaited)
		w.shown, w.shownAt = awaited, time.Now()
	}
	pause := max(w.pause, min(retryAfter, longestRetryAfter))
	pause += rand.N(pause / 4) //nolint:gosec // It only spreads out hosts that boot together.
	w.pause = min(2*w.pause, longestPause)
	if !flow.Sleep(ctx, min(pause, left)) {
		return ctx.Err()
	}
	return nil
}
