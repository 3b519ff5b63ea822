package puppetapi

import (
	"crypto/sha256"
	"encoding/json"
	"sync"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state"
)

// The cache holds 16 MiB of objects at most. A usual one has some 900 bytes.
const (
	maxCachedStatuses = 1 << 13
	maxCachedSize     = 2 << 10
)

// statusCache spares a listing the parsing of certificates that an earlier one
// described. Each host is still read from the store, and the key covers all that
// its status is made from, so no answer can be stale. The zero value is ready.
type statusCache struct {
	mu      sync.RWMutex
	objects map[statusKey][]byte
}

type statusKey struct {
	name          string
	state         pb.State
	content       [sha256.Size]byte
	requestDigest string
}

// encode returns a host's status as JSON, which the caller must not change.
func (s *statusCache) encode(host *pb.Host) ([]byte, error) {
	key := statusKey{host.GetName(), state.HostState(host), sha256.Sum256(describedDER(host)), string(host.GetRequestDigest())}
	s.mu.RLock()
	object, found := s.objects[key]
	s.mu.RUnlock()
	if found {
		return object, nil
	}
	object, err := json.Marshal(statusOfHost(host))
	if err == nil && len(object) <= maxCachedSize {
		s.add(key, object)
	}
	return object, err
}

// add makes room by dropping any one object. Dropping the oldest would leave a
// listing of a larger fleet without a single hit.
func (s *statusCache) add(key statusKey, object []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.objects == nil {
		s.objects = map[statusKey][]byte{}
	}
	for other := range s.objects {
		if len(s.objects) < maxCachedStatuses {
			break
		}
		delete(s.objects, other)
	}
	s.objects[key] = object
}
