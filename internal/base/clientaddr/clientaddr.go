// Package clientaddr groups the addresses of callers, so that every limit counts them alike.
package clientaddr

import "net/netip"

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
