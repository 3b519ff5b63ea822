package state

import (
	"cmp"
	"crypto/x509"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"iter"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
)

// NewIssuance returns the record of a certificate that issuer signed.
func NewIssuance(cert, issuer *x509.Certificate, grant *pb.Grant) *pb.Issuance {
	i := &pb.Issuance{
		IssuerId:  ca.IssuerID(issuer),
		Serial:    cert.SerialNumber.Bytes(),
		Grant:     grant,
		NotBefore: timestamppb.New(cert.NotBefore),
		NotAfter:  timestamppb.New(cert.NotAfter),
	}
	if grant.GetRole() != pb.Role_ROLE_AGENT {
		i.KeyIdentity = KeyIdentity(cert.PublicKey)
	}
	return i
}

// IsLive reports whether a certificate is on record, unrevoked and unexpired.
func IsLive(i *pb.Issuance, now time.Time) bool {
	return i != nil && i.GetRevocation() == nil && !now.After(i.GetNotAfter().AsTime())
}

func serialKey(issuerID string, serial []byte) string {
	return issuerID + "/" + hex.EncodeToString(serial)
}

// HolderRole returns the role among whose holders those of a role are kept. A viewer is among the admins,
// so that one name is one person, who is listed, revoked and moved to a new CA as a whole.
func HolderRole(role pb.Role) pb.Role {
	if role == pb.Role_ROLE_VIEWER {
		return pb.Role_ROLE_ADMIN
	}
	return role
}

func holderTable(role pb.Role) string {
	return issuedPrefix + strconv.Itoa(int(HolderRole(role))) + "/"
}

// Issuance returns the record of a certificate.
func (v *View) Issuance(issuerID string, serial []byte) *pb.Issuance {
	return get[pb.Issuance](v, issuancePrefix+serialKey(issuerID, serial))
}

// The index has a name's certificates in two sections, so that a decision need not read those that were revoked.
// An empty section stands for both.
const (
	unrevokedSection = "\x00u"
	revokedSection   = "\x00r"
)

func sectionOf(i *pb.Issuance) string {
	if i.GetRevocation() != nil {
		return revokedSection
	}
	return unrevokedSection
}

// splitEntry takes apart what follows the table in a key of that index.
func splitEntry(entry string) (name, section, serial string) {
	end := max(strings.IndexByte(entry, 0), 0)
	next := min(end+len(revokedSection), len(entry))
	return entry[:end], entry[end:next], entry[next:]
}

// issuanceKeys returns the keys of the records in a section of a name.
func (v *View) issuanceKeys(role pb.Role, name, section string) (keys []string) {
	for entry := range v.suffixes(holderTable(role), name+cmp.Or(section, "\x00"), "") {
		_, _, serial := splitEntry(entry)
		keys = append(keys, issuancePrefix+serial)
	}
	return keys
}

// issuances passes over a serial that was pruned under the first of its two names.
func (v *View) issuances(keys []string) (all []*pb.Issuance) {
	for _, key := range keys {
		if i := get[pb.Issuance](v, key); i != nil {
			all = append(all, i)
		}
	}
	return all
}

func (v *View) issuedIn(role pb.Role, name, section string) []*pb.Issuance {
	keys := v.issuanceKeys(role, name, section)
	// A few are often in the transaction's cache already.
	if len(keys) > fewKeys {
		v.prefetch(keys)
	}
	return v.issuances(keys)
}

// IssuedTo returns the certificates on record of a name in a role, but for those that were shelved.
func (v *View) IssuedTo(role pb.Role, name string) []*pb.Issuance { return v.issuedIn(role, name, "") }

// HasIssued reports whether IssuedTo has any, without reading them.
func (v *View) HasIssued(role pb.Role, name string) bool {
	return len(v.page(holderTable(role), Range{Prefix: name + "\x00", Limit: 1})) > 0
}

// LastCalling returns the one of a member's certificates for calling the authority that ends last, or nil.
// Those of a predecessor that has left count only if there is no other, since they may have been longer.
func LastCalling(issued []*pb.Issuance) (last *pb.Issuance) {
	for _, i := range issued {
		later := i.GetNotAfter().AsTime().After(last.GetNotAfter().AsTime())
		if !i.GetListener() && (last == nil || last.GetLeft() && !i.GetLeft() || last.GetLeft() == i.GetLeft() && later) {
			last = i
		}
	}
	return last
}

