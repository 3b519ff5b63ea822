package state

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// replayPage bounds the memory of a replay, and how long it keeps a reader open.
const replayPage = 2 << 20

// replayedTables are all that follows from the log alone.
var replayedTables = []string{
	chainKey, hostPrefix, issuancePrefix, minionPrefix, masterPrefix, masterSigningKey, epochKey, waiverPrefix,
	keysDigestKey, statePrefix, countPrefix, issuedPrefix, serverPrefix, revokedPrefix, revokedAtPrefix,
}

// Verify replays the log into a scratch file in dir, and checks that the result is this store
// and keeps every invariant. If there is an anchor, the log must also pass through it. The reply
// has the last sound position, and the first fault if there is one. Changes may go on meanwhile.
func (db *DB) Verify(ctx context.Context, dir string, anchor *pb.Position) (_ *pb.VerifyResponse, err error) {
	path := filepath.Join(dir, "verify.tmp")
	if err := os.RemoveAll(path); err != nil {
		return nil, err
	}
	scratch, err := OpenFile(ctx, path, time.Now)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, scratch.Close(), os.Remove(path)) }()
	head, err := db.replay(ctx, scratch)
	if err == nil && anchor != nil {
		err = db.View(ctx, func(v *View) error {
			if revision := anchor.GetRevision(); !v.Passed(store.Position{Revision: revision, Hash: anchor.GetHash()}) {
				return faultf(revision, "entry %d is not the anchor's, so the log up to it was rewritten, cut short or restored from a backup", revision)
			}
			return nil
		})
	}
	reply := &pb.VerifyResponse{Head: &pb.Position{Revision: head.Revision, Hash: head.Hash}}
	if fault, ok := errors.AsType[*faultError](err); ok {
		reply.Fault, reply.BadRevision, err = fault.cause, fault.revision, nil
	}
	return reply, err
}

// faultError is something that no sound store has.
type faultError struct {
	revision uint64 // the log entry at fault, or zero
	cause    string
}

func (f *faultError) Error() string { return f.cause }

func faultf(revision uint64, format string, args ...any) error {
	return &faultError{revision, fmt.Sprintf(format, args...)}
}

// replay follows the log in the empty store scratch, and compares the two once it has caught up.
func (db *DB) replay(ctx context.Context, scratch *DB) (head store.Position, err error) {
	var crls *pb.CRLSet
	for done := false; !done && err == nil; {
		err = db.View(ctx, func(v *View) error {
			page, fault := v.soundEntries(head)
			if _, err := scratch.Follow(ctx, page, nil); err != nil {
				return err
			}
			if n := len(page); n > 0 {
				head = store.Position{Revision: page[n-1].GetRevision(), Hash: page[n-1].GetHash()}
			}
			if done = head.Revision >= v.Head().Revision; fault != nil || !done {
				return fault
			}
			if _, beyond := store.EntryAt(v.r, head.Revision+1); beyond || !head.Equal(v.Head()) {
				return faultf(head.Revision, "the store's head is not the last entry of its log; it was altered after entry %d", head.Revision)
			}
			v.known = nil // It is the stored pages that are to be checked.
			crls = v.CRLs()
			return scratch.View(ctx, v.compare)
		})
	}
	if err == nil {
		err = scratch.View(ctx, func(v *View) error { return v.checkInvariants(crls, db.now()) })
	}
	if errors.Is(err, ErrDamaged) {
		err = faultf(0, "%v", err)
	}
	return head, err
}

// soundEntries returns a page of the entries after a position, up to the first that is at fault.
func (v *View) soundEntries(after store.Position) (page []*pb.LogEntry, fault error) {
	head := v.Head().Revision
	for size := 0; size < replayPage && after.Revision < head; {
		revision := after.Revision + 1
		entry, found := store.EntryAt(v.r, revision)
		change := &pb.Change{}
		switch after = after.Next(entry.Payload); {
		case !found:
			return page, faultf(revision, "entry %d is missing from the log", revision)
		case !entry.Equal(after):
			return page, faultf(revision, "entry %d does not match its hash, so it has been altered", revision)
		case proto.Unmarshal(entry.Payload, change) != nil:
			return page, faultf(revision, "entry %d cannot be decoded", revision)
		}
		for _, event := range change.GetEvents() {
			if event.GetName() != "" && v.r.Get(historyKey(event.GetName(), revision)) == nil {
				return page, faultf(revision, "entry %d is missing from the history of %q", revision, event.GetName())
			}
		}
		page = append(page, &pb.LogEntry{Revision: revision, Hash: after.Hash, Change: slices.Clone(entry.Payload)})
		size += len(entry.Payload) + 1
	}
	return page, nil
}

