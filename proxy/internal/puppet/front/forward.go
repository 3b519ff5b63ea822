package front

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	dialTimeout = 10 * time.Second
	// answerTimeout outlasts the ten minutes that agents wait by default.
	answerTimeout = time.Hour
	// retryAfter is about as long as a compiler takes to reload.
	retryAfter = 20 * time.Second
	// flushDelay is the longest that a part of a reply waits for the next, so that both go in one write.
	flushDelay = 10 * time.Millisecond
)

// copyBuffer carries a reply from the compiler to the agent.
type copyBuffer = [32 << 10]byte

// bufferPool saves making one for each request.
type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) Get() []byte {
	if buffer, ok := p.pool.Get().(*copyBuffer); ok {
		return buffer[:]
	}
	return new(copyBuffer)[:]
}

func (p *bufferPool) Put(buffer []byte) { p.pool.Put((*copyBuffer)(buffer)) }

// newTransport uses no proxy of the environment's, and leaves compression to the two ends.
func (f *Front) newTransport() *http.Transport {
	return &http.Transport{
		DialContext: (&net.Dialer{Timeout: dialTimeout}).DialContext,
		DialTLSContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return f.dialTLS(ctx, func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return f.opts.Identity, nil })
		},
		DisableCompression:    true,
		ResponseHeaderTimeout: answerTimeout,
		MaxIdleConnsPerHost:   128,
		// Below Jetty's own limit, so that no request meets a closing connection.
		IdleConnTimeout: 20 * time.Second,
	}
}

// Forward passes a request of peer's to the compiler, and streams the answer back.
func (f *Front) Forward(w http.ResponseWriter, r *http.Request, peer state.Peer) {
	if r.Method == http.MethodConnect || !strings.HasPrefix(r.URL.Path, "/") {
		w.Header().Set("Connection", "close")
		refuse(w, http.StatusBadRequest, "this server is no general proxy; ask for a path such as /puppet/v3/environments")
		return
	}
	if isViewer(peer) {
		refuse(w, http.StatusForbidden, "a viewer's certificate is not for a compiler; use a host's")
		return
	}
	leave, waited, err := f.opts.Gate.enter(r)
	if err != nil {
		return
	}
	defer leave()
	if waited && r.TLS != nil {
		if _, err := f.opts.Identify(r.Context(), r.TLS); err != nil {
			w.Header().Set("Connection", "close")
			refuse(w, http.StatusForbidden, err.Error())
			return
		}
	}
	control, reply := http.NewResponseController(w), pacedWriter{w}
	body := &pacedBody{ReadCloser: r.Body, setDeadline: control.SetReadDeadline, credit: clientPatience}
	if r.ContentLength != 0 {
		_ = control.SetReadDeadline(time.Now().Add(clientPatience))
		_ = control.EnableFullDuplex()
		// In full duplex, the server loses the connection over a body that is left unread.
		defer r.Body.Close()
	}
	defer reply.extend()

	r = r.Clone(r.Context())
	r.Body, r.Trailer = body, nil
	// An upgraded connection would carry requests that nobody vets.
	r.Header.Del("Upgrade")
	proxy := httputil.ReverseProxy{
		Transport:     f.transport,
		FlushInterval: flushDelay,
		BufferPool:    &f.buffers,
		ErrorLog:      slog.NewLogLogger(f.opts.Logger.Handler(), slog.LevelDebug),
		// Rewrite runs after the headers named in Connection are dropped, so ours cannot be.
		Rewrite: func(request *httputil.ProxyRequest) { f.rewrite(request, peer) },
		ModifyResponse: func(*http.Response) error {
			f.answered()
			w.Header().Del("X-Puppet-Version")
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if r.Context().Err() != nil || body.broken.Load() {
				w.Header().Set("Connection", "close")
				refuse(w, http.StatusBadRequest, "the request did not arrive whole; send it again")
				return
			}
			f.failed(err)
			if f.mayBeRestarting() {
				puppetapi.SuggestRetry(w, r, retryAfter)
			}
			refuse(w, http.StatusServiceUnavailable, "the Puppet compiler behind this server is not answering; try again shortly")
		},
	}
	proxy.ServeHTTP(reply, r)
}

func (f *Front) rewrite(request *httputil.ProxyRequest, peer state.Peer) {
	in, out := request.In.URL, request.Out.URL
	out.Scheme, out.Host, out.User = f.opts.Upstream.Scheme, f.opts.Upstream.Host, nil
	// Left alone, Go would encode some paths anew and drop parameters that it cannot parse.
	out.RawQuery = in.RawQuery
	if !strings.HasPrefix(in.RawPath, "//") {
		out.Opaque = in.RawPath
	}
	dropClaims(request.Out.Header)
	f.vouch(request.Out.Header, peer)
}