// ServedIssuance returns the record of the certificate that is served for a host, or nil.
func (v *View) ServedIssuance(host *pb.Host) *pb.Issuance {
	cert, err := x509.ParseCertificate(host.GetCertificate())
	if err != nil {
		return nil
	}
	for _, issuerID := range v.Chain().GetIssuerIds() {
		if i := v.Issuance(issuerID, cert.SerialNumber.Bytes()); i.GetGrant().GetName() == host.GetName() {
			return i
		}
	}
	return nil
}

// Holders returns the names that have had a certificate in a role. It is for
// frontends and admins, of which there are few.
func (v *View) Holders(role pb.Role) []string { return slices.Collect(v.HoldersUnder(role, "")) }

// HoldersUnder yields, in order, the names that have had a certificate in a role from
// one issuer, or from any if its id is empty.
func (v *View) HoldersUnder(role pb.Role, issuerID string) iter.Seq[string] {
	return func(yield func(string) bool) {
		var last *string
		for entry := range v.suffixes(holderTable(role), "", "") {
			name, _, serial := splitEntry(entry)
			if !strings.HasPrefix(serial, issuerID) || last != nil && *last == name {
				continue
			}
			if last = &name; !yield(name) {
				return
			}
		}
	}
}

// IsServerName reports whether clients may dial an authority or a frontend by a name or address.
// They go on dialling a frontend that was revoked, unless that was cleaned or replaced.
func (v *View) IsServerName(name string, now time.Time) bool {
	for serial := range v.suffixes(serverPrefix+name+"\x00", "", "") {
		i := get[pb.Issuance](v, issuancePrefix+serial)
		if reason := i.GetRevocation().GetReason(); reason != ReasonSuperseded && reason != ReasonCessationOfOperation && !i.GetLeft() && !now.After(i.GetNotAfter().AsTime()) {
			return true
		}
	}
	return false
}

// ReservedUntil returns until when a name is kept for a server or an admin that has no certificate to show for it.
func (v *View) ReservedUntil(name string) time.Time {
	return time.Unix(int64(v.number(reservedPrefix+name)), 0) //nolint:gosec // It was stored as signed.
}

// Reserve keeps a name at least until then. It is outside the log.
func (tx *Tx) Reserve(name string, until time.Time) {
	if until.After(tx.ReservedUntil(name)) {
		tx.putNumber(reservedPrefix+name, uint64(until.Unix())) //nolint:gosec // It is read back as signed.
	}
}

// Renewal returns, in DER, the certificate that a member last got for this one.
func (v *View) Renewal(old *pb.Issuance) []byte {
	return slices.Clone(v.r.Get(renewalPrefix + serialKey(old.GetIssuerId(), old.GetSerial())))
}

// PutRenewal keeps, outside the log, what a retry of a member's renewal is to get.
func (tx *Tx) PutRenewal(old *pb.Issuance, der []byte) {
	tx.w.Put(renewalPrefix+serialKey(old.GetIssuerId(), old.GetSerial()), der)
}

// PutIssuance records a certificate, or its revocation, which is final.
func (tx *Tx) PutIssuance(i *pb.Issuance) {
	if i.GetRevocation() != nil && !i.GetPruned() {
		tx.noteRevocation(i.GetIssuerId())
	}
	tx.record(&pb.Record{Value: &pb.Record_Issuance{Issuance: i}})
}

