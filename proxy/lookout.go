package proxy

import (
	"context"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/sighting"
	"github.com/fleetpki/fleetpki/proxy/internal/salt/bus"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// partingTime is how long a frontend that stops tries to hand in its last sightings.
const partingTime = 500 * time.Millisecond

// lookout tells the authority which hosts this frontend has seen, and whether it could have missed any.
type lookout struct {
	env worker.Env
	log *sighting.Log
	// mirrors means that agents reach the compiler without passing the frontend.
	mirrors   bool
	abandoned *abandoned
	// master is nil without one.
	master    *bus.Watcher
	rollCalls rollCalls
	// hearTime is told the authority's time.
	hearTime func(time.Time)
	// answered is the time in the authority's last reply.
	answered *timestamppb.Timestamp
}

// run reports until ctx ends. During an outage the sightings wait, and the link says what is wrong.
func (l *lookout) run(ctx context.Context) error {
	var pulse sync.WaitGroup
	defer pulse.Wait()
	defer l.rollCalls.pings.Wait()
	pulse.Go(func() {
		for flow.Sleep(ctx, sighting.Interval) {
			l.log.Pulse()
		}
	})
	for again := true; again; again = flow.Sleep(ctx, sighting.Interval) {
		_ = l.report(ctx, l.lookouts())
	}
	parting, cancel := context.WithTimeout(context.WithoutCancel(ctx), partingTime)
	defer cancel()
	const stopped = "nobody is watching, since it has stopped; start it again"
	_ = l.report(parting, []*pb.Lookout{{Kind: pb.Kind_KIND_PUPPET, Blind: stopped}, {Kind: pb.Kind_KIND_SALT, Blind: stopped}})
	return nil
}

// report sends the lookouts with the last batch, since they vouch for all that was seen before them.
func (l *lookout) report(ctx context.Context, lookouts []*pb.Lookout) error {
	after, began := l.answered, time.Now()
	return l.log.Flush(func(batch []*pb.Sighting, last bool) error {
		request := &pb.ReportSightingsRequest{Sightings: batch, After: after, Answers: l.rollCalls.ready()}
		if last {
			request.Lookouts = lookouts
			for _, lookout := range lookouts {
				lookout.Lag = durationpb.New(lookout.GetLag().AsDuration() + time.Since(began))
			}
		}
		limited, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		reply, err := l.env.Authority.ReportSightings(limited, request)
		if err == nil {
			l.rollCalls.take(ctx, reply.GetRollCalls())
			l.answered = reply.GetTime()
			l.hearTime(l.answered.AsTime())
		}
		return err
	})
}

func (l *lookout) lookouts() []*pb.Lookout {
	const leftOut = "a master was left out of its settings; `fleetpki status` says more"
	unbroken := durationpb.New(l.log.Pulse())
	puppet := &pb.Lookout{Kind: pb.Kind_KIND_PUPPET, Unbroken: unbroken}
	switch {
	case l.mirrors:
		puppet = &pb.Lookout{Kind: pb.Kind_KIND_PUPPET, Blind: "the compiler is in mirror mode, so agents reach it unseen; front mode sees them"}
	case l.abandoned.puppet != nil:
		puppet = &pb.Lookout{Kind: pb.Kind_KIND_PUPPET, Blind: leftOut}
	}
	salt := &pb.Lookout{Kind: pb.Kind_KIND_SALT, Unbroken: unbroken, Vacant: true}
	switch {
	case l.master != nil:
		if salt = l.master.Lookout(); salt.GetUnbroken().AsDuration() > unbroken.AsDuration() {
			salt.Unbroken = unbroken
		}
	case l.abandoned.salt != nil:
		salt = &pb.Lookout{Kind: pb.Kind_KIND_SALT, Blind: leftOut}
	}
	return []*pb.Lookout{puppet, salt}
}
