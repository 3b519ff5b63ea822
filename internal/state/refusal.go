package state

import (
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// Strangers cause refusals, so their table has a fixed size: names share
// slots, and each slot keeps its latest few.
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
