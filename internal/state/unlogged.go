package state

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"iter"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// Token returns the authority's half of a token.
func (v *View) Token(id string) *pb.Token { return get[pb.Token](v, tokenPrefix+id) }

// Tokens yields the tokens whose id sorts after this one, with their ids.
func (v *View) Tokens(after string) iter.Seq2[string, *pb.Token] {
	return func(yield func(string, *pb.Token) bool) {
		for key, value := range v.r.Scan(tokenPrefix, tokenPrefix+after) {
			if !yield(strings.TrimPrefix(key, tokenPrefix), decode[pb.Token](v, key, value)) {
				return
			}
		}
	}
}

// PutToken stores a token, outside the log.
func (tx *Tx) PutToken(id string, token *pb.Token) {
	tx.put(tokenPrefix+id, token)
	if after, shortest := token.GetTerms().GetRetireAfter().AsDuration(), tx.ShortestTokenRetirement(); after > 0 && (shortest == 0 || after < shortest) {
		tx.putNumber(tokenRetireKey, uint64(after))
	}
}

// Redemption returns the use that a holder made of a token.
func (v *View) Redemption(tokenID, holder string) *pb.Redemption {
	return get[pb.Redemption](v, redemptionPrefix+tokenID+"/"+holder)
}

// Redemptions returns how many uses of a token are spent.
func (v *View) Redemptions(tokenID string) uint64 { return v.number(redemptionPrefix + tokenID) }

// Redeemers returns the holders that have used a token.
func (v *View) Redeemers(tokenID string) []string {
	return slices.Collect(v.suffixes(redemptionPrefix+tokenID+"/", "", ""))
}

// PutRedemption stores a holder's use of a token, outside the log.
func (tx *Tx) PutRedemption(tokenID, holder string, r *pb.Redemption) {
	if tx.Redemption(tokenID, holder) == nil {
		tx.putNumber(redemptionPrefix+tokenID, tx.Redemptions(tokenID)+1)
	}
	tx.put(redemptionPrefix+tokenID+"/"+holder, r)
}

// EndRedemption forgets a holder's use of a token, which stays spent. The holder's next counts as another.
func (tx *Tx) EndRedemption(tokenID, holder string) {
	tx.w.Delete(redemptionPrefix + tokenID + "/" + holder)
}

// AdminLogins returns what is kept of an admin by identity, which may be an empty record.
func (v *View) AdminLogins(name string) *pb.AdminLogins {
	return cmp.Or(get[pb.AdminLogins](v, loginsPrefix+name), &pb.AdminLogins{})
}

// PutAdminLogins stores that, outside the log.
func (tx *Tx) PutAdminLogins(name string, logins *pb.AdminLogins) { tx.put(loginsPrefix+name, logins) }

// maxLapses is how many lapsed records each new one clears away, which is enough to keep up.
const maxLapses = 16

func sessionKey(digest []byte) string { return fmt.Sprintf("%s%x", sessionPrefix, digest) }

// Session returns the salt-api session whose session token has this digest. It may have expired.
func (v *View) Session(digest []byte) *pb.Session { return get[pb.Session](v, sessionKey(digest)) }

// PutSession stores a session, outside the log.
func (tx *Tx) PutSession(digest []byte, session *pb.Session) {
	tx.put(sessionKey(digest), session)
	tx.lapseAt(sessionKey(digest), session.GetExpires().AsTime())
}

// DeleteSession ends a session.
func (tx *Tx) DeleteSession(digest []byte) { tx.w.Delete(sessionKey(digest)) }

// Sessions returns the digests of the sessions whose login is wanted.
func (v *View) Sessions(wanted func(*pb.Login) bool) (digests [][]byte) {
	for key, value := range v.r.Scan(sessionPrefix, sessionPrefix) {
		digest, err := hex.DecodeString(strings.TrimPrefix(key, sessionPrefix))
		if err == nil && wanted(decode[pb.Session](v, key, value).GetLogin()) {
			digests = append(digests, digest)
		}
	}
	return digests
}

// JobOwner returns who started a Salt job through the salt-api.
func (v *View) JobOwner(jid string) *pb.Login { return get[pb.Login](v, jobPrefix+jid) }

// PutJobOwner stores who started a job, outside the log, until at least a time.
func (tx *Tx) PutJobOwner(jid string, owner *pb.Login, until time.Time) {
	tx.put(jobPrefix+jid, owner)
	tx.lapseAt(jobPrefix+jid, until)
}

// lapseAt has a key deleted some time after t, and deletes some whose time has come.
func (tx *Tx) lapseAt(key string, t time.Time) {
	stamp := func(t time.Time) string { return fmt.Sprintf("%016x", t.Unix()) }
	for _, entry := range tx.page(lapsePrefix, Range{Limit: maxLapses}) {
		if due, lapsed, _ := strings.Cut(entry, "/"); due < stamp(tx.now) {
			tx.w.Delete(lapsed)
			tx.w.Delete(lapsePrefix + entry)
		}
	}
	tx.w.Put(lapsePrefix+stamp(t)+"/"+key, present)
}

// Unauthenticated clients can cause refusals, so their table has a fixed size: names
// share slots, and each slot keeps its latest few.
const (
	refusalSlots    = 4096
	refusalsPerSlot = 8
	// refusalQuiet is how long the repeat of a refusal is not worth a write.
	refusalQuiet = time.Minute
)

func refusalKey(name string) string {
	return fmt.Sprintf("%s%04x", refusalsPrefix, crc32.ChecksumIEEE([]byte(name))%refusalSlots)
}

// Refusals returns the latest refusals of a name, oldest first.
func (v *View) Refusals(name string) []*pb.HistoryItem {
	return slices.DeleteFunc(get[pb.Refusals](v, refusalKey(name)).GetItems(), func(item *pb.HistoryItem) bool {
		return item.GetEvent().GetName() != name
	})
}

// PutRefusal notes a refusal outside the log. A repeat replaces the earlier note.
func (tx *Tx) PutRefusal(actor *pb.Actor, event *pb.Event) {
	key := refusalKey(event.GetName())
	items := get[pb.Refusals](&tx.View, key).GetItems()
	if i := slices.IndexFunc(items, func(item *pb.HistoryItem) bool { return proto.Equal(item.GetEvent(), event) }); i >= 0 {
		if tx.now.Sub(items[i].GetTime().AsTime()) < refusalQuiet {
			return
		}
		items = slices.Delete(items, i, i+1)
	}
	items = append(items, &pb.HistoryItem{Time: timestamppb.New(tx.now), Actor: actor, Event: event})
	tx.put(key, &pb.Refusals{Items: items[max(0, len(items)-refusalsPerSlot):]})
}

// ReloadQueue returns the frontends that want to reload their compiler.
func (v *View) ReloadQueue() *pb.ReloadQueue { return get[pb.ReloadQueue](v, reloadQueueKey) }

// PutReloadQueue stores that queue, outside the log.
func (tx *Tx) PutReloadQueue(queue *pb.ReloadQueue) {
	if len(queue.GetPlaces()) == 0 {
		tx.w.Delete(reloadQueueKey)
		return
	}
	tx.put(reloadQueueKey, queue)
}
