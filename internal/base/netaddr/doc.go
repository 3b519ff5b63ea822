// Package netaddr reads and classifies network addresses, so that every part judges
// them alike: what can be dialled, which clients a limit counts as one, and which
// hosts can be called without crossing a network.
package netaddr
