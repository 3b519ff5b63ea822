package state

import (
	"bytes"
	"cmp"
	"context"
	"crypto"
	"crypto/x509"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// KeyIdentity returns what a public key is known by, for Puppet and for Salt. It
// encodes the key afresh, so that every spelling of one key has one identity.
func KeyIdentity(key crypto.PublicKey) string {
	der, err := x509.MarshalPKIXPublicKey(key)
	if err != nil {
		return ""
	}
	return string(appendIdentity(nil, der))
}

// Compromised reports whether the key with an identity was revoked as compromised.
func (v *View) Compromised(identity string) bool { return v.r.Get(compromisedPrefix+identity) != nil }

// PutCompromised notes, outside the log, that the key with an identity is compromised. The empty identity is no key's.
func (tx *Tx) PutCompromised(identity string) {
	if identity != "" {
		tx.w.Put(compromisedPrefix+identity, present)
	}
}

// LastAdmittedKey returns the identity of the last key that the log shows as certified or accepted under a name, if any.
func (v *View) LastAdmittedKey(kind pb.Kind, name string) string {
	for record := range v.recentRecords(name) {
		if key := AcceptedKey(record.GetMinion()); kind == pb.Kind_KIND_SALT && key != nil && record.GetMinion().GetId() == name {
			return key.GetIdentity()
		}
		if host := record.GetHost(); kind == pb.Kind_KIND_PUPPET && host.GetName() == name {
			if cert, err := x509.ParseCertificate(host.GetCertificate()); err == nil {
				return KeyIdentity(cert.PublicKey)
			}
		}
	}
	return ""
}

// RekeyedFrom returns the certificates that a host's own rekeys have superseded since it was last signed.
// It goes by the log, since their keys may outlive the records of those that have ended.
func (v *View) RekeyedFrom(name string) (superseded []*pb.Issuance) {
	seen := map[string]bool{}
	for item := range v.Recent(name) {
		event := item.GetEvent()
		if event.GetKind() == pb.Kind_KIND_PUPPET && event.GetAction() == pb.Action_ACTION_SIGNED {
			break
		}
		if event.GetAction() != pb.Action_ACTION_REVOKED || item.GetActor().GetRole() != pb.Role_ROLE_AGENT || seen[event.GetSerial()] {
			continue
		}
		seen[event.GetSerial()] = true
		for _, record := range v.changeAt(item.GetRevision()).GetRecords() {
			if logged := record.GetIssuance(); logged != nil && FormatSerial(logged.GetSerial()) == event.GetSerial() {
				if i := cmp.Or(v.Issuance(logged.GetIssuerId(), logged.GetSerial()), proto.CloneOf(logged)); i.GetRevocation().GetReason() == ReasonSuperseded {
					superseded = append(superseded, i)
				}
			}
		}
	}
	return superseded
}

// WasAccepted reports whether the log shows the Salt key with an identity as accepted under an id.
func (v *View) WasAccepted(id, identity string) bool {
	for record := range v.recentRecords(id) {
		if record.GetMinion().GetId() == id && AcceptedKey(record.GetMinion()).GetIdentity() == identity {
			return true
		}
	}
	return false
}

// indexCompromised notes the keys that records revoke as compromised. It follows every change,
// so it makes no difference whether an admin, an import or the recovery from a restore revoked them.
func (tx *Tx) indexCompromised(records []*pb.Record) {
	// These are the serials of each host whose keys are to be found.
	serials := map[string][][]byte{}
	for _, record := range records {
		if i := record.GetIssuance(); i.GetRevocation().GetReason() == ReasonKeyCompromise {
			if tx.PutCompromised(i.GetKeyIdentity()); i.GetGrant().GetRole() == pb.Role_ROLE_AGENT {
				serials[i.GetGrant().GetName()] = append(serials[i.GetGrant().GetName()], i.GetSerial())
			}
		}
		for _, key := range record.GetMinion().GetKeys() {
			if key.GetCompromised() {
				tx.PutCompromised(key.GetIdentity())
			}
		}
	}
	search := func(host *pb.Host) {
		name := host.GetName()
		if serials[name] == nil {
			return
		}
		cert, err := x509.ParseCertificate(host.GetCertificate())
		if err != nil {
			return
		}
		if i := slices.IndexFunc(serials[name], func(s []byte) bool { return bytes.Equal(s, cert.SerialNumber.Bytes()) }); i >= 0 {
			tx.PutCompromised(KeyIdentity(cert.PublicKey))
			if serials[name] = slices.Delete(serials[name], i, i+1); len(serials[name]) == 0 {
				delete(serials, name)
			}
		}
	}
	// A name may since have been cleaned or certified anew, and then only the log has the certificate.
	// One entry can be about a whole imported fleet, so each is read once.
	var revisions []uint64
	for name := range serials {
		if search(tx.Host(name)); serials[name] != nil {
			revisions = slices.AppendSeq(revisions, tx.revisions(name))
		}
	}
	slices.Sort(revisions)
	for _, revision := range slices.Backward(slices.Compact(revisions)) {
		if len(serials) == 0 {
			return
		}
		for _, record := range tx.changeAt(revision).GetRecords() {
			search(record.GetHost())
		}
	}
}

// IndexEarlierCompromises notes the keys that were revoked as compromised by a
// release that kept no index of them. It does so once for each store.
func (db *DB) IndexEarlierCompromises(ctx context.Context) error {
	if done, err := Read(ctx, db, func(v *View) bool { return v.r.Get(compromisedIndexedKey) != nil }); done || err != nil {
		return err
	}
	return db.update(ctx, func(tx *Tx) error {
		var records []*pb.Record
		for _, issuerID := range tx.Chain().GetIssuerIds() {
			for _, revoked := range slices.Collect(tx.Revocations(issuerID)) {
				if revoked.Reason == ReasonKeyCompromise {
					records = append(records, &pb.Record{Value: &pb.Record_Issuance{Issuance: tx.Issuance(issuerID, revoked.Serial.Bytes())}})
				}
			}
		}
		tx.indexCompromised(records)
		tx.w.Put(compromisedIndexedKey, present)
		return nil
	})
}
