package saltapi

import (
	"cmp"
	"context"
	"net/http"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/events"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
)

func (x *exchange) streamEvents() error {
	query := x.request.URL.Query()
	viewer, err := x.viewer(cmp.Or(query.Get("token"), query.Get("salt_token"), x.token()))
	if err == nil {
		x.server.hub.ServeSSE(x.writer, x.request, viewer)
	}
	return err
}

func (x *exchange) streamWebSocket() error {
	viewer, err := x.viewer(cmp.Or(x.rest, x.token()))
	if err == nil {
		x.server.hub.ServeWS(x.writer, x.request, viewer, x.origins.allowed)
	}
	return err
}

// viewer returns what keeps a stream open for as long as its token holds, if it does now.
func (x *exchange) viewer(token string) (events.Viewer, error) {
	_, err := x.server.userOf(x.context(), token)
	return func(ctx context.Context) (*pb.Login, acl.Rights, error) {
		u, err := x.server.userOf(ctx, token)
		return u.login, u.rights, err
	}, err
}

func (x *exchange) receiveHook() error {
	decode := func() (lowstate.Value, error) {
		return lowstate.Decode(x.request.Header.Get("Content-Type"), x.body, x.account)
	}
	login := func() (*pb.Login, error) {
		u, err := x.sessionUser()
		return u.login, err
	}
	if err := x.hooks.Receive(x.request, x.rest, x.body, decode, login, x.server.hub, x.upstream); err != nil {
		return err
	}
	return x.reply(http.StatusOK, object{"success": true})
}
