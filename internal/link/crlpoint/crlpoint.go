package crlpoint

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"encoding/asn1"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

const issuerKey = "issuer"

// Check refuses a URL at which clients would find no CRL. Its errors do not repeat the URL, which may hold a password.
func Check(point string) error {
	u, err := url.Parse(point)
	switch {
	case err != nil || u.Scheme != "http" || u.Hostname() == "" || u.String() != point:
		return errors.New("write a plain HTTP URL in ASCII, such as http://ca.example.com:8888/ca.crl")
	case u.User != nil || strings.ContainsAny(point, "?#"):
		return errors.New("leave out the login, the query and the fragment")
	case isOCSP(u.Path):
		return errors.New("that path is answered as OCSP; use one such as /ca.crl")
	}
	if !netaddr.CanDial(cmp.Or(u.Port(), "80")) {
		return errors.New("give it a port from 1 to 65535")
	}
	return nil
}

// Of returns the URL for the certificates of issuer, or "" if there is no point.
func Of(point string, issuer *x509.Certificate) string {
	if point == "" {
		return ""
	}
	if u, err := url.Parse(point); err == nil && u.Path == "" {
		point += "/" // Not every client adds it before a query.
	}
	return point + "?" + issuerKey + "=" + ca.IssuerID(issuer)
}

// Asked reports whether a request to the plain HTTP port is for a CRL.
func Asked(r *http.Request) bool {
	return (r.Method == http.MethodGet || r.Method == http.MethodHead) && !isOCSP(r.URL.Path)
}

// Issuer returns the id of the CA whose CRL a request is for, or "" if it names none.
func Issuer(r *http.Request) string { return r.URL.Query().Get(issuerKey) }

// isOCSP is true below /ocsp, and of a request in base64 (RFC 6960, appendix A.1), which is a sequence in DER.
func isOCSP(path string) bool {
	path = strings.TrimLeft(path, "/")
	der, err := base64.StdEncoding.DecodeString(path)
	return strings.HasPrefix(path+"/", "ocsp/") || err == nil && len(der) > 0 && der[0] == 0x20|asn1.TagSequence
}

// ErrStale means that a distribution point serves an earlier list of the right CA.
var ErrStale = errors.New("it serves an earlier CRL")

// Verify fetches url as a service would, and returns nil if that gives current, the latest list of issuer.
func Verify(ctx context.Context, url string, issuer *x509.Certificate, current *x509.RevocationList) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	// A bare transport uses no proxy and follows no redirect, so nothing is dialled that the operator did not name.
	reply, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return fmt.Errorf("it answers with the status %d", reply.StatusCode)
	}
	const roomForOtherEntries = 4 << 20
	der, err := io.ReadAll(io.LimitReader(reply.Body, 2*int64(len(current.Raw))+roomForOtherEntries))
	if err != nil || bytes.Equal(der, current.Raw) {
		return err
	}
	served, err := ca.ParseCRL(der)
	switch {
	case err != nil:
		return errors.New("its answer is no CRL in DER")
	case !ca.CRLSignedBy(served, issuer):
		return errors.New("it serves the CRL of another CA")
	case ca.CompareCRLs(served, current) < 0:
		return ErrStale
	default:
		return nil
	}
}
