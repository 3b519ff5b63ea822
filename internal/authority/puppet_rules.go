package authority

import (
	"crypto/x509"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/state"
)

// hostDER returns the request or else the certificate.
func hostDER(host *pb.Host) []byte {
	if host.GetRequest() != nil {
		return host.GetRequest().GetDer()
	}
	return host.GetCertificate()
}

func fits(target *pb.Target, der []byte) bool {
	return target.GetFingerprint() == "" || ca.SameFingerprint(target.GetFingerprint(), ca.Fingerprint(der))
}

// fitsHost also takes the fingerprint of the request that a certificate answers,
// which is the one that the operator reviewed.
func fitsHost(target *pb.Target, host *pb.Host) bool {
	return fits(target, hostDER(host)) || ca.SameFingerprint(target.GetFingerprint(), ca.FormatDigest(host.GetRequestDigest()))
}

func wrongFingerprint(target *pb.Target, host *pb.Host) verdict {
	return misses("%s now has the fingerprint %s, not %q; compare with `puppet agent --fingerprint` on that host",
		host.GetName(), state.HostFingerprint(host), target.GetFingerprint())
}

func hostDone(changed bool, host *pb.Host) verdict {
	if host == nil {
		return done(changed, "", "")
	}
	serial := ""
	if cert, err := x509.ParseCertificate(host.GetCertificate()); err == nil {
		serial = state.FormatSerial(cert.SerialNumber.Bytes())
	}
	return done(changed, state.HostFingerprint(host), serial)
}

func rejectHost(tx *state.Tx, target *pb.Target) verdict {
	host := tx.Host(target.GetName())
	switch {
	case host == nil:
		return notFound
	case host.GetRequest() == nil:
		return misses("%s has a certificate and no request waits; use `fleetpki revoke` or `fleetpki clean`", host.GetName())
	case !fitsHost(target, host):
		return wrongFingerprint(target, host)
	}
	tx.PutHost(&pb.Host{Name: host.GetName()})
	tx.Log(state.HostEvent(pb.Action_ACTION_REJECTED, host, ""))
	return hostDone(true, host)
}

// reachHost finds the host that a revocation is about. An import can leave live
// certificates under a name that has no host, and those must stay revocable, whatever the clock says.
func reachHost(tx *state.Tx, c Caller, target *pb.Target) (host *pb.Host, obstacle *verdict) {
	host = tx.Host(target.GetName())
	if host == nil {
		if target.GetFingerprint() != "" || !tx.HoldsSerials(target.GetName(), time.Time{}) {
			return nil, &notFound
		}
		return nil, nil
	}
	if !fitsHost(target, host) {
		return nil, new(wrongFingerprint(target, host))
	}
	if err := admission.CheckRevoking(c, host); err != nil {
		return nil, new(refused(err))
	}
	return host, nil
}

func revokeHost(c Caller, reason int32) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		host, obstacle := reachHost(tx, c, target)
		if obstacle != nil {
			return *obstacle
		}
		name := target.GetName()
		if host.GetRequest() != nil && len(tx.LiveCertificates(pb.Role_ROLE_AGENT, name, tx.Earliest()))+len(tx.LostCertificates(pb.Role_ROLE_AGENT, name)) == 0 {
			return misses("%s has no certificate, only a waiting request; use `fleetpki reject`", name)
		}
		revoked := tx.RevokeAll(pb.Role_ROLE_AGENT, name, reason)
		signed := state.HostState(host) == pb.State_STATE_SIGNED
		if signed {
			host.Revoked, host.Since = true, timestamppb.New(tx.Now())
			tx.PutHost(host)
		}
		if signed && revoked == 0 {
			tx.Log(state.HostEvent(pb.Action_ACTION_REVOKED, host, ""))
		}
		return hostDone(signed || revoked > 0, host)
	}
}

func cleanHost(c Caller) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		host, obstacle := reachHost(tx, c, target)
		if obstacle != nil {
			return *obstacle
		}
		if err := admission.CheckFreeing(&tx.View, c, host, tx.Earliest()); err != nil {
			return refused(err)
		}
		tx.FreeHost(target.GetName(), state.ReasonCessationOfOperation)
		return hostDone(true, host)
	}
}
