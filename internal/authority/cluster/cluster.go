package cluster

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/feed"
	"github.com/fleetpki/fleetpki/internal/authority/owncert"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

const (
	// Heartbeat is the longest time between two notes of an authority, which counts as dead after peerSilence.
	Heartbeat   = 2 * time.Second
	peerSilence = 5 * Heartbeat
	// notePause lets a burst of reports share one note.
	notePause = 50 * time.Millisecond
)

// Cluster is an authority's view of the others on its database. On an embedded store there are none.
type Cluster struct {
	// Coverage gives what this authority has to tell of how well hosts are seen. It is set before Fetch or Run.
	Coverage func() []*pb.Coverage
	// CRLTTL gives this authority's --crl-ttl, and is set as early.
	CRLTTL func() time.Duration

	name     string
	db       *state.DB
	clock    *commit.Clock
	commit   *commit.Committer
	signer   *signer.Signer
	feed     *feed.Feed
	listener *owncert.Listener
	// peers are the notes of the other authorities that serve.
	peers atomic.Pointer[[]*pb.AuthorityNote]
}

// New returns the view of the authority with a name from NameOf. It knows of no others until Fetch or Run.
func New(name string, m *commit.Committer, s *signer.Signer, f *feed.Feed, l *owncert.Listener) *Cluster {
	c := &Cluster{name: name, db: m.DB, clock: m.Clock, commit: m, signer: s, feed: f, listener: l}
	c.peers.Store(new([]*pb.AuthorityNote))
	return c
}

// Run exchanges notes until ctx ends. It posts one, with this authority's findings, soon after each broadcast on news.
func (c *Cluster) Run(ctx context.Context, news *flow.Signal, findings func() []*pb.HealthFinding) {
	if c.db.Shared() == nil {
		return
	}
	var jobs sync.WaitGroup
	defer jobs.Wait()
	jobs.Go(func() { c.repeat(ctx, "hear from other authorities", c.db.Shared().Noted, c.Fetch) })
	// This signs what an authority left undone when it died. It does not wake
	// on a revocation, since the authority that made one is signing already.
	jobs.Go(func() {
		c.repeat(ctx, "keep the CRLs current", func() <-chan struct{} { return nil }, c.signer.RefreshCRLs)
	})
	c.repeat(ctx, "report to the database", news.Next, func(ctx context.Context) error { return c.postNote(ctx, timestamppb.New(c.clock.Now()), findings()) })
	parting, cancel := context.WithTimeout(context.WithoutCancel(ctx), Heartbeat)
	defer cancel()
	// Without this note, the others learn of the stop from the silence.
	_ = c.postNote(parting, nil, findings())
}

// Fetch reads the notes of the others, and passes what they know of frontends to the feed.
func (c *Cluster) Fetch(ctx context.Context) error {
	if c.db.Shared() == nil {
		return nil
	}
	notes, err := c.db.Shared().Notes(ctx)
	if err != nil {
		return err
	}
	var peers []*pb.AuthorityNote
	var statuses []*pb.FrontendStatus
	for _, stored := range notes {
		note, serving := readNote(stored)
		if serving {
			theirTime := note.GetTime().AsTime().Add(time.Duration(stored.AgeSeconds * float64(time.Second)))
			if skewed := finding.Clock(commit.ClockCheck.Code, note.GetName(), theirTime.Sub(c.clock.Now())); skewed != nil {
				note.Findings = append(note.Findings, skewed)
			}
			peers = append(peers, note)
		}
		for _, status := range note.GetFrontends() {
			status.Connected = status.GetConnected() && serving
			statuses = append(statuses, status)
		}
	}
	c.peers.Store(&peers)
	c.feed.Learn(statuses)
	return nil
}

// readNote returns nil for a note that cannot be read. One without a time was posted at a stop.
func readNote(stored store.Note) (note *pb.AuthorityNote, serving bool) {
	if note = new(pb.AuthorityNote); proto.Unmarshal(stored.Text, note) != nil {
		return nil, false
	}
	return note, note.GetTime() != nil && stored.AgeSeconds < peerSilence.Seconds()
}

// AnyServing reports whether the notes of a database show an authority that is running.
func AnyServing(notes []store.Note) bool {
	return slices.ContainsFunc(notes, func(stored store.Note) bool {
		_, serving := readNote(stored)
		return serving
	})
}

// Notes returns the notes of all authorities that serve, this one's first.
func (c *Cluster) Notes() []*pb.AuthorityNote {
	return append([]*pb.AuthorityNote{c.ownNote()}, *c.peers.Load()...)
}

// repeat calls step whenever wake fires and at least every heartbeat, until ctx
// ends. It logs when step begins to fail, and when it works again.
func (c *Cluster) repeat(ctx context.Context, job string, wake func() <-chan struct{}, step func(context.Context) error) {
	for failing := false; ctx.Err() == nil; time.Sleep(notePause) {
		woken := wake()
		err := step(ctx)
		switch {
		case err != nil && !failing && ctx.Err() == nil:
			c.commit.Log.Error("cannot "+job+", and will keep trying", "error", postgres.Cause(err))
		case err == nil && failing:
			c.commit.Log.Info("can " + job + " again")
		}
		failing = err != nil
		select {
		case <-woken:
		case <-time.After(Heartbeat):
		case <-ctx.Done():
		}
	}
}

