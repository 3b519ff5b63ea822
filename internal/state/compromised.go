package state

import (
	"bytes"
	"context"
	"crypto"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"slices"
	"strconv"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// KeyIdentity returns what a public key is known by, for Puppet and for Salt. It
// encodes the key afresh, so that every spelling of one key has one identity.
func KeyIdentity(key crypto.PublicKey) string {
	der, err := x509.MarshalPKIXPublicKey(key)
	if err != nil {
		return ""
	}
	sum := sha256.Sum256(der)
	return hex.EncodeToString(sum[:])
}

// Compromised reports whether the key with an identity was revoked as compromised.
func (v *View) Compromised(identity string) bool { return v.r.Get(compromisedPrefix+identity) != nil }

// indexCompromised notes the keys that records revoke as compromised. It follows every change,
// so it makes no difference whether an admin, an import or the recovery from a restore revoked them.
func (tx *Tx) indexCompromised(records []*pb.Record) {
	note := func(identity string) {
		if identity != "" {
			tx.w.Put(compromisedPrefix+identity, present)
		}
	}
	// These are the serials of each host whose keys are to be found.
	serials := map[string][][]byte{}
	for _, record := range records {
		if i := record.GetIssuance(); i.GetRevocation().GetReason() == ReasonKeyCompromise {
			if note(i.GetKeyIdentity()); i.GetGrant().GetRole() == pb.Role_ROLE_AGENT {
				serials[i.GetGrant().GetName()] = append(serials[i.GetGrant().GetName()], i.GetSerial())
			}
		}
		for _, key := range record.GetMinion().GetKeys() {
			if key.GetCompromised() {
				note(key.GetIdentity())
			}
		}
	}
	search := func(host *pb.Host) {
		if wanted := serials[host.GetName()]; wanted != nil {
			if cert, err := x509.ParseCertificate(host.GetCertificate()); err == nil && slices.ContainsFunc(wanted, func(s []byte) bool { return bytes.Equal(s, cert.SerialNumber.Bytes()) }) {
				note(KeyIdentity(cert.PublicKey))
			}
		}
	}
	// A name may since have been cleaned or certified anew, and then only the log has the certificate.
	// One entry can be about a whole imported fleet, so each is read once.
	revisions := map[string]bool{}
	for name := range serials {
		search(tx.Host(name))
		for revision := range tx.suffixes(historyTable(name), "", "") {
			revisions[revision] = true
		}
	}
	for text := range revisions {
		revision, _ := strconv.ParseUint(text, 16, 64)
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
