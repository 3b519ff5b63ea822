package state

import (
	"maps"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// Certname is all that the Puppet CA holds under one name.
type Certname struct {
	Name string
	// Host is nil if the name has neither a request nor a certificate to serve.
	Host *pb.Host
	// SerialOnly are the live certificates of a name that has no signed host to
	// stand for them. An import leaves these where Puppet Server deleted a host's
	// file and never revoked it.
	SerialOnly []*pb.Issuance
}

// Certname returns what is held under a name.
func (v *View) Certname(name string, now time.Time) Certname {
	n := Certname{Name: name, Host: v.Host(name)}
	if HostState(n.Host) != pb.State_STATE_SIGNED {
		n.SerialOnly = slices.DeleteFunc(v.IssuedTo(pb.Role_ROLE_AGENT, name), func(i *pb.Issuance) bool { return !IsLive(i, now) })
	}
	return n
}

// Certnames is [View.Hosts] with the certificates that have no host, which count
// as signed. A name that was cleaned may be in the page, and hold nothing.
func (v *View) Certnames(r Range, now time.Time) []Certname {
	hosts, serials := map[string]*pb.Host{}, map[string][]string{}
	if len(r.States) == 0 || slices.Contains(r.States, pb.State_STATE_SIGNED) {
		serials = v.serialsByName(r)
	}
	names := slices.Collect(maps.Keys(serials))
	for _, host := range v.Hosts(r) {
		hosts[host.GetName()], names = host, append(names, host.GetName())
		if HostState(host) == pb.State_STATE_SIGNED {
			delete(serials, host.GetName())
		}
	}
	// Each table gave its first r.Limit names, so both are complete up to where this cuts.
	slices.Sort(names)
	names = slices.Compact(names)
	names = names[:min(len(names), r.Limit)]

	v.prefetch(slices.Concat(slices.Collect(maps.Values(serials))...))
	page := make([]Certname, len(names))
	for i, name := range names {
		page[i] = Certname{Name: name, Host: hosts[name]}
		for _, key := range serials[name] {
			if issuance := get[pb.Issuance](v, key); IsLive(issuance, now) {
				page[i].SerialOnly = append(page[i].SerialOnly, issuance)
			}
		}
	}
	return page
}

// serialsByName returns the keys of the issuances of a page of certnames, in whatever state.
func (v *View) serialsByName(r Range) map[string][]string {
	after := r.After
	if after != "" {
		after += "\x01" // Past the NUL that ends the name in each of its entries.
	}
	serials := map[string][]string{}
	v.expect(2 * r.Limit)
	for entry := range v.suffixes(holderTable(pb.Role_ROLE_AGENT), r.Prefix, after) {
		name, serial, _ := strings.Cut(entry, "\x00")
		if serials[name] == nil && len(serials) == r.Limit {
			break
		}
		serials[name] = append(serials[name], issuancePrefix+serial)
	}
	return serials
}
