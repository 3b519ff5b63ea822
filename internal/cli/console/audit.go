package console

import (
	"context"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

type auditPage struct {
	*pb.FindEventsResponse
	Query   url.Values
	Actions []string
	// Older is the address at which the search goes on, unless it has ended.
	Older string
}

func (c *Console) audit(ctx context.Context, query url.Values, v *view) (err error) {
	request, page := &pb.FindEventsRequest{Search: strings.TrimSpace(query.Get("q")), Actor: strings.TrimSpace(query.Get("by"))}, auditPage{Query: query}
	for number := range pb.Action_name {
		// Refusals are not in the log, which anyone could then fill.
		if action := pb.Action(number); action != pb.Action_ACTION_UNSPECIFIED && action != pb.Action_ACTION_REFUSED {
			if page.Actions = append(page.Actions, display.Word(action)); query.Get("action") == display.Word(action) {
				request.Action = action
			}
		}
	}
	if slices.Sort(page.Actions); query.Get("action") != "" && request.GetAction() == pb.Action_ACTION_UNSPECIFIED {
		return errkind.Invalid.Errorf("%q is no event; choose one from the list", query.Get("action"))
	}
	if request.Since, err = readDay(query.Get("from"), 0); err != nil {
		return err
	}
	if request.Until, err = readDay(query.Get("to"), 1); err != nil {
		return err
	}
	if at := query.Get("at"); at != "" {
		request.From = &pb.TrailPlace{}
		if _, err := fmt.Sscanf(at, "%d-%d", &request.From.Revision, &request.From.Sent); err != nil {
			return errkind.Invalid.Errorf("%q is no place in the audit trail; search again", at)
		}
	}
	page.FindEventsResponse, err = c.browse.FindEvents(ctx, request)
	if next := page.GetNext(); next != nil {
		page.Older = with(v.Desk.Here, "at", fmt.Sprintf("%d-%d", next.GetRevision(), next.GetSent()))
	}
	v.Title, v.Content = "Audit", page
	return err
}

// readDay returns the start of the day so many after the one in text, or nil without any.
func readDay(text string, later int) (*timestamppb.Timestamp, error) {
	if text == "" {
		return nil, nil
	}
	day, err := time.Parse(time.DateOnly, text)
	if err != nil {
		return nil, errkind.Invalid.Errorf("%q is no date; write one such as 2031-01-31", text)
	}
	return timestamppb.New(day.AddDate(0, 0, later)), nil
}
