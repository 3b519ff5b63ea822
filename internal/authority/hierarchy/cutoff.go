package hierarchy

import (
	"context"
	"crypto/x509"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/state"
)

// MarkCutOff records as revoked the hosts whose CA has left the bundle, so that nothing calls them signed.
// It follows the CA's leaving, so that a step which fails revokes nobody, and maintenance finishes one that is cut short.
func (h *Hierarchy) MarkCutOff(ctx context.Context) error {
	h.marking.Lock()
	defer h.marking.Unlock()
	trust, err := h.db.CurrentTrust(ctx)
	if err != nil || len(trust.Issuers) > 1 {
		return err
	}
	stays, now := ca.IssuerID(trust.Issuers[0]), h.clock.Earliest()
	if pending, err := state.Read(ctx, h.db, func(v *state.View) bool { return v.CutOffPending(stays) }); !pending || err != nil {
		return err
	}
	// The chain is read in the transaction, since a further rotation may begin meanwhile.
	left := func(v *state.View) func(string) bool {
		ids := v.Chain().GetIssuerIds()
		return func(id string) bool { return !slices.Contains(ids, id) }
	}
	// Only what is listed as signed counts. The earlier certificates of a million hosts that moved need no entry in the log.
	if err := h.revokeHosts(ctx, left, "its CA has left the bundle", func(holder state.Holder) bool {
		if state.HostState(holder.Host) == pb.State_STATE_SIGNED {
			return holder.Served.GetIssuerId() != stays
		}
		return slices.ContainsFunc(holder.Issued, func(i *pb.Issuance) bool { return state.IsLive(i, now) && i.GetIssuerId() != stays })
	}); err != nil {
		return err
	}
	return h.signer.ChangeAndRefresh(ctx, commit.Itself, func(tx *state.Tx) error {
		if chain := tx.Chain(); slices.Equal(chain.GetIssuerIds(), []string{stays}) && len(chain.GetSuccession()) == len(trust.Succession) {
			tx.PutCutOffPending(false)
		}
		return nil
	})
}

// revokeAllUnder is for a root, which stays trusted after it has stopped signing.
func (h *Hierarchy) revokeAllUnder(ctx context.Context, c commit.Caller, root *x509.Certificate) error {
	id, detail := ca.IssuerID(root), c.Grant.GetName()+" retired its issuer"
	isRoot := func(issuerID string) bool { return issuerID == id }
	// As itself, since the caller's own certificate may be among them.
	if _, err := h.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		for _, role := range memberRoles {
			for _, name := range slices.Collect(tx.HoldersUnder(role, id)) {
				revokeUnder(tx, isRoot, role, name, detail)
			}
		}
		return nil
	}); err != nil {
		return err
	}
	return h.revokeHosts(ctx, func(*state.View) func(string) bool { return isRoot }, detail, func(holder state.Holder) bool {
		return slices.ContainsFunc(holder.Issued, func(i *pb.Issuance) bool { return isRoot(i.GetIssuerId()) && i.GetRevocation() == nil })
	})
}

// revokeHosts applies revokeUnder to the selected hosts, a page in each transaction.
func (h *Hierarchy) revokeHosts(ctx context.Context, issuers func(*state.View) func(id string) bool, detail string, selected func(state.Holder) bool) error {
	return h.eachHolderPage(ctx, func(page []state.Holder) error {
		if page = slices.DeleteFunc(page, func(holder state.Holder) bool { return !selected(holder) }); len(page) == 0 {
			return nil
		}
		_, err := h.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
			ends := issuers(&tx.View)
			for _, holder := range page {
				revokeUnder(tx, ends, pb.Role_ROLE_AGENT, holder.Name, detail)
			}
			return nil
		})
		return err
	})
}

// revokeUnder revokes a name's certificates from the CAs that end. If a host's own is among them, the host is revoked whole.
func revokeUnder(tx *state.Tx, ends func(issuerID string) bool, role pb.Role, name, detail string) {
	var cutOff *pb.Host
	if role == pb.Role_ROLE_AGENT {
		if holder := tx.Holder(name); !holder.Host.GetRevoked() && holder.Served != nil && ends(holder.Served.GetIssuerId()) {
			cutOff = holder.Host
		}
	}
	for _, issuance := range tx.UnrevokedCertificates(role, name) {
		if cutOff != nil || ends(issuance.GetIssuerId()) {
			issuance.Revocation = &pb.Revocation{Time: timestamppb.New(tx.Now()), Reason: state.ReasonSuperseded}
			tx.PutIssuance(issuance)
			tx.Log(&pb.Event{Action: pb.Action_ACTION_REVOKED, Kind: state.KindOfRole[role], Name: name, Serial: state.FormatSerial(issuance.GetSerial()), Detail: detail})
		}
	}
	if cutOff != nil {
		cutOff.Revoked, cutOff.Since = true, timestamppb.New(tx.Now())
		tx.PutHost(cutOff)
	}
}

// CutOff reports whether a host's certificate was revoked because its CA has left.
func (j Judge) CutOff(served *pb.Issuance) bool {
	return served.GetRevocation().GetReason() == state.ReasonSuperseded && !j.trust.IssuesLeaves(served.GetIssuerId())
}
