package mirror

import (
	"context"
	"slices"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	// A key that has waited long is decided on as often as a Puppet agent asks.
	maxReminderPause = 2 * time.Minute
	// These leave the offerer's time, and the frontend's rate at the authority, to new keys.
	reminderTimeout, remindersPerSecond = 5 * time.Second, 10
)

// reminders offer a pending key again when its minion knocks again, since the authority's list or
// policy program may now accept it. One that is lost is not made up for: the minion keeps knocking.
type reminders struct {
	authority pb.FrontendServiceClient
	calls     *rate.Limiter
	// last is when the authority last took one, by minion id.
	last *lru.Cache[string, time.Time]
}

func newReminders(authority pb.FrontendServiceClient) reminders {
	last, _ := lru.New[string, time.Time](maxRefusals) // It fails only for a size below one.
	return reminders{authority, rate.NewLimiter(remindersPerSecond, remindersPerSecond), last}
}

// due reports whether a minion's one pending key should be offered again. The pause grows with its wait.
func (r reminders) due(minion *pb.Minion, now time.Time) bool {
	keys := minion.GetKeys()
	if len(keys) != 1 || keys[0].GetState() != pb.State_STATE_PENDING {
		return false
	}
	last, _ := r.last.Get(minion.GetId())
	return now.Sub(last) >= min(last.Sub(keys[0].GetSince().AsTime())/4, maxReminderPause)
}

// send takes the keys as the authority has them, so that a reminder changes no spelling.
func (r reminders) send(ctx context.Context, keys []*pb.OfferedKey) {
	ctx, cancel := context.WithTimeout(ctx, reminderTimeout)
	defer cancel()
	for batch := range slices.Chunk(keys, maxOfferBytes/keystore.MaxKeySize) {
		if !r.calls.Allow() {
			return
		}
		reply, err := r.authority.Offer(ctx, &pb.OfferRequest{Keys: batch})
		if err != nil || len(reply.GetResults()) != len(batch) {
			return
		}
		for i, result := range reply.GetResults() {
			if !result.GetRetry() {
				r.last.Add(string(batch[i].GetId()), time.Now())
			}
		}
	}
}
