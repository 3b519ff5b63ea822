package authority

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

const (
	// An authority posts a note at least every heartbeat, and counts as dead after peerSilence.
	heartbeat   = 2 * time.Second
	peerSilence = 5 * heartbeat
	// notePause lets a burst of reports share one note.
	notePause = 50 * time.Millisecond
)

// peerNote is what another authority on the same database knows of frontends and of itself.
type peerNote struct {
	*pb.AuthorityNote
	serving bool
	age     time.Duration
}

func readNotes(notes []store.Note) []peerNote {
	var read []peerNote
	for _, note := range notes {
		text := &pb.AuthorityNote{}
		if proto.Unmarshal(note.Text, text) == nil {
			read = append(read, peerNote{text, text.GetTime() != nil && note.AgeSeconds < peerSilence.Seconds(), time.Duration(note.AgeSeconds * float64(time.Second))})
		}
	}
	return read
}

// AnyServing reports whether the notes of a database show an authority that is running.
func AnyServing(notes []store.Note) bool {
	return slices.ContainsFunc(readNotes(notes), func(n peerNote) bool { return n.serving })
}

// CurrentTrust is Trust with all that any authority acknowledged before the call.
func (a *Authority) CurrentTrust(ctx context.Context) (*state.Trust, error) {
	if err := a.db.CatchUp(ctx); err != nil {
		return nil, err
	}
	return a.Trust(), nil
}

// repeat calls step whenever wake fires and at least every heartbeat, until ctx
// ends. It logs when step begins to fail, and when it works again.
func (a *Authority) repeat(ctx context.Context, job string, wake func() <-chan struct{}, step func(context.Context) error) {
	for failing := false; ctx.Err() == nil; time.Sleep(notePause) {
		woken := wake()
		err := step(ctx)
		switch {
		case err != nil && !failing && ctx.Err() == nil:
			a.log.Error("cannot "+job+", and will keep trying", "error", postgres.Cause(err))
		case err == nil && failing:
			a.log.Info("can " + job + " again")
		}
		failing = err != nil
		select {
		case <-woken:
		case <-time.After(heartbeat):
		case <-ctx.Done():
		}
	}
}

func (a *Authority) postNotes(ctx context.Context) {
	a.repeat(ctx, "report to the database", a.frontends.reported.Next, func(ctx context.Context) error { return a.postNote(ctx, timestamppb.New(a.now())) })
	parting, cancel := context.WithTimeout(context.WithoutCancel(ctx), heartbeat)
	defer cancel()
	// Without this note, the others learn of the stop from the silence.
	_ = a.postNote(parting, nil)
}

func (a *Authority) postNote(ctx context.Context, servingAt *timestamppb.Timestamp) error {
	note := a.ownNote()
	// Keys, policy files and upstreams are each authority's own, so the others cannot check them.
	note.Time, note.Frontends, note.Findings = servingAt, a.frontends.own(), append(warningFindings(a.settings().Warnings()), a.parts.findings()...)
	for _, f := range note.GetFindings() {
		if f.GetSubject() == commit.OwnSubject {
			f.Subject = a.name
		} else {
			f.Cause = fmt.Sprintf("at the authority %s, %s", a.name, f.GetCause())
		}
	}
	text, err := proto.Marshal(note)
	if err != nil {
		return err
	}
	return a.db.Shared().PostNote(ctx, text)
}

func (a *Authority) fetchNotes(ctx context.Context) error {
	notes, err := a.db.Shared().Notes(ctx)
	if err == nil {
		a.frontends.learn(a.compareClocks(readNotes(notes)))
	}
	return err
}

func (a *Authority) followNotes(ctx context.Context) {
	a.repeat(ctx, "hear from other authorities", a.db.Shared().Noted, a.fetchNotes)
}

// coverCRLs signs what an authority left undone when it died. It does not wake
// on a revocation, since the authority that made one is signing already.
func (a *Authority) coverCRLs(ctx context.Context) {
	a.repeat(ctx, "keep the CRLs current", func() <-chan struct{} { return nil }, a.signer.RefreshCRLs)
}

// compareClocks adds a finding to the note of each other authority whose clock differs from this one's.
func (a *Authority) compareClocks(notes []peerNote) []peerNote {
	for _, note := range notes {
		if skewed := finding.Clock(commit.ClockCheck.Code, note.GetName(), note.GetTime().AsTime().Add(note.age).Sub(a.now())); skewed != nil && note.serving {
			note.Findings = append(note.Findings, skewed)
		}
	}
	return notes
}

var standbyCheck = finding.Check{Code: "database-standby", Level: finding.Fault}

func (a *Authority) databaseFindings() []*pb.HealthFinding {
	if shared := a.db.Shared(); shared != nil {
		if err := shared.Fault(); err != nil {
			return []*pb.HealthFinding{standbyCheck.Found(commit.OwnSubject, err)}
		}
	}
	return nil
}
