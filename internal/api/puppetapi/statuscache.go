package puppetapi

import (
	"crypto/sha256"
	"encoding/json"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// The cache holds 16 MiB of objects at most. A usual one has some 900 bytes.
const (
	maxCachedStatuses = 1 << 13
	maxCachedSize     = 2 << 10
)

const (
	// minShare is the fewest statuses that are worth a goroutine.
	minShare   = 16
	admitOneIn = 16
)

// statusCache spares a listing the parsing of certificates that an earlier one
// described. Each host is still read from the store, and the key covers all that
// its status is made from, so no answer can be stale. The zero value is ready.
type statusCache struct {
	mu         sync.RWMutex
	objects    map[statusKey][]byte
	turnedAway int
}

type statusKey struct {
	name          string
	state         pb.State
	content       [sha256.Size]byte
	requestDigest string
}

func statusKeyOf(host *pb.Host) statusKey {
	return statusKey{host.GetName(), state.HostState(host), sha256.Sum256(describedDER(host)), string(host.GetRequestDigest())}
}

// encode returns each host's status as JSON, which the caller must not change.
// Those that it lacks it makes on all processors.
func (s *statusCache) encode(hosts []*pb.Host) ([][]byte, error) {
	objects := make([][]byte, len(hosts))
	var missing []int
	s.mu.RLock()
	for i, host := range hosts {
		if objects[i] = s.objects[statusKeyOf(host)]; objects[i] == nil {
			missing = append(missing, i)
		}
	}
	s.mu.RUnlock()

	var workers errgroup.Group
	for share := range slices.Chunk(missing, max(minShare, 1+len(missing)/runtime.GOMAXPROCS(0))) {
		workers.Go(func() (err error) {
			defer errkind.Recover(&err)
			for _, i := range share {
				if objects[i], err = json.Marshal(statusOfHost(hosts[i])); err != nil {
					return err
				}
				if len(objects[i]) <= maxCachedSize {
					s.add(statusKeyOf(hosts[i]), objects[i])
				}
			}
			return nil
		})
	}
	return objects, workers.Wait()
}

// add makes room only now and then, by dropping any one object. A listing of a
// larger fleet would else push out what the next is about to ask for.
func (s *statusCache) add(key statusKey, object []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.objects == nil {
		s.objects = map[statusKey][]byte{}
	}
	if len(s.objects) == maxCachedStatuses {
		if s.turnedAway++; s.turnedAway%admitOneIn != 0 {
			return
		}
	}
	for other := range s.objects {
		if len(s.objects) < maxCachedStatuses {
			break
		}
		delete(s.objects, other)
	}
	s.objects[key] = object
}
