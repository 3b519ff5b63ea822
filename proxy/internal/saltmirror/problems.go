package saltmirror

import (
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"
)

// maxDrift is how many local changes a report tells of. The log has them all.
const maxDrift = 5

// topic is something that can stay wrong for a while.
type topic int

const (
	noCutoff topic = iota
	keyFiles
	rotation
	offers
	topics
)

// problems is what an operator should look at. Each is logged when it begins, and not again.
type problems struct {
	logger   *slog.Logger
	onChange func()

	mu       sync.Mutex
	standing [topics]string
	drift    []string
	fading   *time.Timer
}

// set records what is wrong with a topic, or with nil that nothing is.
func (p *problems) set(t topic, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// The first cause stays, since retries word theirs differently.
	if (err == nil) == (p.standing[t] == "") {
		return
	}
	if err == nil {
		p.logger.Info("a problem with the Salt master is over", "problem", p.standing[t])
		p.standing[t] = ""
	} else {
		p.logger.Warn("there is a problem with the Salt master", "problem", err)
		p.standing[t] = err.Error()
	}
	p.onChange()
}

// drifted records a local change that was undone. All are forgotten once there has been none for fade.
func (p *problems) drifted(id, what string, fade time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.fading != nil {
		p.fading.Stop()
	}
	p.fading = time.AfterFunc(fade, p.forgetDrift)
	text := fmt.Sprintf("drift on the Salt master: the key of %q %s; decide with fleetpki instead of salt-key, and turn auto_accept and autosign off", id, what)
	if slices.Contains(p.drift, text) {
		return
	}
	p.logger.Warn("undid a local change to Salt's keys", "problem", text)
	p.drift = append(p.drift[max(0, len(p.drift)+1-maxDrift):], text)
	p.onChange()
}

func (p *problems) forgetDrift() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.drift = nil
	p.onChange()
}

func (p *problems) list() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.DeleteFunc(slices.Concat(p.standing[:], p.drift), func(text string) bool { return text == "" })
}
