//go:build faults && linux

package faults

import (
	"fmt"
	"maps"
	"math/big"
	"slices"
	"strings"
	"sync"
)

// The states that `list` prints, and that of a name that it does not.
const (
	absent   = "absent"
	signed   = "signed"
	revoked  = "revoked"
	pending  = "pending"
	accepted = "accepted"
	rejected = "rejected"
)

// The changes that are counted.
const (
	directEnrolment   = "enrolments at the authority"
	frontendEnrolment = "enrolments through a frontend"
	revocation        = "revocations"
	cleaning          = "cleans"
	saltOffer         = "Salt offers"
	saltAccept        = "Salt accepts"
)

var everyChange = []string{directEnrolment, frontendEnrolment, revocation, cleaning, saltOffer, saltAccept}

// record is what may be true of one name.
type record struct {
	// states holds the last one that was acknowledged, and each that was asked for since.
	states []string
	// serial is that of the certificate first served, in hex.
	serial string
	// saltKey is empty for a Puppet host.
	saltKey string
}

// ledger is kept outside the servers, so that no fault reaches it. No change is
// ever retried, since a retry would hide the loss of the first.
type ledger struct {
	mu           sync.Mutex
	records      map[string]record
	acknowledged map[string]int
	failed       int
	newestCRL    map[*server]*big.Int
}

func newLedger() *ledger {
	return &ledger{records: map[string]record{}, acknowledged: map[string]int{}, newestCRL: map[*server]*big.Int{}}
}

func (l *ledger) newName() (name string, number int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	number = len(l.records)
	name = fmt.Sprintf("n%d.fleet.test", number)
	l.records[name] = record{states: []string{absent}}
	return name, number
}

func (l *ledger) edit(name string, change func(*record)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := l.records[name]
	change(&r)
	l.records[name] = r
}

// attempt asks for a change of state. If that fails, either state is right.
func (l *ledger) attempt(change, name, state string, ask func() error) error {
	l.edit(name, func(r *record) { r.states = append(r.states, state) })
	if err := ask(); err != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.failed++
		return err
	}
	l.acknowledge(change, name, state)
	return nil
}

func (l *ledger) acknowledge(change, name, state string) {
	l.edit(name, func(r *record) {
		r.states = []string{state}
		l.acknowledged[change]++
	})
}

func (l *ledger) serial(name string) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.records[name].serial
}

func (l *ledger) snapshot() map[string]record {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.records)
}

func (l *ledger) counts() (acknowledged map[string]int, failed int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.acknowledged), l.failed
}

func (l *ledger) String() string {
	acknowledged, failed := l.counts()
	var parts []string
	for _, change := range slices.Sorted(maps.Keys(acknowledged)) {
		parts = append(parts, fmt.Sprint(acknowledged[change], " ", change))
	}
	return fmt.Sprintf("acknowledged %s; %d calls failed", strings.Join(parts, ", "), failed)
}

// sawCRL notes the number of a CRL that s served, and returns the highest so far.
func (l *ledger) sawCRL(s *server, number *big.Int) *big.Int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if newest := l.newestCRL[s]; newest == nil || number.Cmp(newest) > 0 {
		l.newestCRL[s] = number
	}
	return l.newestCRL[s]
}
