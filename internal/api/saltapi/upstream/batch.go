package upstream

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// runBatches does what Salt's local_batch does, since each master would count a batch by itself:
// it pings the target, and then runs the call on so many of the minions that are up at a time.
func (c *Client) runBatches(ctx context.Context, call lowstate.Call, started func(jid string) error) (Result, error) {
	// As in Salt, a deployment goes on if its caller hangs up.
	ctx = context.WithoutCancel(ctx)
	all, err := c.runLocal(ctx, pingOf(call), started)
	if err != nil {
		return all, errkind.Unavailable.Errorf("no batch was started, since the ping before the first one failed: %s", err.Error())
	}
	up, returns := all.Answered, all.Value.(object)
	for _, id := range up {
		returns[id] = false
	}
	all.Answered = nil
	size := batchSize(call.Batch, len(up))
	call.Batch, call.FullReturn, call.Target, call.TargetType = "", false, "", "list"
	for len(up) > 0 && err == nil {
		next := min(size, len(up))
		call.IDs, up = up[:next], up[next:]
		var job published
		job, err = c.publish(ctx, call, nil, started)
		value, _ := job.Value.(object)
		for _, id := range call.IDs {
			if _, answered := slices.BinarySearch(job.Answered, id); answered {
				returns[id], all.Answered = value[id], append(all.Answered, id)
				continue
			}
			if all.Missing = append(all.Missing, id); job.lostTrack && err == nil {
				err = errkind.Unavailable.Errorf("a master failed while %q may have been running job %s; see /jobs/%s", id, job.JID, job.JID)
			}
		}
		all.JID = job.JID
		all.alsoLacks(job.Unreachable)
	}
	if err != nil {
		all.Missing = append(all.Missing, up...)
		err = StoppedError{err, len(up)}
	}
	return all, err
}

// StoppedError ends a local_batch, since another batch could put more minions to work than its size allows.
type StoppedError struct {
	Cause error
	left  int
}

func (e StoppedError) Error() string {
	return fmt.Sprintf("the batches were stopped with %d minions not yet started: %v", e.left, e.Cause)
}

// batchSize reads a count or a share, which package lowstate has checked. It rounds as Salt does.
func batchSize(batch string, minions int) int {
	digits, isShare := strings.CutSuffix(batch, "%")
	size, _ := strconv.Atoi(digits)
	if isShare {
		size = min(size, 100) * minions / 100
	}
	return max(size, 1)
}
