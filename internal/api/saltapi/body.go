package saltapi

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/budget"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

const (
	// maxBody is for the routes that take calls or a hook, and maxShortBody for the rest.
	maxBody      = 1 << 20
	maxShortBody = 64 << 10
	bodyTimeout  = time.Minute

	// Requests with a session have memory of their own, which those without cannot use up.
	sessionMemory   = 20 << 20
	anonymousMemory = 20 << 20
	// addressMemory is the part of anonymousMemory that one address can hold.
	addressMemory = 16 << 20
)

// openAccount chooses who pays for the request's memory.
func (x *exchange) openAccount() *budget.Account {
	if x.request.ContentLength != 0 {
		if u, err := x.sessionUser(); err == nil {
			return x.server.sessionPool.Open(u.login.GetEauth() + ":" + u.login.GetName())
		}
	}
	return x.server.anonymousPool.Open(netaddr.Network(x.source()))
}

// readBody reads a body of at most limit bytes, once there is memory for it.
func (x *exchange) readBody(limit int64) error {
	tooLarge := statusErrorf(http.StatusRequestEntityTooLarge, "the body is larger than %d bytes; send less at a time", limit)
	size := x.request.ContentLength
	if size > limit {
		return tooLarge
	}
	var body bytes.Buffer
	from := http.MaxBytesReader(x.writer, x.request.Body, limit)
	if size < 0 {
		// A body in chunks has no stated size. Unless it ends at once, it is taken to be the largest.
		if size, _ = io.CopyN(&body, from, bytes.MinRead); size == bytes.MinRead {
			size = limit
		}
	}
	if err := x.account.Await(x.context(), int(size)*lowstate.ByteCost); err != nil {
		return err
	}
	body.Grow(int(size) + bytes.MinRead)
	_, err := body.ReadFrom(from)
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		return tooLarge
	} else if err != nil {
		return errkind.Invalid.Errorf("the body did not arrive whole: %w", err)
	}
	x.body = body.Bytes()
	if spare := int(size) - len(x.body); spare > 0 {
		x.body = bytes.Clone(x.body)
		x.account.Refund(spare * lowstate.ByteCost)
	}
	return http.NewResponseController(x.writer).SetReadDeadline(time.Time{})
}

// discardBody lets the sender of a refused body finish, since many clients read no answer before that.
func (x *exchange) discardBody() {
	if x.body == nil && x.request.Header.Get("Expect") == "" {
		_, _ = io.CopyN(io.Discard, x.request.Body, 2*maxBody) // The refusal is sent either way.
	}
}

func (x *exchange) fields() ([]lowstate.Fields, error) {
	return lowstate.Read(x.request.Header.Get("Content-Type"), x.body, x.account)
}

func (x *exchange) oneObject() (lowstate.Fields, error) {
	all, err := x.fields()
	if err != nil {
		return nil, err
	}
	if len(all) != 1 {
		return nil, errkind.Invalid.Errorf("the body must hold one object, not %d", len(all))
	}
	return all[0], nil
}
