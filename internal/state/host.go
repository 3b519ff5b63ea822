package state

import (
	"context"
	"crypto/sha256"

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
