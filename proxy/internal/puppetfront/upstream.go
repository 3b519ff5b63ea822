package puppetfront

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
)

// ParseUpstream reads the URL of a compiler. Its errors never quote the text, which may hold a password.
func ParseUpstream(text string) (*url.URL, error) {
	upstream, err := url.Parse(text)
	if err != nil {
		err = errors.New("is not a URL")
	} else {
		err = checkUpstream(upstream)
	}
	if err != nil {
		return nil, fmt.Errorf("--puppet-upstream %w; give the compiler's plain HTTP port, as in http://127.0.0.1:18140", err)
	}
	return &url.URL{Scheme: upstream.Scheme, Host: upstream.Host}, nil
}

// Address returns the HOST:PORT of an upstream.
func Address(upstream *url.URL) string {
	return net.JoinHostPort(upstream.Hostname(), cmp.Or(upstream.Port(), "80"))
}

func checkUpstream(u *url.URL) error {
	port, err := strconv.ParseUint(u.Port(), 10, 16)
	switch {
	case u.User != nil:
		return errors.New("must not hold credentials")
	case u.Scheme == "https":
		return errors.New("must not be https, since the frontend ends TLS for the compiler")
	case u.Scheme != "http" || u.Hostname() == "":
		return errors.New("must begin with http:// and a host")
	case u.Port() != "" && (err != nil || port == 0):
		return errors.New("has a port outside 1 to 65535")
	case u.Path != "" && u.Path != "/" || u.RawQuery != "" || u.Fragment != "":
		return errors.New("must have no path or query")
	}
	return nil
}

// isLoopback asks no resolver, whose answer could change.
func isLoopback(host string) bool {
	address, err := netip.ParseAddr(host)
	return err == nil && address.IsLoopback() || strings.EqualFold(strings.TrimSuffix(host, "."), "localhost")
}
