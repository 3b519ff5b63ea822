package offline

import (
	"bytes"
	"crypto/x509"
	"math"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state"
)

// priorState is the store as it was before an import. The zero value is an empty one.
type priorState struct {
	view     *state.View
	trust    *state.Trust
	issuerID string
}

func (p priorState) host(name string) *pb.Host {
	if p.view == nil {
		return nil
	}
	return p.view.Host(name)
}

func (p priorState) issuance(serial []byte) *pb.Issuance {
	if p.view == nil {
		return nil
	}
	return p.view.Issuance(p.issuerID, serial)
}

func (p priorState) issuedTo(name string) []*pb.Issuance {
	if p.view == nil {
		return nil
	}
	return p.view.IssuedTo(pb.Role_ROLE_AGENT, name)
}

func (p priorState) holds(name string, serial []byte) bool {
	return slices.ContainsFunc(p.issuedTo(name), func(i *pb.Issuance) bool { return bytes.Equal(i.GetSerial(), serial) })
}

func (p priorState) history(name string) []*pb.HistoryItem {
	if p.view == nil {
		return nil
	}
	return slices.DeleteFunc(p.view.History(name, math.MaxInt), func(item *pb.HistoryItem) bool {
		return item.GetEvent().GetKind() != pb.Kind_KIND_PUPPET
	})
}

// actionsOn returns what has happened to one request or certificate of a name.
func (p priorState) actionsOn(name string, der []byte) []pb.Action {
	var actions []pb.Action
	for _, item := range p.history(name) {
		if item.GetEvent().GetFingerprint() == ca.Fingerprint(der) {
			actions = append(actions, item.GetEvent().GetAction())
		}
	}
	return actions
}

// rejected reports whether the last that happened to a name was a rejection.
func (p priorState) rejected(name string) bool {
	history := p.history(name)
	return len(history) > 0 && history[len(history)-1].GetEvent().GetAction() == pb.Action_ACTION_REJECTED
}

// latest returns the record of a name's current certificate, or else of its last one.
func (p priorState) latest(name string) *pb.Issuance {
	if cert, err := x509.ParseCertificate(p.host(name).GetCertificate()); err == nil {
		return p.issuance(cert.SerialNumber.Bytes())
	}
	var last *pb.Issuance
	for _, i := range p.issuedTo(name) {
		if last == nil || !i.GetNotBefore().AsTime().Before(last.GetNotBefore().AsTime()) {
			last = i
		}
	}
	return last
}
