package authority

import (
	"context"
	"log/slog"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// logEvent copies an event to the process log. The store's log is the record.
func logEvent(logger *slog.Logger, c Caller, event *pb.Event) {
	var attrs []slog.Attr
	for _, attr := range []slog.Attr{
		slog.String("kind", display.Word(event.GetKind())), slog.String("name", event.GetName()),
		slog.String("by", c.grant.GetName()), slog.String("source", c.source), slog.String("frontend", c.frontend),
		slog.String("detail", event.GetDetail()),
	} {
		if attr.Value.String() != "" {
			attrs = append(attrs, attr)
		}
	}
	logger.LogAttrs(context.Background(), slog.LevelInfo, display.Word(event.GetAction()), attrs...)
}

// refusal describes why a stranger's request was turned down, within fixed bounds.
func refusal(kind pb.Kind, name string, cause error) *pb.Event {
	return &pb.Event{Action: pb.Action_ACTION_REFUSED, Kind: kind, Name: clip(name, 255), Detail: clip(cause.Error(), 600)}
}

// refuse records a refusal for `show`, since agents hide the text of one, and returns its cause.
func (a *Authority) refuse(ctx context.Context, c Caller, kind pb.Kind, name string, cause error) error {
	event := refusal(kind, name, cause)
	if _, err := a.db.Change(ctx, c.actor(), func(tx *state.Tx) (err error) {
		defer errkind.Recover(&err)
		tx.PutRefusal(c.actor(), event)
		return nil
	}); err != nil && ctx.Err() == nil {
		a.strangerLines.Spend(a.log).Error("could not record a refusal", "error", err)
	}
	logEvent(a.strangerLines.Spend(a.log), c, event)
	return cause
}

// clip makes a stranger's text valid UTF-8 of at most limit bytes.
func clip(text string, limit int) string {
	text = strings.ToValidUTF8(text, "?")
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}
