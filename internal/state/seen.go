package state

import (
	"fmt"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// These records are outside the log, and so never reach a frontend.

func seenKey(kind pb.Kind, name string) string { return fmt.Sprintf("%s%d/%s", seenPrefix, kind, name) }

// LastSeen returns the latest sighting of a key under a name, or nil.
func (v *View) LastSeen(kind pb.Kind, name, identity string) *pb.LastSeen {
	if seen := get[pb.LastSeen](v, seenKey(kind, name)); seen.GetKeyIdentity() == identity {
		return seen
	}
	return nil
}

// PutLastSeen stores one, which goes when the name is freed.
func (tx *Tx) PutLastSeen(kind pb.Kind, name string, seen *pb.LastSeen) {
	tx.put(seenKey(kind, name), seen)
}

// PrefetchSeen spares a shared store a query for each of these names, and for its sighting.
func (v *View) PrefetchSeen(kind pb.Kind, names []string) {
	table := hostPrefix
	if kind == pb.Kind_KIND_SALT {
		table = minionPrefix
	}
	keys := make([]string, 0, 2*len(names))
	for _, name := range names {
		keys = append(keys, table+name, seenKey(kind, name))
	}
	v.prefetch(keys)
}

func watchedKey(kind pb.Kind) string { return fmt.Sprintf("%s%d", watchedPrefix, kind) }

// Watched returns the times since the latest restore in which no host of a kind could come unseen.
func (v *View) Watched(kind pb.Kind) []*pb.Span {
	if watched := get[pb.Watched](v, watchedKey(kind)); watched.GetEpochId() == v.Epoch().GetId() {
		return watched.GetSpans()
	}
	return nil
}

// PutWatched replaces those.
func (tx *Tx) PutWatched(kind pb.Kind, spans []*pb.Span) {
	if len(spans) == 0 {
		tx.w.Delete(watchedKey(kind))
		return
	}
	tx.put(watchedKey(kind), &pb.Watched{EpochId: tx.Epoch().GetId(), Spans: spans})
}

// ShortestTokenRetirement returns the shortest retire_after that any token has had, or zero.
func (v *View) ShortestTokenRetirement() time.Duration {
	return time.Duration(v.number(tokenRetireKey)) //nolint:gosec // It was stored as signed.
}

// RollCalls returns those that wait for the Salt masters' answers.
func (v *View) RollCalls() []*pb.RollCall { return get[pb.RollCalls](v, rollCallsKey).GetOpen() }

// PutRollCalls replaces them, outside the log.
func (tx *Tx) PutRollCalls(open []*pb.RollCall) {
	if len(open) == 0 {
		tx.w.Delete(rollCallsKey)
		return
	}
	tx.put(rollCallsKey, &pb.RollCalls{Open: open})
}
