package netaddr

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

// Network returns what a limit counts an address as. An IPv6 /64 is one source,
// since one machine can use all of it, and so is all that is no address.
func Network(address string) string {
	addr, err := netip.ParseAddr(address)
	switch addr = addr.Unmap(); {
	case err != nil:
		return ""
	case addr.Is6():
		return netip.PrefixFrom(addr, 64).Masked().String()
	default:
		return addr.String()
	}
}

// IsLoopback reports whether host is a loopback address or "localhost". It asks no
// resolver, whose answer could change.
func IsLoopback(host string) bool {
	address, err := netip.ParseAddr(host)
	return err == nil && address.IsLoopback() || strings.EqualFold(strings.TrimSuffix(host, "."), "localhost")
}

// ParseNetwork reads a network such as 10.20.0.0/16, or one address.
func ParseNetwork(text string) (netip.Prefix, error) {
	if address, err := netip.ParseAddr(text); err == nil {
		return netip.PrefixFrom(address.Unmap(), address.Unmap().BitLen()), nil
	}
	network, err := netip.ParsePrefix(text)
	if err != nil || network.Addr().Is4In6() {
		return network, fmt.Errorf("%.80q is no network; write one such as 10.20.0.0/16 or 2001:db8::/32", text)
	}
	if network != network.Masked() {
		return network, fmt.Errorf("%s has bits set beyond its length; write %s for that network, or %s for the one address", text, network.Masked(), network.Addr())
	}
	return network, nil
}

// Split reads HOST:PORT, or HOST if there is a default port, and reports whether the port can be dialled.
func Split(text, defaultPort string) (host, port string, ok bool) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = strings.Trim(text, "[]"), defaultPort
	}
	return host, port, CanDial(port)
}

// CanDial reports whether a port is a number from 1 to 65535. Only a listener can ask for port 0.
func CanDial(port string) bool {
	number, err := strconv.ParseUint(port, 10, 16)
	return err == nil && number != 0
}

// FoldCase puts a name's ASCII letters in lower case, as DNS compares them.
// Other letters stay, so that no look-alike folds into a host's name.
func FoldCase(name string) string {
	folded := []byte(name)
	for i, b := range folded {
		if 'A' <= b && b <= 'Z' {
			folded[i] += 'a' - 'A'
		}
	}
	return string(folded)
}
