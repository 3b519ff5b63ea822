package console

import (
	"context"
	"net/url"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

type rotationPage struct {
	*pb.CADescription
	Groups []hostGroup
}

// hostGroup is the first of the hosts that hold a step up in one way.
type hostGroup struct {
	// Show is the filter that lists them all.
	Show, Title, Advice string
	*pb.FindHostsResponse
}

const namesPerGroup = 20

func (c *Console) rotation(ctx context.Context, _ url.Values, v *view) error {
	reply, err := c.ca.DescribeCA(ctx, &pb.DescribeCARequest{WithoutHosts: true})
	if err != nil {
		return err
	}
	page := rotationPage{CADescription: reply.GetDescription()}
	switch page.GetStage() {
	case pb.Stage_STAGE_PUBLISHED:
		page.Groups = []hostGroup{
			{Show: "lagging", Title: "Lagging", Advice: "These last said that they lack the new CA or its CRL. Each catches up when `fleetpki renew puppet` next runs there."},
			{Show: "unknown", Title: "Unknown", Advice: "These have never said what they hold. Run `fleetpki renew puppet` on them, or refresh them another way and pass `--allow-unknown`."},
			{Show: "unmoved", Title: "On the new CA", Advice: "These have moved first, or have yet to move back. They hold up only `fleetpki ca rotate abandon`."},
		}
	case pb.Stage_STAGE_ACTIVATED:
		page.Groups = []hostGroup{{Show: "unmoved", Title: "Yet to move", Advice: "These are not known to have a certificate of the new CA. Each moves when `fleetpki renew puppet` next runs there."}}
	default:
	}
	for i := range page.Groups {
		group, request := &page.Groups[i], &pb.FindHostsRequest{PageSize: namesPerGroup}
		if err := v.Fleet.filters()[0].choose(url.Values{"show": {group.Show}}, request); err != nil {
			return err
		}
		if group.FindHostsResponse, err = c.browse.FindHosts(ctx, request); err != nil {
			return err
		}
		v.Edition = "" // What hosts hold is not in the log, so the page keeps fetching itself.
	}
	v.Title, v.Content = "Rotation", page
	return nil
}

// Members are the authorities, frontends and admins that would hold up the end of the CA that does not sign.
func (p rotationPage) Members() []*pb.Dependents {
	if p.GetStage() == pb.Stage_STAGE_ACTIVATED {
		return p.GetDependents()
	}
	return nil
}