// compare names the first record in which v is not what the log made of replayed.
func (v *View) compare(replayed *View) error {
	for _, table := range replayedTables {
		if key, what := firstDifference(v.r.Scan(table, ""), replayed.r.Scan(table, "")); key != "" {
			return faultf(0, "the record %q %s, so the store was changed behind the log's back", key, what)
		}
	}
	return nil
}

func firstDifference(stored, replayed iter.Seq2[string, []byte]) (key, what string) {
	const lost = "is in the log but not in the store"
	next, stop := iter.Pull2(replayed)
	defer stop()
	for key, value := range stored {
		switch wantKey, want, ok := next(); {
		case !ok || wantKey > key:
			return key, "is in the store but not in the log"
		case wantKey < key:
			return wantKey, lost
		case !bytes.Equal(value, want):
			return key, "is not what the log says"
		}
	}
	key, _, _ = next()
	return key, lost
}

// checkInvariants checks what every use case is meant to keep true.
func (v *View) checkInvariants(crls *pb.CRLSet, now time.Time) error {
	for key, value := range v.r.Scan(hostPrefix, "") {
		if err := v.checkHost(decode[pb.Host](v, key, value), now); err != nil {
			return err
		}
	}
	for key, value := range v.r.Scan(minionPrefix, "") {
		minion := decode[pb.Minion](v, key, value)
		accepted := slices.DeleteFunc(minion.GetKeys(), func(k *pb.SaltKey) bool { return k.GetState() != pb.State_STATE_ACCEPTED })
		if len(accepted) > 1 {
			return faultf(0, "the minion %q has %d accepted keys", minion.GetId(), len(accepted))
		}
	}
	trust, err := v.newTrust(v.Chain(), crls)
	if err != nil {
		return faultf(0, "the CA chain cannot be served: %v", err)
	}
	for _, cert := range trust.Chain.Certificates() {
		id := ca.IssuerID(cert)
		if err := v.checkCRL(trust.Chain, cert, trust.Lists[id], slices.Contains(trust.issuerIDs(), id), now); err != nil {
			return err
		}
	}
	return nil
}

// checkHost sees that the certificate that is served for a name can be revoked by that name.
func (v *View) checkHost(host *pb.Host, now time.Time) error {
	if host.GetCertificate() == nil {
		return nil
	}
	cert, err := x509.ParseCertificate(host.GetCertificate())
	if err != nil {
		return faultf(0, "the certificate of %q cannot be decoded", host.GetName())
	}
	issued := v.IssuedTo(pb.Role_ROLE_AGENT, host.GetName())
	i := slices.IndexFunc(issued, func(i *pb.Issuance) bool { return bytes.Equal(i.GetSerial(), cert.SerialNumber.Bytes()) })
	switch {
	case i < 0 && now.After(cert.NotAfter):
		// An import gave its serial to another name too, under which it was pruned.
	case i < 0:
		return faultf(0, "the certificate of %q is not on record, so it cannot be revoked", host.GetName())
	case host.GetRevoked() && IsLive(issued[i], now):
		return faultf(0, "%q is listed as revoked, but its certificate is not", host.GetName())
	case !host.GetRevoked() && issued[i].GetRevocation() != nil:
		return faultf(0, "%q is listed as signed, but its certificate is revoked", host.GetName())
	}
	return nil
}

func (v *View) checkCRL(chain *ca.Chain, cert *x509.Certificate, held *List, ours bool, now time.Time) error {
	id, name := ca.IssuerID(cert), cert.Subject.CommonName
	list, err := ca.ParseCRL(held.Raw())
	if err != nil || !cert.Equal(chain.IssuerOfCRL(list)) {
		return faultf(0, "the CRL of %q does not carry its signature", name)
	}
	// A list is signed just after a revocation, so for a moment it may lawfully lag.
	if !ours || held.Revision < v.LastRevocation(id) {
		return nil
	}
	listed := make(map[string]bool, len(list.RevokedCertificateEntries))
	for _, entry := range list.RevokedCertificateEntries {
		listed[string(entry.SerialNumber.Bytes())] = true
	}
	for r := range v.Revocations(id) {
		expired := !r.NotAfter.IsZero() && now.After(r.NotAfter)
		if serial := r.Serial.Bytes(); !expired && !listed[string(serial)] {
			return faultf(0, "the CRL of %q lacks the revoked serial %X", name, serial)
		}
	}
	return nil
}
