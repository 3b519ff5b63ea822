package authority

import (
	"fmt"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/keystore"
)

// These bound what strangers can store. The log keeps each version of a record,
// so bulky ones have far less room. docs/limits.md works out the total.
const (
	// maxWaiting is how many names may be in one state, and maxWaitingBulky how many may be for a bulky one to join them.
	maxWaiting, maxWaitingBulky = 20_000, 100

	bulkyRequestSize = 8 << 10
	// An id is bulky with more keys or text than a host that was rebuilt once.
	bulkyKeyCount, bulkyKeyText = 2, 2 << 10
	maxKeyTextPerID             = 32 << 10
)

// census counts the names in a state.
type census interface{ Count(pb.State) uint64 }

// checkRoom refuses one more waiting name when too many are in that state.
func (l *limiter) checkRoom(v census, s pb.State, bulky bool) error {
	switch {
	case l == nil:
		return nil
	case v.Count(s) >= maxWaiting:
		return errkind.Exhausted.Errorf("%d names are already %s; an admin must decide or clean some (`fleetpki list`)", maxWaiting, display.Word(s))
	case bulky && v.Count(s) >= maxWaitingBulky:
		return errkind.Exhausted.Errorf("an unusually large request or key, or a third key of one id, waits only while fewer than %d names are %s; "+
			"an admin must decide or clean some (`fleetpki list`), or enrol it with a token", maxWaitingBulky, display.Word(s))
	default:
		return nil
	}
}

// checkKeyRoom is checkRoom for an offer that takes an id from old to next, with its key in state s.
func (l *limiter) checkKeyRoom(v census, s pb.State, old, next *pb.Minion) error {
	if l == nil || len(next.GetKeys()) <= len(old.GetKeys()) && (keyText(next) <= keyText(old) || !isBulky(next)) {
		return nil
	}
	if keyText(next) > maxKeyTextPerID {
		return fmt.Errorf("%w: those of this id would pass %d KiB; drop those that are not the minion's with `fleetpki clean --fingerprint`", keystore.ErrTooManyKeys, maxKeyTextPerID>>10)
	}
	return l.checkRoom(v, s, isBulky(next))
}

func isBulky(minion *pb.Minion) bool {
	return len(minion.GetKeys()) > bulkyKeyCount || keyText(minion) > bulkyKeyText
}

func keyText(minion *pb.Minion) (size int) {
	for _, key := range minion.GetKeys() {
		size += len(key.GetText())
	}
	return size
}
