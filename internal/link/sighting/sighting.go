package sighting

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"sync"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

const (
	// Interval is the time between two batches.
	Interval = time.Second
	// MaxBatch is how many sightings one call or one transaction takes.
	MaxBatch = 2000
	// capacity bounds the memory of a log that cannot be stored.
	capacity = 250_000
	maxName  = 255
	// stall is how long a process may stand still before hosts may have given up on it.
	stall = 4 * Interval
)

// Key is whose sighting it is.
type Key struct {
	Kind pb.Kind
	// Identity is empty where the key is not known.
	Name, Identity string
	// Issuer is the id of the CA whose certificate a Puppet host showed, if that is known.
	Issuer string
	// Listed means that a Salt master named it as present.
	Listed bool
	// SigningKey is the identity of a master_sign key whose state it has returned, and Holds what that said.
	SigningKey string
	Holds      bool
}

// Log keeps the latest sighting of each key. The zero Log is empty, and safe for concurrent use.
type Log struct {
	mu   sync.Mutex
	seen map[Key]time.Time
	// Nothing has been missed from since to pulsed.
	since, pulsed time.Time
}

// Note records a sighting. Without room for it, the log has a break.
func (l *Log) Note(key Key) {
	if len(key.Name) <= maxName && utf8.ValidString(key.Name) {
		l.put(key, time.Now())
	}
}

// NotePeer records a request with a certificate that holds, unless that is on record as no host's.
func (l *Log) NotePeer(cert *x509.Certificate, issuance *pb.Issuance) {
	if cert == nil || issuance != nil && issuance.GetGrant().GetRole() != pb.Role_ROLE_AGENT {
		return
	}
	name, identity := issuance.GetGrant().GetName(), sha256.Sum256(cert.RawSubjectPublicKeyInfo)
	if issuance == nil { // A replica may not have heard of it yet.
		name = cert.Subject.CommonName
	}
	l.Note(Key{Kind: pb.Kind_KIND_PUPPET, Name: name, Identity: hex.EncodeToString(identity[:]), Issuer: issuance.GetIssuerId()})
}

func (l *Log) put(key Key, at time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch held, ok := l.seen[key]; {
	case !ok && len(l.seen) >= capacity:
		l.since = time.Now()
	case l.seen == nil:
		l.seen = map[Key]time.Time{key: at}
	case at.After(held):
		l.seen[key] = at
	}
}

// Break says that a sighting may have been missed just now.
func (l *Log) Break() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.since = time.Now()
}

// Pulse returns for how long nothing has been missed. It must be called every
// Interval, since a process that stood still, or has only just started, saw nobody.
func (l *Log) Pulse() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	// Only the date shows that a machine was suspended.
	if max(now.Sub(l.pulsed), now.Round(0).Sub(l.pulsed)) > stall {
		l.since = now
	}
	l.pulsed = now
	return now.Sub(l.since)
}

// Flush hands all that was noted before the call to store, in batches, of which the last may be
// empty. What store does not take is kept for the next time.
func (l *Log) Flush(store func(batch []*pb.Sighting, last bool) error) error {
	l.mu.Lock()
	taken := l.seen
	l.seen = nil
	l.mu.Unlock()
	for {
		var keys []Key
		var batch []*pb.Sighting
		for key, at := range taken {
			keys = append(keys, key)
			batch = append(batch, &pb.Sighting{Kind: key.Kind, Name: key.Name, KeyIdentity: key.Identity, IssuerId: key.Issuer, Listed: key.Listed, Age: durationpb.New(time.Since(at))})
			if key.SigningKey != "" {
				batch[len(batch)-1].Signing = &pb.SigningProof{KeyIdentity: key.SigningKey, Holds: key.Holds}
			}
			if len(batch) == MaxBatch {
				break
			}
		}
		if err := store(batch, len(batch) == len(taken)); err != nil {
			for key, at := range taken {
				l.put(key, at)
			}
			return err
		}
		for _, key := range keys {
			delete(taken, key)
		}
		if len(taken) == 0 {
			return nil
		}
	}
}
