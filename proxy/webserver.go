package proxy

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/state"
)

// webServer is the Apache or nginx that ends agents' TLS, and passes their requests for the CA on.
// Its certificate is no host's, so nothing that it passes on can renew it or count as its own doing.
type webServer struct{ cert *x509.Certificate }

func readWebServer(path string) (*webServer, error) {
	certs, err := keyfile.ReadCertificates(path)
	if err != nil {
		return nil, fmt.Errorf("--puppet-link-cert: %w; name the certificate that the web server shows to its compiler", err)
	}
	if len(certs) != 1 || !ca.IsRoot(certs[0]) {
		return nil, fmt.Errorf("--puppet-link-cert: %s is not one self-signed certificate; name the one that was made for the link between the web server and its compiler", path)
	}
	return &webServer{certs[0]}, nil
}

func (s *webServer) isPeer(conn *tls.ConnectionState) bool {
	return conn != nil && len(conn.PeerCertificates) > 0 && conn.PeerCertificates[0].Equal(s.cert)
}

// admit lets the web server through the handshakes of a listener.
func (s *webServer) admit(listener *tls.Config) *tls.Config {
	admitting := listener.Clone()
	admitting.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		forHosts, err := listener.GetConfigForClient(hello)
		if err != nil {
			return nil, err
		}
		config := forHosts.Clone()
		// Apache shows only a certificate whose issuer is asked for. The pool verifies nothing.
		config.ClientCAs = forHosts.ClientCAs.Clone()
		config.ClientCAs.AddCert(s.cert)
		config.VerifyConnection = func(conn tls.ConnectionState) error {
			if s.isPeer(&conn) {
				return nil
			}
			return forHosts.VerifyConnection(conn)
		}
		return config, nil
	}
	return admitting
}

// relay gives next the web server's requests as if the agent had connected by itself, so that the same
// rules hold. None of those makes an admin at a frontend.
func (s *webServer) relay(next http.Handler, trust func() *state.Trust) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s.isPeer(r.TLS) {
			shown, err := relayedCertificates(r.Header, trust())
			if err != nil {
				http.Error(w, "the certificate that the web server passed on is refused: "+err.Error(), http.StatusForbidden)
				return
			}
			r = r.Clone(r.Context())
			r.TLS = &tls.ConnectionState{PeerCertificates: shown}
		}
		next.ServeHTTP(w, r)
	})
}

// relayedCertificates returns the agent's certificate once it has passed the check of a handshake, or none if it showed none.
func relayedCertificates(header http.Header, trust *state.Trust) ([]*x509.Certificate, error) {
	// Joined, a header that was added to the client's own fits neither of the tests below.
	verified, escaped := strings.Join(header.Values("X-Client-Verify"), ","), strings.Join(header.Values("X-Client-Cert"), "")
	if escaped == "" {
		return nil, nil
	}
	text, _ := url.PathUnescape(escaped) // A failure leaves no certificate.
	certs, err := ca.ParseCertificates([]byte(text))
	if err != nil || len(certs) != 1 || verified != "SUCCESS" {
		return nil, errors.New("it takes one certificate in X-Client-Cert, and SUCCESS in X-Client-Verify; set both as the manual's page on compilers does")
	}
	return certs, trust.Verify(certs[0], x509.ExtKeyUsageClientAuth, time.Now())
}
