package state

import (
	"context"
	"crypto/sha256"
	"maps"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
)

// Host returns what is held under a certname.
func (v *View) Host(name string) *pb.Host { return redact(get[pb.Host](v, hostPrefix+name)) }

// Host is View.Host for a caller that reads nothing else.
func (db *DB) Host(ctx context.Context, name string) (*pb.Host, error) {
	host, err := lookUp[pb.Host](ctx, db, hostPrefix+name)
	return redact(host), err
}

// Hosts returns a page of hosts. r.States must be Puppet's.
func (v *View) Hosts(r Range) []*pb.Host {
	hosts := readRange[pb.Host](v, hostPrefix, r)
	for _, host := range hosts {
		redact(host)
	}
	return hosts
}

// redact takes the challengePassword out of a host's request, and keeps the
// fingerprint that its agent prints. Every host passes through here on its way
// into the store, and on its way out too, since earlier releases stored requests whole.
func redact(host *pb.Host) *pb.Host {
	request := host.GetRequest()
	if request == nil {
		return host
	}
	if der, changed := ca.RedactRequest(request.GetDer()); changed {
		if host.GetRequestDigest() == nil {
			digest := sha256.Sum256(request.GetDer())
			host.RequestDigest = digest[:]
		}
		request.Der = der
	}
	return host
}

// IsRedacted reports whether a host's waiting request is no longer as its agent signed it.
func IsRedacted(host *pb.Host) bool {
	return host.GetRequest() != nil && host.GetRequestDigest() != nil
}

// HostState returns the state of a host, or none if the name is free.
func HostState(host *pb.Host) pb.State {
	switch {
	case host.GetRequest() != nil:
		return pb.State_STATE_REQUESTED
	case host.GetRevoked():
		return pb.State_STATE_REVOKED
	case len(host.GetCertificate()) > 0:
		return pb.State_STATE_SIGNED
	default:
		return pb.State_STATE_UNSPECIFIED
	}
}

// HostFingerprint returns the fingerprint of the request as its agent prints it, or else the certificate's.
func HostFingerprint(host *pb.Host) string {
	switch {
	case host.GetRequest() == nil:
		return ca.Fingerprint(host.GetCertificate())
	case host.GetRequestDigest() != nil:
		return ca.FormatDigest(host.GetRequestDigest())
	default:
		return ca.Fingerprint(host.GetRequest().GetDer())
	}
}

// PutHost replaces a host. One with nothing but a name frees the name.
// It removes the challengePassword from host's request.
func (tx *Tx) PutHost(host *pb.Host) {
	tx.record(&pb.Record{Value: &pb.Record_Host{Host: redact(host)}})
}

func (tx *Tx) applyHost(host *pb.Host) {
	states := hostStates(host)
	tx.reindex(host.GetName(), hostStates(tx.Host(host.GetName())), states)
	if len(states) == 0 {
		tx.w.Delete(hostPrefix + host.GetName())
		tx.PutAmendment(host.GetName(), nil)
		tx.w.Delete(seenKey(pb.Kind_KIND_PUPPET, host.GetName()))
		return
	}
	tx.put(hostPrefix+host.GetName(), host)
}

func hostStates(host *pb.Host) []pb.State {
	if s := HostState(host); s != pb.State_STATE_UNSPECIFIED {
		return []pb.State{s}
	}
	return nil
}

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
		n.SerialOnly = v.LiveCertificates(pb.Role_ROLE_AGENT, name, now)
	}
	return n
}

// Certnames is [View.Hosts] with the certificates that have no host, which count
// as signed. A name that was cleaned may be in the page, and hold nothing.
func (v *View) Certnames(r Range, now time.Time) []Certname {
	hosts, serials := map[string]*pb.Host{}, map[string][]string{}
	if len(r.States) == 0 || slices.Contains(r.States, pb.State_STATE_SIGNED) {
		serials = v.serialsByName(r, unrevokedSection)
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

// serialsByName returns the keys of the issuances of a page of certnames, in whatever state. A name may have none in the section.
func (v *View) serialsByName(r Range, section string) map[string][]string {
	after := r.After
	if after != "" {
		after += "\x01" // Past the NUL that ends the name in each of its entries.
	}
	serials := map[string][]string{}
	v.expect(2 * r.Limit)
	for entry := range v.suffixes(holderTable(pb.Role_ROLE_AGENT), r.Prefix, after) {
		name, in, serial := splitEntry(entry)
		keys, begun := serials[name]
		if !begun && len(serials) == r.Limit {
			break
		}
		if section == "" || section == in {
			keys = append(keys, issuancePrefix+serial)
		}
		serials[name] = keys
	}
	return serials
}
