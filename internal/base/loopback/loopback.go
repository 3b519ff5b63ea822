// Package loopback tells which hosts can be called without crossing a network.
package loopback

import (
	"net/netip"
	"strings"
)

// Is reports whether host is a loopback address or "localhost". It asks no
// resolver, whose answer could change.
func Is(host string) bool {
	address, err := netip.ParseAddr(host)
	return err == nil && address.IsLoopback() || strings.EqualFold(strings.TrimSuffix(host, "."), "localhost")
}
