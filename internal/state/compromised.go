package state

import (
	"bytes"
	"context"
	"crypto"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"math"
	"slices"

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

// Compromised returns the name under which a key was revoked as compromised, if it was.
func (v *View) Compromised(identity string) (name string, found bool) {
	value := v.r.Get(compromisedPrefix + identity)
	return string(value), value != nil
}

// indexCompromised notes the keys that records revoke as compromised. It follows
// every change, so it makes no difference whether an admin, an import or the
// recovery from a restore revoked them.
func (tx *Tx) indexCompromised(records []*pb.Record) {
	note := func(identity, name string) {
		if _, found := tx.Compromised(identity); identity != "" && !found {
			tx.w.Put(compromisedPrefix+identity, []byte(name))
		}
	}
	for _, record := range records {
		if i := record.GetIssuance(); i.GetRevocation().GetReason() == ReasonKeyCompromise {
			note(tx.keyIdentityOf(i), i.GetGrant().GetName())
		}
		for _, key := range record.GetMinion().GetKeys() {
			if key.GetCompromised() {
				note(key.GetIdentity(), record.GetMinion().GetId())
			}
		}
	}
}

// keyIdentityOf is empty for a certificate of which only the serial is known.
func (v *View) keyIdentityOf(i *pb.Issuance) string {
	name := i.GetGrant().GetName()
	if i.GetGrant().GetRole() != pb.Role_ROLE_AGENT {
		return i.GetKeyIdentity()
	}
	identityIn := func(host *pb.Host) string {
		if host.GetName() != name {
			return ""
		}
		cert, err := x509.ParseCertificate(host.GetCertificate())
		if err != nil || !bytes.Equal(cert.SerialNumber.Bytes(), i.GetSerial()) {
			return ""
		}
		return KeyIdentity(cert.PublicKey)
	}
	if identity := identityIn(v.Host(name)); identity != "" {
		return identity
	}
	// The name has since been cleaned, or has a later certificate.
	for _, item := range slices.Backward(v.History(name, math.MaxInt)) {
		for _, record := range v.changeAt(item.GetRevision()).GetRecords() {
			if identity := identityIn(record.GetHost()); identity != "" {
				return identity
			}
		}
	}
	return ""
}

// IndexEarlierCompromises notes the keys that were revoked as compromised by a
// release that kept no index of them. It does so once for each store.
func (db *DB) IndexEarlierCompromises(ctx context.Context) error {
	if done, err := Read(ctx, db, func(v *View) bool { return v.r.Get(compromisedIndexedKey) != nil }); done || err != nil {
		return err
	}
	return db.update(ctx, func(tx *Tx) error {
		for _, issuerID := range tx.Chain().GetIssuerIds() {
			for _, revoked := range slices.Collect(tx.Revocations(issuerID)) {
				if revoked.Reason == ReasonKeyCompromise {
					tx.indexCompromised([]*pb.Record{{Value: &pb.Record_Issuance{Issuance: tx.Issuance(issuerID, revoked.Serial.Bytes())}}})
				}
			}
		}
		tx.w.Put(compromisedIndexedKey, present)
		return nil
	})
}
