package identity

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

const (
	// fetchTimeout is for both documents. It is well within what a frontend waits for the authority.
	fetchTimeout    = 5 * time.Second
	maxDocumentSize = 1 << 20
	maxRedirects    = 3
)

// discovery fetches an issuer's keys by way of its OpenID configuration. The OIDC library's
// own fetching has no limits, and never learns that a key was withdrawn.
type discovery struct {
	issuer string
	// local is set for an issuer on loopback, the only one that may do without TLS.
	local  bool
	client *http.Client
}

func newDiscovery(issuer Issuer) (*discovery, error) {
	address, err := url.Parse(issuer.URL)
	if err != nil {
		address = &url.URL{}
	}
	d := &discovery{issuer: issuer.URL, local: netaddr.IsLoopback(address.Hostname())}
	if err := d.checkURL(address); err != nil {
		return nil, fmt.Errorf("its keys would be fetched from the issuer, and %w; correct that, or give them in jwks", err)
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if issuer.CA != "" {
		certs, err := ca.ParseCertificates([]byte(issuer.CA))
		if err != nil || strings.Contains(issuer.CA, "PRIVATE KEY") {
			return nil, errors.New("ca must hold certificates and no key; give the PEM text itself, not a file's name")
		}
		config.RootCAs = x509.NewCertPool()
		for _, cert := range certs {
			config.RootCAs.AddCert(cert)
		}
	}
	d.client = &http.Client{
		Transport: &http.Transport{
			Proxy: proxyFor, DialContext: (&net.Dialer{Timeout: fetchTimeout, Control: guardDial}).DialContext,
			TLSClientConfig: config, TLSHandshakeTimeout: fetchTimeout, DisableKeepAlives: true, MaxResponseHeaderBytes: 64 << 10,
		},
		CheckRedirect: func(next *http.Request, earlier []*http.Request) error {
			if len(earlier) > maxRedirects {
				return errors.New("it redirects too often")
			}
			return d.checkURL(next.URL)
		},
	}
	return d, nil
}

func (d *discovery) fetchKeys(ctx context.Context) (keySet, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	text, err := d.get(ctx, strings.TrimSuffix(d.issuer, "/")+"/.well-known/openid-configuration")
	if err != nil {
		return nil, fmt.Errorf("its issuer's OpenID configuration: %w", err)
	}
	var configuration struct {
		Issuer string `json:"issuer"`
		Keys   string `json:"jwks_uri"`
	}
	if json.Unmarshal(text, &configuration) != nil || configuration.Issuer != d.issuer {
		return nil, fmt.Errorf("its issuer's OpenID configuration is that of %.200q", configuration.Issuer)
	}
	var keys keySet
	if text, err = d.get(ctx, configuration.Keys); err == nil {
		keys, _, err = parseKeySet(text)
	}
	if err != nil {
		return nil, fmt.Errorf("its issuer's jwks_uri: %w", err)
	}
	return keys, nil
}

func (d *discovery) get(ctx context.Context, address string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, errNotHTTPS
	}
	if err := d.checkURL(request.URL); err != nil {
		return nil, err
	}
	response, err := d.client.Do(request)
	if err != nil {
		return nil, withoutAddresses(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the answer has the status %d", response.StatusCode)
	}
	text, err := io.ReadAll(io.LimitReader(response.Body, maxDocumentSize+1))
	if len(text) > maxDocumentSize {
		return nil, fmt.Errorf("the answer is longer than %d bytes", maxDocumentSize)
	}
	return text, withoutAddresses(err)
}

// withoutAddresses keeps the cause of a failure. It goes to hosts that are not enrolled, who need not learn the authority's network.
func withoutAddresses(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("no answer came within %s", fetchTimeout)
	}
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		return errors.New("the server's name cannot be resolved")
	}
	if failed, ok := errors.AsType[*net.OpError](err); ok {
		return withoutAddresses(failed.Err)
	}
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return failed.Err
	}
	return err
}

var (
	errNotHTTPS = errors.New("that is no https URL")
	errMetadata = errors.New("that is a link-local or metadata address, which is never dialled")
)

func (d *discovery) checkURL(address *url.URL) error {
	if address.Hostname() == "" || address.Scheme != "https" && (address.Scheme != "http" || !d.local || !netaddr.IsLoopback(address.Hostname())) {
		return errNotHTTPS
	}
	if literal, err := netip.ParseAddr(address.Hostname()); err == nil {
		return checkAddress(literal)
	}
	return nil
}

var (
	// metadataAddresses are those outside the link-local networks: of AWS, Google, Oracle, Azure and Alibaba.
	metadataAddresses = []string{"fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254", "fd00:c1::a9fe:a9fe", "192.0.0.192", "168.63.129.16", "100.100.100.200"}
	nat64             = netip.MustParsePrefix("64:ff9b::/96")
)

// checkAddress refuses the addresses at which a cloud hands the authority's own credentials to whoever asks.
func checkAddress(address netip.Addr) error {
	if address = address.WithZone("").Unmap(); nat64.Contains(address) {
		address = netip.AddrFrom4([4]byte(address.AsSlice()[12:]))
	}
	if !address.IsLoopback() && !address.IsGlobalUnicast() || slices.Contains(metadataAddresses, address.String()) {
		return errMetadata
	}
	return nil
}

// guardDial sees the address that a name was resolved to, just before it is dialled.
func guardDial(_, address string, _ syscall.RawConn) error {
	resolved, err := netip.ParseAddrPort(address)
	if err != nil {
		return err
	}
	return checkAddress(resolved.Addr())
}

// proxyFor follows HTTPS_PROXY. guardDial then sees only the proxy, so the name is checked here, as far as it resolves.
func proxyFor(request *http.Request) (*url.URL, error) {
	proxy, err := http.ProxyFromEnvironment(request)
	if proxy == nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(request.Context(), fetchTimeout/5)
	defer cancel()
	addresses, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", request.URL.Hostname())
	for _, address := range addresses {
		if err := checkAddress(address); err != nil {
			return nil, err
		}
	}
	return proxy, nil
}
