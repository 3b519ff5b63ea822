package puppetfront

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"

	"github.com/fleetpki/fleetpki/internal/base/netaddr"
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
		return nil, fmt.Errorf("--puppet-upstream %w; give the compiler's own port, as in https://127.0.0.1:18140", err)
	}
	return &url.URL{Scheme: upstream.Scheme, Host: upstream.Host}, nil
}

// Address returns the HOST:PORT of an upstream.
func Address(upstream *url.URL) string {
	port := "80"
	if upstream.Scheme == "https" {
		port = "443"
	}
	return net.JoinHostPort(upstream.Hostname(), cmp.Or(upstream.Port(), port))
}

func checkUpstream(u *url.URL) error {
	port, err := strconv.ParseUint(u.Port(), 10, 16)
	switch {
	case u.User != nil:
		return errors.New("must not hold credentials")
	case u.Scheme != "https" && u.Scheme != "http" || u.Hostname() == "":
		return errors.New("must begin with https:// and a host")
	case u.Scheme == "http" && !netaddr.IsLoopback(u.Hostname()):
		return errors.New("must be https off loopback, or catalogs would travel unencrypted and whoever reaches that port could pass for any agent")
	case u.Port() != "" && (err != nil || port == 0):
		return errors.New("has a port outside 1 to 65535")
	case u.Path != "" && u.Path != "/" || u.RawQuery != "" || u.Fragment != "":
		return errors.New("must have no path or query")
	}
	return nil
}
