package block

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/link/blocklist"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

const (
	// poll is the time between looks at the list, each of which reads one small directory.
	// A command that changes the list asks for Statuses next, which brings the next look forward.
	poll     = time.Second
	maxNamed = 5
)

var (
	blockedCheck = finding.Check{
		Code: "host-blocked", Level: finding.Fault,
		Fix: "run `fleetpki revoke NAME`, which ends the block; if that is done or not wanted, run `fleetpki unblock NAME` on that machine",
	}
	listCheck = finding.Check{Code: "block-list", Level: finding.Fault, Fix: "see that the frontend's user may read and remove that file; if it is damaged, remove it and block the host again"}
)

// SaltMirror is the part of a Salt mirror that enforces blocks.
type SaltMirror interface {
	// Recheck has the keys of these ids looked at again. Refiled reports whether the files
	// of one have followed, and Rechecked whether all that came of that is in force.
	Recheck(ids []string)
	Refiled(id string) bool
	Rechecked() bool
}

// Blocks is safe for concurrent use, once the exported fields are set.
type Blocks struct {
	// Cut ends the connections that no longer pass. It is nil unless agents reach a compiler through the frontend.
	Cut func(context.Context)
	// Mirrors means that agents reach a compiler past the frontend.
	Mirrors bool
	// Salt is nil without a master, and Scope says which minions are that master's.
	Salt  SaltMirror
	Scope idlist.Scope

	env      worker.Env
	replica  *replica.Replica
	problems *worker.Board
	look     chan struct{}
	// names are refused. Of those, the connections of applied have been cut, and their Salt keys queued.
	names, applied atomic.Pointer[[]string]
	// reported are the applied names, and those whose block has ended while the Salt master's key files may still keep them out.
	reported atomic.Pointer[[]string]

	mu sync.Mutex
	// withdrawn has the blocked names that an admin has decided on since the last round.
	withdrawn []string
}

// Open reads the list, so that no request is served without it.
func Open(env worker.Env, local *replica.Replica) (*Blocks, error) {
	b := &Blocks{env: env, replica: local, look: make(chan struct{}, 1), problems: env.NewBoard(pb.ProblemKind_PROBLEM_KIND_BLOCK)}
	names, err := b.read()
	if err != nil {
		return nil, errkind.WithFix(listCheck.Fix, "%w", err)
	}
	b.names.Store(&names)
	b.applied.Store(&names)
	b.reported.Store(&names)
	b.report(names)
	return b, nil
}

func (b *Blocks) read() ([]string, error) {
	names, err := blocklist.Names(datadir.Dir(b.env.Dir))
	if err != nil {
		return nil, fmt.Errorf("cannot read which hosts are blocked: %w", err)
	}
	return names, nil
}

func sameMachine(one, other string) bool { return netaddr.FoldCase(one) == netaddr.FoldCase(other) }

// Check fails for the certname of a blocked host.
func (b *Blocks) Check(certname string) error {
	if slices.ContainsFunc(*b.names.Load(), func(name string) bool { return sameMachine(name, certname) }) {
		return rpc.Blocked.Wrap(errkind.Forbidden.Errorf("%q is blocked on this server; ask its admin", certname))
	}
	return nil
}

// HasMinion reports whether a Salt id is blocked. Letter case matters, since ids that differ only in that may be two machines.
func (b *Blocks) HasMinion(id string) bool { return slices.Contains(*b.names.Load(), id) }

// AwaitsCutOff reports whether a block may be waiting for the Salt master's next session key.
func (b *Blocks) AwaitsCutOff() bool { return len(*b.names.Load()) > 0 && !b.Salt.Rechecked() }

// holdings returns what would let a blocked host in.
func holdings(v *state.View, name string) (certified, accepted bool) {
	for _, certname := range v.CertnameSpellings(name) {
		// A host whose certificate has ended may yet renew it.
		certified = certified || state.HostState(v.Host(certname)) == pb.State_STATE_SIGNED || len(v.LiveCertificates(pb.Role_ROLE_AGENT, certname, time.Now())) > 0
	}
	return certified, state.AcceptedKey(v.Minion(name)) != nil
}

// Ready is always true, since Open has read the list.
func (*Blocks) Ready() bool { return true }

// Amend tells the authority of the blocks, which hold nowhere else.
func (b *Blocks) Amend(report *pb.Report) {
	report.Problems = append(b.problems.List(), report.GetProblems()...)
	report.Blocked = blocklist.Reported(union(*b.names.Load(), *b.reported.Load()))
}

// Observe notes an admin's revocation or clean of a blocked name.
func (b *Blocks) Observe(update replica.Update) {
	names := *b.names.Load()
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, change := range update.Changes {
		if !replica.ByPerson(change) {
			continue
		}
		for _, event := range change.GetEvents() {
			if event.GetAction() != pb.Action_ACTION_REVOKED && event.GetAction() != pb.Action_ACTION_CLEANED {
				continue
			}
			for _, name := range names {
				if sameMachine(name, event.GetName()) && !slices.Contains(b.withdrawn, name) {
					b.withdrawn = append(b.withdrawn, name)
					flow.Wake(b.look)
				}
			}
		}
	}
}

