package puppetfront

import (
	"context"
	"crypto/tls"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	dialTimeout = 10 * time.Second
	// answerTimeout outlasts the ten minutes that agents wait by default.
	answerTimeout = time.Hour
	// retryAfter is about as long as a compiler takes to reload.
	retryAfter = 20 * time.Second
)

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
		FlushInterval: -1,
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
	vouch(request.Out.Header, peer)
}

// refuse sends a whole reply at once, without waiting for the rest of the request.
func refuse(w http.ResponseWriter, status int, message string) {
	w.Header().Set("Content-Type", "text/plain")
	w.Header().Set("Content-Length", strconv.Itoa(len(message)+1))
	w.WriteHeader(status)
	_, _ = io.WriteString(w, message+"\n") // A client that has gone needs no answer.
	_ = http.NewResponseController(w).Flush()
}
