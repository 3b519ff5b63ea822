package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/cmdline"
	"github.com/fleetpki/fleetpki/internal/display"
	"github.com/fleetpki/fleetpki/internal/errkind"
)

const awaitRetryPause = time.Second

type waitJSON struct {
	Enforced   bool            `json:"enforced"`
	Frontends  int             `json:"frontends"`
	Stragglers []stragglerJSON `json:"stragglers"`
}

type stragglerJSON struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}

// await returns once every frontend has enforced a revision, or --timeout has
// passed. It outlasts a restart of the authority.
func await(c *cli.Context, admin pb.AdminServiceClient, revision uint64) (*waitJSON, error) {
	timeout := cmdline.Value[time.Duration](c, "timeout")
	ctx, cancel := context.WithTimeout(c.Context, timeout)
	defer cancel()
	progress := &waitJSON{Stragglers: []stragglerJSON{}}
	for {
		err := progress.follow(ctx, c, admin, revision)
		if err == nil {
			return progress, nil
		}
		if errkind.Of(err) != errkind.Unavailable {
			return progress, fmt.Errorf("the decision stands, but the wait for it failed: %w", err)
		}
		select {
		case <-time.After(awaitRetryPause):
		case <-ctx.Done():
			return progress, progress.timedOut(timeout, err)
		}
	}
}

// follow succeeds only on the authority's word that no frontend is left.
func (w *waitJSON) follow(ctx context.Context, c *cli.Context, admin pb.AdminServiceClient, revision uint64) error {
	stream, err := admin.Await(ctx, &pb.AwaitRequest{Revision: revision})
	if err != nil {
		return err
	}
	for !w.Enforced {
		update, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return errkind.Unavailable.Errorf("the authority stopped reporting")
		}
		if err != nil {
			return err
		}
		stragglers := convert(update.GetStragglers(), func(s *pb.Straggler) stragglerJSON { return stragglerJSON{s.GetName(), s.GetReason()} })
		for _, s := range stragglers {
			if !slices.Contains(w.Stragglers, s) {
				notef(c, "Waiting for %s: %s", display.Name(s.Name), s.Reason)
			}
		}
		*w = waitJSON{Enforced: len(stragglers) == 0, Frontends: int(update.GetFrontends()), Stragglers: stragglers}
	}
	if w.Frontends == 0 {
		notef(c, "In force at the authority, which has no frontends.")
	} else {
		notef(c, "In force on %s.", plural(w.Frontends, "frontend"))
	}
	return nil
}

func (w *waitJSON) timedOut(timeout time.Duration, cause error) error {
	if len(w.Stragglers) == 0 {
		return fmt.Errorf("the decision stands, but after %s it is not known to be in force: %w", timeout, cause)
	}
	errs := []error{fmt.Errorf("the decision stands, but after %s it is not in force on %d of %s; `fleetpki status` shows when they catch up",
		timeout, len(w.Stragglers), plural(w.Frontends, "frontend"))}
	for _, s := range w.Stragglers {
		errs = append(errs, fmt.Errorf("%s: %s", display.Name(s.Name), display.Text(s.Reason)))
	}
	return errors.Join(errs...)
}
