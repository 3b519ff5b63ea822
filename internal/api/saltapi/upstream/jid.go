package upstream

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
)

// maxHold is the longest that one call holds back the events of a bus.
const maxHold = 10 * time.Second

// jobTag allows for the process id that a master with unique_jid set adds.
var jobTag = regexp.MustCompile(`^(?:salt/(?:job|run|wheel)/)?(\d{20}(?:_\d{1,10})?)(?:/|$)`)

// JobOf returns the jid of the job that an event's tag belongs to, or "".
func JobOf(tag string) string {
	if match := jobTag.FindStringSubmatch(tag); match != nil {
		return match[1]
	}
	return ""
}

// jidClock is one for the process, so that no reload or other kind of job repeats a jid.
var jidClock struct {
	sync.Mutex
	last int64
}

// NewJID makes a jid as Salt does, from the time, and never the same one twice.
func NewJID() string {
	jidClock.Lock()
	defer jidClock.Unlock()
	jidClock.last = max(jidClock.last+1, time.Now().UnixMicro())
	return strings.Replace(time.UnixMicro(jidClock.last).UTC().Format("20060102150405.000000"), ".", "", 1)
}

// unnamedJobs are the calls under way whose jid, and so whose owner, is not recorded yet.
type unnamedJobs struct {
	mu    sync.Mutex
	calls map[<-chan struct{}]bool
}

func (u *unnamedJobs) add() (named func()) {
	hold, release := context.WithTimeout(context.Background(), maxHold)
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.calls == nil {
		u.calls = map[<-chan struct{}]bool{}
	}
	u.calls[hold.Done()] = true
	return func() {
		release()
		u.mu.Lock()
		defer u.mu.Unlock()
		delete(u.calls, hold.Done())
	}
}

// now returns a channel for each call, which closes once it is named or has taken too long.
func (u *unnamedJobs) now() []<-chan struct{} {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Collect(maps.Keys(u.calls))
}
