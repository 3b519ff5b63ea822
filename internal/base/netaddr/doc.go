// Package netaddr reads and classifies network addresses and host names, so that every
// part judges them alike: what can be dialled, which names are the same, which clients
// a limit counts as one, and which hosts can be called without crossing a network.
package netaddr
