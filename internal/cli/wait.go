package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/blocklist"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

const (
	// defaultWait allows for two rounds of a Salt master with the default loop_interval.
	defaultWait     = 150 * time.Second
	awaitRetryPause = time.Second
	// progressEvery is how often new reasons are printed. Most decisions are in force sooner.
	progressEvery = time.Second
	// blockedGrace lets a frontend or a master that is being restarted come back.
	blockedGrace = 6 * time.Second
)

func timeoutFlag() cli.Flag {
	return cmdline.Flag("timeout", fmt.Sprint(defaultWait.Seconds(), "s"), "stop waiting, and fail, after `DURATION`", display.ParseDuration)
}

type waitJSON struct {
	Enforced   bool            `json:"enforced"`
	Frontends  int             `json:"frontends"`
	Stragglers []stragglerJSON `json:"stragglers"`
}

type stragglerJSON struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}

func newStragglerJSON(s *pb.Straggler) stragglerJSON {
	return stragglerJSON{s.GetName(), s.GetReason()}
}

// wait follows a decision until it is in force. It outlasts a restart of the authority.
type wait struct {
	admin   pb.AdminServiceClient
	request *pb.AwaitRequest
	timeout time.Duration
	// note is told of progress.
	note func(format string, args ...any)

	// last is the authority's last reply, and unreachable says why there is no newer one.
	last        *pb.AwaitResponse
	unreachable error
	// blockedSince is when each straggler was first called blocked, by name.
	blockedSince map[string]time.Time
}

// awaitOutcomes waits for those who have to enforce the outcomes of a decision.
// One that admits hosts is not in force where they are blocked.
func awaitOutcomes(c *cli.Context, admin pb.AdminServiceClient, revision uint64, outcomes []*pb.Outcome, admits bool, timeout time.Duration) (*waitJSON, error) {
	var kinds []pb.Kind
	for _, o := range outcomes {
		if rpc.Succeeded(o.GetResult()) {
			kinds = append(kinds, o.GetKind())
		}
	}
	request := &pb.AwaitRequest{Revision: revision, Enforcement: rpc.EnforcementOf(kinds...)}
	w := &wait{admin: admin, request: request, timeout: timeout, note: func(format string, args ...any) { ui.Notef(c, format, args...) }}
	err := w.run(c.Context)
	if err == nil && admits {
		err = w.checkBlocks(outcomes)
	}
	frontends := int(w.last.GetFrontends())
	if err == nil && frontends == 0 {
		ui.Notef(c, "In force at the authority, which has no frontends.")
	} else if err == nil {
		ui.Notef(c, "In force on %s.", ui.Plural(frontends, "frontend"))
	}
	return &waitJSON{Enforced: err == nil, Frontends: frontends, Stragglers: ui.Map(w.last.GetStragglers(), newStragglerJSON)}, err
}

// checkBlocks makes stragglers of the frontends that block an admitted host.
func (w *wait) checkBlocks(outcomes []*pb.Outcome) error {
	errs := []error{errors.New("the decision is recorded, but it is not in force where a host is blocked")}
	for _, s := range blocklist.Against(w.last.GetBlocks(), outcomes...) {
		w.last.Stragglers, errs = append(w.last.Stragglers, s), append(errs, errors.New(display.Text(s.GetReason())))
	}
	if len(w.last.GetStragglers()) == 0 {
		return nil
	}
	return errors.Join(errs...)
}

// awaitSaltFiles waits, in silence, for as much as the stock salt-key has done when it returns.
func awaitSaltFiles(ctx context.Context, admin pb.AdminServiceClient, revision uint64) error {
	request := &pb.AwaitRequest{Revision: revision, Enforcement: pb.Enforcement_ENFORCEMENT_SALT_FILES}
	return (&wait{admin: admin, request: request, timeout: defaultWait, note: func(string, ...any) {}}).run(ctx)
}