// refuse sends a whole reply at once, without waiting for the rest of the request.
func refuse(w http.ResponseWriter, status int, message string) {
	w.Header().Set("Content-Type", "text/plain")
	w.Header().Set("Content-Length", strconv.Itoa(len(message)+1))
	w.WriteHeader(status)
	_, _ = io.WriteString(w, message+"\n") // A client that has gone needs no answer.
	_ = http.NewResponseController(w).Flush()
}

// claimPrefixes begin the headers by which a client could say who or where it is.
var claimPrefixes = []string{"x-client-", "x-ssl-", "ssl-client-", "x-forwarded", "forwarded", "x-real-ip"}

// dropClaims reads underscores as hyphens, as servers in the CGI tradition do.
func dropClaims(header http.Header) {
	for name := range header {
		plain := strings.ReplaceAll(strings.ToLower(name), "_", "-")
		if slices.ContainsFunc(claimPrefixes, func(prefix string) bool { return strings.HasPrefix(plain, prefix) }) {
			delete(header, name)
		}
	}
}

// voucher is an agent's certificate as headers carry it.
type voucher struct{ subject, certificate string }

// keptVouchers is for the agents whose runs are under way, so that a run's requests share one.
const keptVouchers = 512

// vouch tells the compiler who the client is.
func (f *Front) vouch(header http.Header, peer state.Peer) {
	if !isAgent(peer) {
		header.Set("X-Client-Verify", "NONE")
		return
	}
	v, kept := f.vouchers.Get(peer.Certificate)
	if !kept {
		// Puppet Server refuses the "+" that QueryEscape writes for a space.
		v = voucher{peer.Certificate.Subject.String(), url.PathEscape(string(ca.EncodeCertificates(peer.Certificate)))}
		f.vouchers.Add(peer.Certificate, v)
	}
	header.Set("X-Client-Verify", "SUCCESS")
	header.Set("X-Client-DN", v.subject)
	header.Set("X-Client-Cert", v.certificate)
}

// isViewer goes by the certificate, whose record may not have reached the replica yet.
func isViewer(peer state.Peer) bool {
	return peer.Certificate != nil && slices.ContainsFunc(peer.Certificate.URIs, func(uri *url.URL) bool {
		return peerid.Reserved(uri) && peerid.Plain(uri).Host == datadir.RoleName(pb.Role_ROLE_VIEWER)
	})
}

// isAgent keeps admins and frontends from passing for the host of the same name.
func isAgent(peer state.Peer) bool {
	switch {
	case peer.Certificate == nil:
		return false
	case peer.Issuance != nil:
		return peer.Issuance.GetGrant().GetRole() == pb.Role_ROLE_AGENT
	default:
		// The record of a new admin may not have reached the replica yet.
		return !slices.ContainsFunc(peer.Certificate.URIs, peerid.Reserved)
	}
}

const (
	// clientPatience is how long a client may keep one read or write waiting.
	clientPatience = time.Minute
	// timePerByte is what a sender earns, so that one below 1 KB/s runs out of patience.
	timePerByte = time.Millisecond
)

// pacedBody bounds the time spent waiting for a client, and not that spent
// waiting for the compiler, so an upload may be of any size.
type pacedBody struct {
	io.ReadCloser
	setDeadline func(time.Time) error
	credit      time.Duration
	ended       bool
	// broken tells the client's failure from the compiler's.
	broken atomic.Bool
}

func (b *pacedBody) Read(p []byte) (int, error) {
	if b.ended {
		// The server now reads to notice a hang-up, and a deadline would pass for one.
		return 0, io.EOF
	}
	began := time.Now()
	_ = b.setDeadline(began.Add(b.credit))
	n, err := b.ReadCloser.Read(p)
	b.credit = min(b.credit-time.Since(began)+time.Duration(n)*timePerByte, clientPatience)
	b.ended = errors.Is(err, io.EOF)
	b.broken.Store(err != nil && !b.ended)
	return n, err
}

// pacedWriter gives each write a deadline of its own.
type pacedWriter struct{ http.ResponseWriter }

func (w pacedWriter) Write(p []byte) (int, error) {
	w.extend()
	return w.ResponseWriter.Write(p)
}

func (w pacedWriter) extend() {
	_ = http.NewResponseController(w.ResponseWriter).SetWriteDeadline(time.Now().Add(clientPatience))
}

func (w pacedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
