package state

import (
	"bytes"
	"context"
	"crypto/x509"
	"math/big"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

const (
	// pruneBatch is how many records one change drops, which bounds how long others wait for the write lock.
	pruneBatch = 256
	// CounterBits is the size of the serials that an export has Puppet Server count on from. It keeps
	// the next one well inside the 32-bit integer that Puppet Server reads it into.
	CounterBits = 30
)

// Pruning is one pass over the store that drops what no decision needs any more, so that the
// records grow with the live fleet. The log keeps all of it.
type Pruning struct {
	DB *DB
	// Now has surely come. What ended before Horizon, which is no later, may go.
	Now, Horizon time.Time
	// Admits reports whether a token can still let anybody in.
	Admits func(*View, *pb.Token) bool
	// MayFree reports whether a name may be freed without an admin.
	MayFree func(v *View, name string) bool
	// MemberTTL is the longest that a frontend's certificate lasts.
	MemberTTL time.Duration
	// Change commits one batch.
	Change func(func(*Tx) error) error

	// counters has the highest serial that Puppet Server gave out, by issuer id.
	counters map[string][]byte
	// pools has the ids of the tokens by which frontends on record have joined.
	pools map[string]bool
}

// A verdict returns how to drop a record, or nil if it stays. It is asked again inside the change.
type verdict func(v *View, key string, value []byte) (drop func(*Tx))

// on judges the record under a key, which may have gone since it was found.
func (judge verdict) on(v *View, key string) (drop func(*Tx)) {
	if value := v.r.Get(key); value != nil {
		return judge(v, key, value)
	}
	return nil
}

// Run makes the pass. It may be cut short anywhere.
func (p *Pruning) Run(ctx context.Context) error {
	p.counters, p.pools = map[string][]byte{}, map[string]bool{}
	// Only the whole table tells which serial is the counter, so what has ended is judged afterwards.
	var ended []string
	if err := p.DB.scanAll(ctx, issuancePrefix, func(v *View, key string, value []byte) {
		i := decode[pb.Issuance](v, key, value)
		if serial := new(big.Int).SetBytes(i.GetSerial()); serial.BitLen() <= CounterBits && serial.Cmp(new(big.Int).SetBytes(p.counters[i.GetIssuerId()])) > 0 {
			p.counters[i.GetIssuerId()] = i.GetSerial()
		}
		if pool := i.GetGrant().GetPool(); pool != nil && !i.GetLeft() {
			p.pools[pool.GetTokenId()] = true
		}
		if p.hasEnded(i) {
			ended = append(ended, key)
		}
	}); err != nil {
		return err
	}
	if err := p.dropDue(ctx, ended, p.certificate); err != nil {
		return err
	}
	for _, table := range []struct {
		prefix string
		judge  verdict
	}{{tokenPrefix, p.token}, {redemptionPrefix, redemptionVerdict}, {loginsPrefix, loginsVerdict}, {reservedPrefix, p.reservation}, {withdrawalPrefix, p.withdrawal}} {
		if err := p.sweep(ctx, table.prefix, table.judge); err != nil {
			return err
		}
	}
	return nil
}

func (p *Pruning) sweep(ctx context.Context, table string, judge verdict) error {
	var due []string
	if err := p.DB.scanAll(ctx, table, func(v *View, key string, value []byte) {
		if judge(v, key, value) != nil {
			due = append(due, key)
		}
	}); err != nil {
		return err
	}
	return p.dropDue(ctx, due, judge)
}

// dropDue drops those of some records that are due. It takes the write lock only for a batch that has one.
func (p *Pruning) dropDue(ctx context.Context, keys []string, judge verdict) error {
	for batch := range slices.Chunk(keys, pruneBatch) {
		due, err := Read(ctx, p.DB, func(v *View) []string {
			v.prefetch(batch)
			return slices.DeleteFunc(batch, func(key string) bool { return judge.on(v, key) == nil })
		})
		if len(due) > 0 {
			err = p.Change(func(tx *Tx) error {
				tx.prefetch(due)
				for _, key := range due {
					if drop := judge.on(&tx.View, key); drop != nil {
						drop(tx)
					}
				}
				return nil
			})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// hasEnded is false for a serial that an import knew only from the CRL, whose end nobody knows.
func (p *Pruning) hasEnded(i *pb.Issuance) bool {
	return i.GetNotAfter() != nil && i.GetNotAfter().AsTime().Before(p.Horizon)
}

func (p *Pruning) certificate(v *View, key string, value []byte) func(*Tx) {
	i := decode[pb.Issuance](v, key, value)
	if !p.hasEnded(i) || p.revocationStands(i) {
		return nil
	}
	name := i.GetGrant().GetName()
	for range v.OpenLosses(name, "") {
		return nil // An admin has yet to settle what a restore lost of this name.
	}
	forget := func(tx *Tx) {
		pruned := proto.CloneOf(i)
		pruned.Pruned = true
		tx.PutIssuance(pruned)
	}
	if i.GetGrant().GetRole() != pb.Role_ROLE_AGENT {
		if speaksForMember(v, i) {
			return nil
		}
		return forget
	}
	// An export has Puppet Server go on counting from there, so that no serial is used twice.
	isCounter := bytes.Equal(i.GetSerial(), p.counters[i.GetIssuerId()])
	host := v.Host(name)
	served, err := x509.ParseCertificate(host.GetCertificate())
	if err != nil && host.GetCertificate() != nil {
		return nil // It may be this one.
	}
	if err != nil || !bytes.Equal(served.SerialNumber.Bytes(), i.GetSerial()) {
		// Of a name that an import left without a host, the revoked serials are what bars it.
		if isCounter || host == nil && i.GetRevocation() != nil && v.HoldsSerials(name, p.Now) {
			return nil
		}
		return forget
	}
	// A revoked name is barred until an admin cleans it.
	if host.GetRevoked() || len(v.LiveCertificates(pb.Role_ROLE_AGENT, name, p.Horizon)) > 0 || !p.MayFree(v, name) {
		return nil
	}
	return func(tx *Tx) {
		tx.PutHost(&pb.Host{Name: name})
		tx.Log(HostEvent(pb.Action_ACTION_CLEANED, host, "its certificate ended at "+served.NotAfter.Format(time.RFC3339)+", and the grace for renewing it is over"))
		if !isCounter {
			forget(tx)
		}
	}
}

// revocationStands reports whether a certificate that has ended must still be known as revoked. RFC 5280 has it on
// one CRL that is dated after its end. A compromise stays for good, so that frontends can tell of it after a restore.
func (p *Pruning) revocationStands(i *pb.Issuance) bool {
	if i.GetRevocation() == nil || i.GetRevocation().GetReason() == ReasonKeyCompromise {
		return i.GetRevocation() != nil
	}
	trust := p.DB.Trust()
	if !slices.Contains(trust.issuerIDs(), i.GetIssuerId()) {
		return false
	}
	return !i.GetNotAfter().AsTime().Before(trust.Lists[i.GetIssuerId()].ThisUpdate)
}

// speaksForMember reports whether a certificate is the last of its sort that a frontend, an authority or a
// revoked admin has had. That one says that the frontend is away, since when an authority is, or that the name was revoked.
func speaksForMember(v *View, i *pb.Issuance) bool {
	role := i.GetGrant().GetRole()
	if i.GetShelved() || HolderRole(role) == pb.Role_ROLE_ADMIN && i.GetRevocation() == nil {
		return false
	}
	return !slices.ContainsFunc(v.IssuedTo(role, i.GetGrant().GetName()), func(later *pb.Issuance) bool {
		return later.GetNotAfter().AsTime().After(i.GetNotAfter().AsTime()) && later.GetIssuerId() == i.GetIssuerId() &&
			later.GetListener() == i.GetListener() && later.GetLeft() == i.GetLeft() && later.GetAuthority() == i.GetAuthority()
	})
}

// token first notes when a token was found useless, since a holder may yet repeat a request whose reply it lost.
// A pool's token stays for its frontends, because it says which master key they share.
func (p *Pruning) token(v *View, key string, value []byte) func(*Tx) {
	t := decode[pb.Token](v, key, value)
	switch ended := t.GetEnded(); {
	case t == nil || p.pools[strings.TrimPrefix(key, tokenPrefix)]:
		return nil
	case t.GetExpires().AsTime().Before(p.Horizon), ended != nil && ended.AsTime().Before(p.Horizon):
		return deleting(key)
	case ended == nil && p.Now.Before(t.GetExpires().AsTime()) && !p.Admits(v, t):
		return func(tx *Tx) {
			t.Ended = timestamppb.New(tx.Now())
			tx.put(key, t)
		}
	default:
		return nil
	}
}

// redemptionVerdict drops the uses of a token that has gone, and those of hosts that were cleaned. The count of uses stays with its token.
func redemptionVerdict(v *View, key string, value []byte) func(*Tx) {
	id, holder, isUse := strings.Cut(strings.TrimPrefix(key, redemptionPrefix), "/")
	if t := v.Token(id); t != nil {
		if !isUse || t.GetGrant().GetRole() != pb.Role_ROLE_AGENT || v.r.Get(hostPrefix+holder) != nil {
			return nil
		}
		if saltID := decode[pb.Redemption](v, key, value).GetSaltId(); v.r.Get(minionPrefix+saltID) != nil || v.r.Get(minionPrefix+holder) != nil {
			return nil
		}
	}
	return deleting(key)
}

// loginsVerdict drops what is kept of an admin by identity with its last certificate, unless it bars JWTs.
func loginsVerdict(v *View, key string, value []byte) func(*Tx) {
	if decode[pb.AdminLogins](v, key, value).GetRevoked() != nil || v.HasIssued(pb.Role_ROLE_ADMIN, strings.TrimPrefix(key, loginsPrefix)) {
		return nil
	}
	return deleting(key)
}

func (p *Pruning) reservation(v *View, key string, _ []byte) func(*Tx) {
	if !v.ReservedUntil(strings.TrimPrefix(key, reservedPrefix)).Before(p.Horizon) {
		return nil
	}
	return deleting(key)
}

// withdrawal drops those of earlier epochs, and the rest once no frontend from before the restore can still call.
func (p *Pruning) withdrawal(v *View, key string, _ []byte) func(*Tx) {
	epoch := v.Epoch()
	if strings.HasPrefix(key, withdrawalPrefix+epoch.GetId()+"/") && (v.OpenLossCount() > 0 || p.Horizon.Before(epoch.GetBegan().AsTime().Add(p.MemberTTL))) {
		return nil
	}
	return deleting(key)
}

// deleting drops a key that is outside the log.
func deleting(key string) func(*Tx) { return func(tx *Tx) { tx.w.Delete(key) } }
