package commit

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
)

// OwnSubject is the subject of an authority's findings about itself.
const OwnSubject = "authority"

// Committer makes the changes of one authority. It is safe for concurrent use.
type Committer struct {
	DB    *state.DB
	Log   *slog.Logger
	Clock *Clock
	Disk  *Disk
	// OnCommitted, if set, is told how long each change took. It must not block.
	OnCommitted func(time.Duration)

	quota flow.LogQuota
}

// Change commits fn in the caller's name and returns the revision, unless the clock
// is not believed or the caller was revoked while the call was under way.
func (m *Committer) Change(ctx context.Context, c Caller, fn func(*state.Tx) error) (uint64, error) {
	if m.OnCommitted != nil {
		defer func(start time.Time) { m.OnCommitted(time.Since(start)) }(time.Now())
	}
	var events []*pb.Event
	revision, err := m.DB.Change(ctx, c.Actor(), func(tx *state.Tx) (err error) {
		// This runs on the store's goroutine, where a panic would end the process.
		defer errkind.Recover(&err)
		lead, err := m.Clock.judge()
		if err != nil {
			return err
		}
		tx.SetLead(lead)
		if shown := c.Peer.Issuance; shown != nil && tx.Issuance(shown.GetIssuerId(), shown.GetSerial()).GetRevocation() != nil {
			return errkind.Unauthenticated.Errorf("the certificate of %q has just been revoked", c.Grant.GetName())
		}
		err = fn(tx)
		events = tx.Events()
		return err
	})
	if err == nil {
		for _, event := range events {
			LogEvent(m.Log, c, event)
		}
	}
	return revision, m.Disk.NoteWrite(err)
}

// Refuse records a refusal for `show`, since agents hide the text of one, and returns its cause.
func (m *Committer) Refuse(ctx context.Context, c Caller, kind pb.Kind, name string, cause error) error {
	event := Refusal(kind, name, cause)
	if _, err := m.DB.Change(ctx, c.Actor(), func(tx *state.Tx) (err error) {
		defer errkind.Recover(&err)
		tx.PutRefusal(c.Actor(), event)
		return nil
	}); err != nil && ctx.Err() == nil {
		m.QuotaLog().Error("could not record a refusal", "error", err)
	}
	LogEvent(m.QuotaLog(), c, event)
	return cause
}

// NoteConflict is Refuse for an error that is a Conflict, and else only returns it.
// The request that a waiting agent repeats on every attempt is no news.
func (m *Committer) NoteConflict(ctx context.Context, c Caller, kind pb.Kind, name string, err error) error {
	if errkind.Of(err) != errkind.Conflict || errkind.CodeOf(err) == rpc.Repeat {
		return err
	}
	return m.Refuse(ctx, c, kind, name, err)
}

// QuotaLog returns the log for one line that an unauthenticated client caused.
// Such lines share a quota, so that nobody can fill the disk with them.
func (m *Committer) QuotaLog() *slog.Logger { return m.quota.Spend(m.Log) }

// LogEvent copies an event to the process log. The store's log is the record.
func LogEvent(logger *slog.Logger, c Caller, event *pb.Event) {
	var attrs []slog.Attr
	for _, attr := range []slog.Attr{
		slog.String("kind", display.Word(event.GetKind())), slog.String("name", event.GetName()),
		slog.String("by", c.Grant.GetName()), slog.String("source", c.Source), slog.String("frontend", c.Frontend),
		slog.String("detail", event.GetDetail()),
	} {
		if attr.Value.String() != "" {
			attrs = append(attrs, attr)
		}
	}
	logger.LogAttrs(context.Background(), slog.LevelInfo, display.Word(event.GetAction()), attrs...)
}

// Refusal describes why the request of an unauthenticated client was turned down, within fixed bounds.
func Refusal(kind pb.Kind, name string, cause error) *pb.Event {
	return &pb.Event{Action: pb.Action_ACTION_REFUSED, Kind: kind, Name: Clip(name, 255), Detail: Clip(cause.Error(), 600)}
}

// Clip makes untrusted text valid UTF-8 of at most limit bytes.
func Clip(text string, limit int) string {
	text = strings.ToValidUTF8(text, "?")
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}

