package presence

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// rollCallTime allows for the 25 seconds that a frontend gives its master's ping, and for the way there and back.
	rollCallTime = 30 * time.Second
	rollCallPoll = 100 * time.Millisecond
	// maxRollCalls bounds the record that every frontend's report reads.
	maxRollCalls = 32
)

// Roll is what the masters have said of some minions.
type Roll struct {
	// aliveOn has the frontend beside a master that each live minion has answered.
	aliveOn map[string]string
	// doubt says why some master has not told.
	doubt error
}

// CheckAbsent fails unless every master that was asked has found the minion silent.
func (r Roll) CheckAbsent(id string) error {
	if frontend := r.aliveOn[id]; frontend != "" {
		return fmt.Errorf("it is alive on the master beside %s; stop the minion first, or have an admin decide", frontend)
	}
	if r.doubt != nil {
		return fmt.Errorf("it may be alive on another master, since %w", r.doubt)
	}
	return nil
}

// CallRoll has every Salt master but the one beside asker ping some minions. Sightings would not
// do: a connected minion may be silent for weeks, and one that has just died was seen a moment ago.
//
// Frontends fetch the call, and bring their answers, with their sightings.
func (p *Presence) CallRoll(ctx context.Context, asker string, ids []string) (Roll, error) {
	call, roll := &pb.RollCall{Id: rand.Text(), Minions: ids}, Roll{aliveOn: map[string]string{}}
	if err := p.db.View(ctx, func(v *state.View) error {
		for _, f := range p.feed.Statuses(v) {
			switch name, report := f.GetName(), f.GetReport(); {
			case name == asker:
			// A restore may have lost the record of its master.
			case report.GetSaltMaster() == nil && v.Master(name) == nil && (report != nil || !slices.Contains(v.ForgottenFrontends(), name)):
			case f.GetConnected():
				call.Frontends = append(call.Frontends, name)
			default:
				roll.doubt = fmt.Errorf("the frontend %s is not connected; start it, or revoke it if it is gone for good", name)
			}
		}
		return nil
	}); err != nil || roll.doubt != nil || len(call.GetFrontends()) == 0 {
		return roll, err
	}
	if err := p.changeRollCalls(ctx, func(open []*pb.RollCall) ([]*pb.RollCall, error) {
		if call.Began = timestamppb.New(p.now()); len(open) >= maxRollCalls {
			return nil, errkind.Exhausted.Errorf("the Salt masters are busy with %d other deletions; try again shortly", len(open))
		}
		return append(open, call), nil
	}); err != nil {
		return roll, err
	}
	answers, err := p.awaitAnswers(ctx, call)
	for _, frontend := range call.GetFrontends() {
		switch answer := answers[frontend]; {
		case answer == nil:
			roll.doubt = fmt.Errorf("the frontend %s has not answered; see with `fleetpki status` that it runs, and upgrade it if it is of an earlier release", frontend)
		case answer.GetFailure() != "":
			roll.doubt = fmt.Errorf("the frontend %s cannot find out: %s", frontend, answer.GetFailure())
		}
		for _, id := range answers[frontend].GetAlive() {
			roll.aliveOn[id] = frontend
		}
	}
	return roll, cmp.Or(err, p.changeRollCalls(context.WithoutCancel(ctx), func(open []*pb.RollCall) ([]*pb.RollCall, error) {
		return slices.DeleteFunc(open, func(c *pb.RollCall) bool { return c.GetId() == call.GetId() }), nil
	}))
}

// awaitAnswers returns those that have come in time, by frontend.
func (p *Presence) awaitAnswers(ctx context.Context, call *pb.RollCall) (answers map[string]*pb.RollAnswer, err error) {
	for deadline := time.Now().Add(rollCallTime); len(answers) < len(call.GetFrontends()) && time.Now().Before(deadline); {
		if !flow.Sleep(ctx, rollCallPoll) {
			return nil, ctx.Err()
		}
		open, err := state.Read(ctx, p.db, (*state.View).RollCalls)
		if err != nil {
			return nil, err
		}
		answers = findRollCall(open, call.GetId()).GetAnswers()
	}
	return answers, nil
}

func findRollCall(open []*pb.RollCall, id string) *pb.RollCall {
	if i := slices.IndexFunc(open, func(c *pb.RollCall) bool { return c.GetId() == id }); i >= 0 {
		return open[i]
	}
	return nil
}

// current leaves out the calls of an authority that was killed meanwhile.
func (p *Presence) current(calls []*pb.RollCall) []*pb.RollCall {
	return slices.DeleteFunc(calls, func(c *pb.RollCall) bool { return p.now().Sub(c.GetBegan().AsTime()).Abs() > 3*rollCallTime })
}

func (p *Presence) changeRollCalls(ctx context.Context, change func([]*pb.RollCall) ([]*pb.RollCall, error)) error {
	_, err := p.db.Change(ctx, commit.Itself.Actor(), func(tx *state.Tx) error {
		open, err := change(p.current(tx.RollCalls()))
		if err == nil {
			tx.PutRollCalls(open)
		}
		return err
	})
	return err
}

func awaits(call *pb.RollCall, frontend string) bool {
	return slices.Contains(call.GetFrontends(), frontend) && call.GetAnswers()[frontend] == nil
}

// takeAnswers stores a frontend's, and returns the calls that it has yet to answer.
func (p *Presence) takeAnswers(ctx context.Context, frontend string, answers []*pb.RollAnswer) (due []*pb.RollCall, err error) {
	if len(answers) > 0 {
		if err := p.changeRollCalls(ctx, func(open []*pb.RollCall) ([]*pb.RollCall, error) {
			for _, answer := range answers {
				if call := findRollCall(open, answer.GetRollCallId()); awaits(call, frontend) {
					if call.Answers == nil {
						call.Answers = map[string]*pb.RollAnswer{}
					}
					alive := slices.DeleteFunc(slices.Clone(call.GetMinions()), func(id string) bool { return !slices.Contains(answer.GetAlive(), id) })
					call.Answers[frontend] = &pb.RollAnswer{Alive: alive, Failure: commit.Clip(answer.GetFailure(), 300)}
				}
			}
			return open, nil
		}); err != nil {
			return nil, err
		}
	}
	open, err := state.Read(ctx, p.db, (*state.View).RollCalls)
	for _, call := range p.current(open) {
		if awaits(call, frontend) {
			due = append(due, &pb.RollCall{Id: call.GetId(), Minions: call.GetMinions()})
		}
	}
	return due, err
}