type awaitUpdate struct {
	reply *pb.AwaitResponse
	err   error
}

// run succeeds only once the authority reports that no frontend lacks the decision.
func (w *wait) run(ctx context.Context) error {
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, w.timeout)
	defer cancel()
	updates := make(chan awaitUpdate)
	go w.follow(ctx, updates)
	ticks := time.NewTicker(progressEvery)
	defer ticks.Stop()
	for told := map[string]string{}; ; {
		select {
		case update := <-updates:
			if update.err != nil && errkind.Of(update.err) != errkind.Unavailable {
				return fmt.Errorf("the decision is recorded, but the wait for it failed: %w", update.err)
			}
			if w.take(update); update.err == nil && len(w.last.GetStragglers()) == 0 {
				return nil
			}
		case <-ticks.C:
			if w.allBlocked() {
				return w.failure(time.Since(began).Round(time.Second))
			}
			for _, s := range w.last.GetStragglers() {
				if !s.GetBlocked() && told[s.GetName()] != s.GetReason() {
					w.note("Waiting for %s: %s", display.Name(s.GetName()), s.GetReason())
					told[s.GetName()] = s.GetReason()
				}
			}
		case <-ctx.Done():
			return w.failure(time.Since(began).Round(100 * time.Millisecond))
		}
	}
}

// follow passes on what the authority says, and why it stopped, until ctx ends.
func (w *wait) follow(ctx context.Context, updates chan<- awaitUpdate) {
	send := func(reply *pb.AwaitResponse, err error) {
		if ctx.Err() != nil {
			return
		}
		select {
		case updates <- awaitUpdate{reply, err}:
		case <-ctx.Done():
		}
	}
	for ctx.Err() == nil {
		stream, err := w.admin.Await(ctx, w.request)
		for err == nil {
			var reply *pb.AwaitResponse
			if reply, err = stream.Recv(); err == nil {
				send(reply, nil)
			}
		}
		if errors.Is(err, io.EOF) {
			err = errkind.Unavailable.Errorf("the authority stopped reporting")
		}
		send(nil, err)
		flow.Sleep(ctx, awaitRetryPause)
	}
}

func (w *wait) take(update awaitUpdate) {
	since := map[string]time.Time{}
	for _, s := range update.reply.GetStragglers() {
		if earlier, ok := w.blockedSince[s.GetName()]; s.GetBlocked() && ok {
			since[s.GetName()] = earlier
		} else if s.GetBlocked() {
			since[s.GetName()] = time.Now()
			w.note("Waiting briefly for %s, which is away or has a fault.", display.Name(s.GetName()))
		}
	}
	if w.blockedSince, w.unreachable = since, update.err; update.err == nil {
		w.last = update.reply
	}
}

// allBlocked reports whether all that are left have been blocked for a while.
func (w *wait) allBlocked() bool {
	return len(w.blockedSince) > 0 && !slices.ContainsFunc(w.last.GetStragglers(), func(s *pb.Straggler) bool {
		since, blocked := w.blockedSince[s.GetName()]
		return !blocked || time.Since(since) < blockedGrace
	})
}

func (w *wait) failure(after time.Duration) error {
	stragglers := w.last.GetStragglers()
	errs := []error{fmt.Errorf("the decision is recorded, but after %s it is not in force on %d of %s; `fleetpki status` shows when they catch up",
		after, len(stragglers), ui.Plural(int(w.last.GetFrontends()), "frontend"))}
	if w.unreachable != nil || w.last == nil {
		cause := errors.New("the authority has not answered")
		errs[0] = fmt.Errorf("the decision is recorded, but after %s it is not known to be in force: %w", after, cmp.Or(w.unreachable, cause))
	}
	for _, s := range stragglers {
		errs = append(errs, fmt.Errorf("%s: %s", display.Name(s.GetName()), display.Text(s.GetReason())))
	}
	return errors.Join(errs...)
}