// Caller is whoever calls a use case. The zero Caller is anyone.
type Caller struct {
	// Peer holds the certificate that the caller showed, and Grant what that allows.
	Peer  state.Peer
	Grant *pb.Grant
	// Source is the caller's address, and Frontend names the frontend that passed the call on.
	Source   string
	Frontend string
	// user marks a salt-api login, which has an admin's grant once its ACL has allowed the call.
	user bool
	// noReinstating is set by WithoutReinstating.
	noReinstating bool
}

// Itself is the caller of what the authority does of its own accord.
var Itself = Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_AUTHORITY}}

// Anyone returns a caller that has proved nothing.
func Anyone(source string) Caller { return Caller{Source: source} }

// User returns the caller for a call that a salt-api user's ACL has allowed.
func User(login *pb.Login, source string) Caller {
	return Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: Clip(login.GetName(), 255)}, Source: source, user: true}
}

// CallerOf returns the caller that a peer is by the record of its certificate.
func CallerOf(peer state.Peer, source string) Caller {
	c := Caller{Peer: peer, Source: source}
	if !peer.Issuance.GetListener() {
		c.Grant = peer.Issuance.GetGrant()
	}
	return c
}

// Role returns what the caller is.
func (c Caller) Role() pb.Role { return c.Grant.GetRole() }

// Forwarding returns the anonymous caller at source that this frontend speaks for.
func (c Caller) Forwarding(source string) Caller {
	return Caller{Source: Clip(source, 64), Frontend: c.Grant.GetName()}
}

// Actor is the caller as the audit trail names it.
func (c Caller) Actor() *pb.Actor {
	actor := &pb.Actor{Role: c.Role(), Name: c.Grant.GetName(), Source: c.Source, Frontend: c.Frontend}
	if c.user {
		actor.Role = pb.Role_ROLE_USER
	}
	return actor
}

// Require fails unless the caller has one of the roles.
func (c Caller) Require(roles ...pb.Role) error {
	if slices.Contains(roles, c.Role()) {
		return nil
	}
	return errkind.Forbidden.Errorf("this needs the %s role; get a token for it with `fleetpki token create`", datadir.RoleName(roles[0]))
}

// RequireReader fails unless the caller is an admin or a viewer.
func (c Caller) RequireReader() error { return c.Require(pb.Role_ROLE_ADMIN, pb.Role_ROLE_VIEWER) }

// Limited reports whether the caller may act only on names that match its patterns.
func (c Caller) Limited() bool { return len(c.Grant.GetPatterns()) > 0 }

// RequireFullAdmin fails unless the caller is an admin without limits.
func (c Caller) RequireFullAdmin() error {
	return cmp.Or(c.Require(pb.Role_ROLE_ADMIN), c.RequireFullReader())
}

// RequireFullReader fails unless the caller is an admin or a viewer without limits.
func (c Caller) RequireFullReader() error {
	if c.Limited() {
		return errkind.Forbidden.Errorf("the %s %s is limited to some hosts; ask an admin without limits to do this", datadir.RoleName(c.Role()), c.Grant.GetName())
	}
	return c.RequireReader()
}

// Covers reports whether a name is within the caller's limits.
func (c Caller) Covers(name string) bool {
	return !c.Limited() || glob.MatchAny(c.Grant.GetPatterns(), name)
}

// RequireNames fails unless the caller covers all the names.
func (c Caller) RequireNames(names ...string) error {
	for _, name := range names {
		if !c.Covers(name) {
			return errkind.Forbidden.Errorf("%q is outside the patterns %q of the admin %s; ask an admin who covers it", name, c.Grant.GetPatterns(), c.Grant.GetName())
		}
	}
	return nil
}

// WithoutReinstating returns a caller that may not undo the revocation of a Salt key: it can
// neither accept that key again, nor replace or delete it. That is for a salt-api user
// who could not have made the revocation.
func (c Caller) WithoutReinstating() Caller {
	c.noReinstating = true
	return c
}

// MayReinstate is false for a caller from WithoutReinstating.
func (c Caller) MayReinstate() bool { return !c.noReinstating }
