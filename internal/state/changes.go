package state

import (
	"fmt"
	"iter"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// HostName is a Puppet certname or a Salt id.
type HostName struct {
	Kind pb.Kind
	Name string
}

// PrefetchHosts is PrefetchSeen for names of either kind.
func (v *View) PrefetchHosts(hosts []HostName) {
	names := map[pb.Kind][]string{}
	for _, host := range hosts {
		names[host.Kind] = append(names[host.Kind], host.Name)
	}
	for kind := range names {
		v.PrefetchSeen(kind, names[kind])
	}
}

// ChangedHosts returns the names whose records have changed after a revision. It reports
// false if there are more than limit, or if the chain has changed too.
func (v *View) ChangedHosts(after uint64, limit int) (map[HostName]bool, bool) {
	changed := map[HostName]bool{}
	if after == v.Head().Revision {
		return changed, true
	}
	reached := after
	for entry := range store.Entries(v.r, after) {
		reached = entry.Revision
		for _, record := range decode[pb.Change](v, "a log entry", entry.Payload).GetRecords() {
			switch grant := record.GetIssuance().GetGrant(); {
			case record.GetChain() != nil, record.GetEpoch() != nil, len(changed) > limit:
				return nil, false
			case record.GetHost() != nil:
				changed[HostName{pb.Kind_KIND_PUPPET, record.GetHost().GetName()}] = true
			case record.GetMinion() != nil:
				changed[HostName{pb.Kind_KIND_SALT, record.GetMinion().GetId()}] = true
			case grant.GetRole() == pb.Role_ROLE_AGENT && grant.GetName() != "":
				changed[HostName{pb.Kind_KIND_PUPPET, grant.GetName()}] = true
			}
		}
	}
	return changed, reached == v.Head().Revision
}

// changesAtOnce is how many entries a shared store is asked for in one query.
const changesAtOnce = 100

// Changes yields the changes with some revisions, in that order.
func (v *View) Changes(revisions []uint64) iter.Seq2[uint64, *pb.Change] {
	return func(yield func(uint64, *pb.Change) bool) {
		for some := range slices.Chunk(revisions, changesAtOnce) {
			keys := make([]string, len(some))
			for i, revision := range some {
				keys[i] = store.LogKey(revision)
			}
			v.prefetch(keys)
			for _, revision := range some {
				entry, found := store.EntryAt(v.r, revision)
				if !found {
					v.fail(fmt.Errorf("%w: the log lacks entry %d", ErrDamaged, revision))
				}
				if !yield(revision, decode[pb.Change](v, "a log entry", entry.Payload)) {
					return
				}
			}
		}
	}
}

// Err returns the first failure of a read, for a caller that keeps what it has read beyond the transaction.
func (v *View) Err() error { return v.err }
