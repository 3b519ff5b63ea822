//go:build faults && linux

package faults

import (
	"syscall"
	"time"
)

// fault is one kind of trouble for the mixed run.
type fault struct {
	name   string
	effect effect
	// needsCommits puts it first in its round, while the load still reaches the database.
	needsCommits bool
	begin        func(*site, victims) (end func())
}

// effect is what a fault may do to the load while it lasts, from the mildest to the worst.
type effect int

const (
	carriesOn effect = iota
	stallsUntilTimeout
	stalls
)

// victims are the same for all faults of a round, so that troubles pile up on one server.
type victims struct {
	authority *authority
	frontend  *frontend
}

// parts groups the faults that cannot overlap. chance is how often a round of the long run has one of them.
var parts = []struct {
	chance float64
	faults []fault
}{
	{0.8, databaseFaults},
	{0.6, authorityFaults},
	{0.7, frontendFaults},
	{0.2, []fault{{name: "an authority's disk is full", begin: func(s *site, v victims) func() { return s.fill(v.authority.server) }}}},
	{0.4, []fault{{name: "a frontend's disk is full", begin: func(s *site, v victims) func() { return s.fill(v.frontend.server) }}}},
}

var databaseFaults = []fault{
	{name: "the primary crashes", effect: stalls, begin: func(s *site, _ victims) func() {
		s.primary.Stop()
		return s.primary.Restart
	}},
	{name: "the primary freezes", effect: stalls, begin: func(s *site, _ victims) func() {
		s.primary.Freeze()
		return s.primary.Thaw
	}},
	{name: "the primary crashes, and the standby is promoted", begin: func(s *site, _ victims) func() {
		s.primary.Stop()
		return s.failOver()
	}},
	{name: "the primary freezes, and the standby is promoted", effect: stallsUntilTimeout, begin: func(s *site, _ victims) func() {
		s.primary.Freeze()
		return s.failOver()
	}},
	{name: "the primary is fenced, and the standby is promoted", begin: func(s *site, _ victims) func() {
		s.primary.Fence()
		return s.failOver()
	}},
	{name: "the standby is down", effect: stalls, begin: func(s *site, _ victims) func() {
		s.standby.Stop()
		return s.standby.Restart
	}},
	{name: "commits fail", needsCommits: true, begin: func(s *site, _ victims) func() { return s.failCommits(s.t) }},
	{name: "the standby freezes, and waiting commits lose their connection", effect: stalls, needsCommits: true, begin: func(s *site, _ victims) func() {
		s.standby.Freeze()
		s.interruptCommits("pg_terminate_backend")
		return s.standby.Thaw
	}},
	{name: "the standby is down, waiting commits are cancelled, and the primary is lost", effect: stalls, needsCommits: true, begin: func(s *site, _ victims) func() {
		s.strandCommit(s.t)
		s.interruptCommits("pg_cancel_backend")
		return s.losePrimary
	}},
	// A commit that waits is hidden from readers, but only until the server restarts.
	{name: "the standby is down, the primary restarts, and is then lost", effect: stalls, needsCommits: true, begin: func(s *site, _ victims) func() {
		s.strandCommit(s.t)
		s.primary.Restart()
		time.Sleep(time.Second) // The authorities get the time to find it again.
		return s.losePrimary
	}},
}

var authorityFaults = []fault{
	{name: "an authority is killed", begin: func(s *site, v victims) func() { return s.kill(v.authority.server) }},
	{name: "an authority freezes", effect: stallsUntilTimeout, begin: func(_ *site, v victims) func() { return v.authority.freeze() }},
	{name: "both authorities are killed", effect: stalls, begin: func(s *site, _ victims) func() {
		return s.kill(s.authorities[0].server, s.authorities[1].server)
	}},
}

var frontendFaults = []fault{
	{name: "a frontend is killed", begin: func(s *site, v victims) func() { return s.kill(v.frontend.server) }},
	{name: "a frontend freezes", begin: func(_ *site, v victims) func() { return v.frontend.freeze() }},
	{name: "a frontend is cut off", begin: func(s *site, v victims) func() { return s.cutOff(v.frontend) }},
	// It has then nothing to go by but its own disk.
	{name: "a frontend is cut off, and restarts", begin: func(s *site, v victims) func() {
		mend := s.cutOff(v.frontend)
		s.kill(v.frontend.server)()
		v.frontend.awaitLaunch("the authority is unreachable")
		return func() {
			_ = s.hold(v.frontend) // It need not be ready.
			mend()
		}
	}},
}

func (s *site) kill(servers ...*server) (launch func()) {
	for _, server := range servers {
		server.kill()
	}
	return func() {
		for _, server := range servers {
			server.launch()
		}
		s.launched = append(s.launched, servers...)
	}
}

func (s *server) freeze() (thaw func()) {
	s.signal(syscall.SIGSTOP)
	return func() { s.signal(syscall.SIGCONT) }
}

func (s *site) cutOff(front *frontend) (mend func()) {
	for _, link := range s.links[front] {
		link.cut()
	}
	return func() {
		for _, link := range s.links[front] {
			link.mend()
		}
	}
}

func (s *site) fill(victim *server) (free func()) {
	if disk, mounted := s.disks[victim]; mounted {
		return fillDisk(s.t, disk)
	}
	if victim.hasEnded() {
		return func() {}
	}
	return victim.limitFiles(0)
}
