package netaddr

import (
	"net/netip"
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