// Run follows the list until ctx ends. While that cannot be read, the blocks stay as they were.
func (b *Blocks) Run(ctx context.Context) error {
	for {
		select {
		case <-b.look:
		case <-time.After(poll):
		case <-ctx.Done():
			return nil
		}
		err := b.endWithdrawn(ctx)
		names, readErr := b.read()
		if readErr == nil {
			b.apply(ctx, names)
		}
		b.updateReported()
		b.problems.Set(listCheck, cmp.Or(readErr, err))
	}
}

// endWithdrawn keeps the names that it fails on for the next round.
func (b *Blocks) endWithdrawn(ctx context.Context) (failure error) {
	b.mu.Lock()
	names := b.withdrawn
	b.withdrawn = nil
	b.mu.Unlock()
	for _, name := range names {
		var certified, accepted bool
		err := b.replica.View(ctx, func(v *state.View) error {
			certified, accepted = holdings(v, name)
			return nil
		})
		if err == nil && !certified && !accepted {
			err = blocklist.Remove(datadir.Dir(b.env.Dir), name)
		}
		if err != nil {
			failure = fmt.Errorf("cannot end the block of %q: %w", name, err)
			b.mu.Lock()
			b.withdrawn = append(b.withdrawn, name)
			b.mu.Unlock()
		}
	}
	return failure
}

func (b *Blocks) apply(ctx context.Context, names []string) {
	old := *b.applied.Load()
	if slices.Equal(old, names) {
		return
	}
	b.names.Store(&names)
	if b.Cut != nil {
		b.Cut(ctx)
	}
	if b.Salt != nil {
		b.Salt.Recheck(slices.Concat(old, names))
	}
	b.applied.Store(&names)
	b.env.Logger.Warn("the blocked hosts have changed", "blocked", names)
}

// updateReported keeps `unblock` and `accept --wait` from succeeding before a minion's key is back in its place.
func (b *Blocks) updateReported() {
	old := *b.reported.Load()
	unfiled := slices.DeleteFunc(slices.Clone(old), func(name string) bool { return b.Salt == nil || b.Salt.Refiled(name) })
	if names := union(*b.applied.Load(), unfiled); !slices.Equal(old, names) {
		b.reported.Store(&names)
		b.report(names)
	}
}

func union(one, other []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(one, other))))
}

func (b *Blocks) report(names []string) {
	if len(names) == 0 {
		b.problems.Set(blockedCheck, nil)
		return
	}
	shown := display.Few(names, maxNamed, len(names))
	b.problems.Set(blockedCheck, fmt.Errorf("these hosts are blocked there, which shuts them out of no other place: %s", strings.Join(shown, ", ")))
}

// Statuses says how far each block is in force. The report is the frontend's present one.
func (b *Blocks) Statuses(ctx context.Context, report *pb.Report) (statuses []*pb.BlockStatus) {
	flow.Wake(b.look)
	// A name is among these only once Rechecked has come to depend on it.
	for _, name := range *b.reported.Load() {
		if !slices.Contains(*b.applied.Load(), name) {
			statuses = append(statuses, &pb.BlockStatus{Name: name, Known: true, Salt: pb.Reach_REACH_PENDING})
			continue
		}
		_ = b.replica.View(ctx, func(v *state.View) error { // Without a replica, nothing is known to be in force.
			statuses = append(statuses, b.status(v, name, report))
			return nil
		})
	}
	return statuses
}

func (b *Blocks) status(v *state.View, name string, report *pb.Report) *pb.BlockStatus {
	certified, accepted := holdings(v, name)
	status := &pb.BlockStatus{Name: name, Known: certified || accepted}
	switch {
	case certified && b.Cut != nil:
		status.Puppet = pb.Reach_REACH_IN_FORCE
	case certified && b.Mirrors:
		status.Puppet = pb.Reach_REACH_BEYOND
	}
	served := func(id string) bool { return b.Scope.Has(id) && state.AcceptedKey(v.Minion(id)) != nil }
	switch {
	case report.SaltRevision == nil:
		return status
	// A minion whose key has just gone gets jobs until the session key changes, too. A master
	// that was left out of the settings, or may not be using its key files, has enforced no revision.
	case b.Salt != nil && !b.Salt.Rechecked(), served(name) && report.GetSaltRevision() == 0:
		status.Salt = pb.Reach_REACH_PENDING
	case served(name):
		status.Salt = pb.Reach_REACH_IN_FORCE
	}
	if !accepted {
		status.OtherIds = slices.DeleteFunc(v.MinionSpellings(name), func(id string) bool { return !served(id) || b.HasMinion(id) })
	}
	return status
}