func (c *Cluster) postNote(ctx context.Context, servingAt *timestamppb.Timestamp, findings []*pb.HealthFinding) error {
	note := c.ownNote()
	// Keys, policy files and upstreams are each authority's own, so the others cannot check them.
	note.Time, note.Frontends, note.Findings = servingAt, c.feed.Own(), findings
	for _, f := range note.GetFindings() {
		if f.GetSubject() == commit.OwnSubject {
			f.Subject = c.name
		} else {
			f.Cause = fmt.Sprintf("at the authority %s, %s", c.name, f.GetCause())
		}
	}
	text, err := proto.Marshal(note)
	if err != nil {
		return err
	}
	return c.db.Shared().PostNote(ctx, text)
}

var standbyCheck = finding.Check{Code: "database-standby", Level: finding.Fault}

// DatabaseFindings reports a fault of the database's standby.
func (c *Cluster) DatabaseFindings() []*pb.HealthFinding {
	if shared := c.db.Shared(); shared != nil {
		if err := shared.Fault(); err != nil {
			return []*pb.HealthFinding{standbyCheck.Found(commit.OwnSubject, err)}
		}
	}
	return nil
}

var peerAwayCheck = finding.Check{Code: "authority-away", Level: finding.Unknown}

// NameOf returns HOST:DIR, which stays the same over restarts and says where to look.
func NameOf(dir datadir.Dir) string {
	host, _ := os.Hostname() // Without it, the directory is still a name.
	path, _ := filepath.Abs(string(dir))
	return strings.ToValidUTF8(host+":"+cmp.Or(path, string(dir)), "\uFFFD")
}

func (c *Cluster) ownNote() *pb.AuthorityNote {
	return &pb.AuthorityNote{
		Name: cmp.Or(c.name, commit.OwnSubject), SignsFor: c.signer.SignsFor(), ServesUnder: c.listener.ServesUnder(), Coverage: c.Coverage(),
		CrlTtl: durationpb.New(c.CRLTTL()),
	}
}

// liveListeners returns the server certificates by which a client would take someone for an authority.
func (c *Cluster) liveListeners(v *state.View) []*pb.Issuance {
	return slices.DeleteFunc(v.LiveCertificates(pb.Role_ROLE_AUTHORITY, "", c.clock.Now()), func(i *pb.Issuance) bool { return !c.db.Trust().IssuesLeaves(i.GetIssuerId()) })
}

func (c *Cluster) serves(name string) bool {
	return name == c.name || slices.ContainsFunc(*c.peers.Load(), func(note *pb.AuthorityNote) bool { return note.GetName() == name })
}

// Unknown has a finding for each authority of which nobody knows what it can do.
func (c *Cluster) Unknown(v *state.View) (findings []*pb.HealthFinding) {
	if c.db.Shared() == nil {
		return nil
	}
	var away []string
	for _, issuance := range c.liveListeners(v) {
		if name := issuance.GetAuthority(); name != "" && !c.serves(name) {
			away = append(away, name)
		}
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(away))) {
		findings = append(findings, peerAwayCheck.Found(name, errkind.WithFix(
			"start it, or if it is gone for good run `"+display.Shell("fleetpki", "store", "forget", name)+"`",
			"it is stopped or does not reach the database, so nobody knows which keys it has")))
	}
	return findings
}

// Findings returns what the other authorities have found about themselves, and which of them do not say.
func (c *Cluster) Findings(v *state.View) (findings []*pb.HealthFinding) {
	for _, note := range *c.peers.Load() {
		findings = append(findings, note.GetFindings()...)
	}
	return slices.Concat(findings, c.crlTTLFindings(), c.Unknown(v))
}

// Forget revokes the server certificates of an authority that is away.
func (c *Cluster) Forget(ctx context.Context, caller commit.Caller, name string) (changed bool, err error) {
	if err := caller.RequireFullAdmin(); err != nil {
		return false, err
	}
	if c.db.Shared() == nil {
		return false, errkind.Conflict.Errorf("an embedded store has only this authority, so there is none to forget")
	}
	if err := c.Fetch(ctx); err != nil {
		return false, err
	}
	held := func(i *pb.Issuance) bool { return name != "" && i.GetAuthority() == name }
	err = c.signer.ChangeAndRefresh(ctx, caller, func(tx *state.Tx) error {
		if !slices.ContainsFunc(tx.IssuedTo(pb.Role_ROLE_AUTHORITY, ""), held) {
			return errkind.NotFound.Errorf("no authority is called %.300q; give it as `fleetpki doctor` names it", name)
		}
		if c.serves(name) {
			return errkind.Conflict.Errorf("%s still serves; stop it first, and wait %s if it was killed", name, peerSilence)
		}
		for _, issuance := range c.liveListeners(&tx.View) {
			if held(issuance) {
				tx.Revoke(issuance, state.ReasonCessationOfOperation)
			}
		}
		changed = len(tx.Events()) > 0
		return nil
	})
	return changed, err
}