func (tx *Tx) applyIssuance(i *pb.Issuance) {
	serial, grant := serialKey(i.GetIssuerId(), i.GetSerial()), i.GetGrant()
	holder := holderTable(grant.GetRole()) + grant.GetName()
	// An import may find one serial under two names, and what it imports has no rule. The
	// record stays the first name's, and the index leads from the second to that.
	if grant.GetRole() == pb.Role_ROLE_AGENT && i.GetRule() == "" {
		if first := tx.Issuance(i.GetIssuerId(), i.GetSerial()).GetGrant(); first != nil && first.GetName() != grant.GetName() {
			tx.w.Put(holder+unrevokedSection+serial, present)
			return
		}
	}
	index := func(key string) { tx.w.Put(key, present) }
	if i.GetShelved() || i.GetPruned() {
		index = tx.w.Delete
	}
	if grant != nil {
		index(holder + sectionOf(i) + serial)
	}
	if i.GetRevocation() != nil {
		tx.w.Delete(holder + unrevokedSection + serial)
	}
	if grant.GetRole() == pb.Role_ROLE_FRONTEND || grant.GetRole() == pb.Role_ROLE_AUTHORITY {
		for _, name := range append([]string{grant.GetName()}, grant.GetAltNames()...) {
			index(serverPrefix + name + "\x00" + serial)
		}
	}
	if i.GetPruned() {
		tx.w.Delete(issuancePrefix + serial)
		tx.w.Delete(renewalPrefix + serial)
		tx.w.Delete(revokedKey(i))
		return
	}
	tx.put(issuancePrefix+serial, i)
	if i.GetRevocation() != nil {
		tx.indexRevocation(i)
	}
}

// The index of revocations holds all that a CRL needs, so that making one is a
// single scan. Its values are three big-endian words (the Unix times of revocation
// and expiry, and the reason) and then the serial: protobuf decodes too slowly.
const (
	word         = 8
	serialOffset = 3 * word
)

// RevokedEntry returns a revoked certificate as a CRL lists it.
func RevokedEntry(i *pb.Issuance) ca.Revoked {
	r := ca.Revoked{
		Serial: new(big.Int).SetBytes(i.GetSerial()),
		Time:   i.GetRevocation().GetTime().AsTime(),
		Reason: int(i.GetRevocation().GetReason()),
	}
	if i.GetNotAfter() != nil {
		r.NotAfter = i.GetNotAfter().AsTime()
	}
	return r
}

// Revocations yields the revoked certificates of an issuer, in the order of their serials.
func (v *View) Revocations(issuerID string) iter.Seq[ca.Revoked] {
	return func(yield func(ca.Revoked) bool) {
		table := revokedPrefix + issuerID + "/"
		var wanted []byte
		for key, value := range v.r.Scan(table, "") {
			// Any bytes would decode, and a wrong serial would take a certificate off the CRL.
			wanted = appendSerial(wanted[:0], value[min(serialOffset, len(value)):])
			if len(value) < serialOffset || key[len(table):] != string(wanted) {
				v.fail(fmt.Errorf("%w %q: its value is not of that serial", ErrDamaged, key))
				return
			}
			field := func(n int) int64 { return int64(binary.BigEndian.Uint64(value[n*word:])) } //nolint:gosec // It was stored as signed.
			if !yield(ca.Revoked{
				Serial: new(big.Int).SetBytes(value[serialOffset:]),
				Time:   time.Unix(field(0), 0).UTC(), NotAfter: time.Unix(field(1), 0).UTC(), Reason: int(field(2)),
			}) {
				return
			}
		}
	}
}

// LastRevocation returns the revision at which an issuer's revocations last changed.
func (v *View) LastRevocation(issuerID string) uint64 { return v.number(revokedAtPrefix + issuerID) }

func (tx *Tx) indexRevocation(i *pb.Issuance) {
	r, serial := RevokedEntry(i), i.GetSerial()
	value := make([]byte, 0, serialOffset+len(serial))
	for _, field := range []int64{r.Time.Unix(), r.NotAfter.Unix(), int64(r.Reason)} {
		value = binary.BigEndian.AppendUint64(value, uint64(field)) //nolint:gosec // It is read back as signed.
	}
	tx.w.Put(revokedKey(i), append(value, serial...))
	tx.putNumber(revokedAtPrefix+i.GetIssuerId(), tx.Head().Revision+1)
	tx.revokedSomething = true
}

func revokedKey(i *pb.Issuance) string {
	return revokedPrefix + i.GetIssuerId() + "/" + string(appendSerial(nil, i.GetSerial()))
}

// appendSerial puts the length first, so that keys sort as the numbers do.
func appendSerial(key, serial []byte) []byte {
	length := uint16(len(serial)) //nolint:gosec // No store holds a key that long.
	key = hex.AppendEncode(key, binary.BigEndian.AppendUint16(nil, length))
	return hex.AppendEncode(append(key, '/'), serial)
}
