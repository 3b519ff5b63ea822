package state

import (
	"context"
	"encoding/binary"
	"slices"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// maxRecentRevocations is how many changes may revoke between two signings, if the second is to add to the list of the first.
const maxRecentRevocations = 128

// recentRevocations returns the latest revisions at which an issuer's revocations changed, oldest first
// and without a gap. A restore or an earlier release moves LastRevocation alone, and then only that is known.
func (v *View) recentRevocations(issuerID string) (revisions []uint64) {
	for field := range slices.Chunk(v.r.Get(revokedInPrefix+issuerID), word) {
		if len(field) == word {
			revisions = append(revisions, binary.BigEndian.Uint64(field))
		}
	}
	if last := v.LastRevocation(issuerID); len(revisions) == 0 || revisions[len(revisions)-1] != last {
		return []uint64{last}
	}
	return revisions
}

// noteRevocation comes before a revocation is applied at the authority.
func (tx *Tx) noteRevocation(issuerID string) {
	revision := tx.Head().Revision + 1
	if tx.LastRevocation(issuerID) == revision {
		return
	}
	revisions := append(tx.recentRevocations(issuerID), revision)
	var value []byte
	for _, revision := range revisions[max(0, len(revisions)-maxRecentRevocations):] {
		value = binary.BigEndian.AppendUint64(value, revision)
	}
	tx.w.Put(revokedInPrefix+issuerID, value)
}

// LastRevocation is that of a View, which on a shared store needs no transaction.
func (db *DB) LastRevocation(ctx context.Context, issuerID string) (uint64, error) {
	if db.shared == nil {
		return Read(ctx, db, func(v *View) uint64 { return v.LastRevocation(issuerID) })
	}
	value, err := db.shared.Get(ctx, revokedAtPrefix+issuerID)
	return decodeNumber(value), err
}

// Unlisted returns an issuer's CRL, or nil if it has none, and what was revoked after that was signed. It reports
// false unless the list may be added to: it is short, or cannot be checked for damage, or is too far behind.
func (v *View) Unlisted(issuerID string) (list *List, revoked []ca.Revoked, ok bool) {
	v.prefetch([]string{crlsKey, epochKey, store.HeadKey, revokedAtPrefix + issuerID, revokedInPrefix + issuerID})
	crl := findCRL(v.StoredCRLs().GetCrls(), issuerID)
	if crl == nil {
		return nil, nil, false
	}
	list, err := v.list(crl)
	if err != nil {
		// The next list mends that, so it follows the last one that could be read.
		return v.knownList(issuerID), nil, false
	}
	revisions := v.recentRevocations(issuerID)
	if crl.GetPages() == nil || list.Revision == 0 || revisions[0] > list.Revision {
		return list, nil, false
	}
	first, _ := slices.BinarySearch(revisions, list.Revision+1)
	for _, change := range v.Changes(revisions[first:]) {
		for _, record := range change.GetRecords() {
			if i := record.GetIssuance(); i.GetRevocation() != nil && i.GetIssuerId() == issuerID {
				revoked = append(revoked, RevokedEntry(i))
			}
		}
	}
	// Of two records of one certificate the later counts, and a CRL takes the first.
	slices.Reverse(revoked)
	return list, revoked, true
}
