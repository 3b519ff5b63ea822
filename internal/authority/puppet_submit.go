package authority

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
)

// errRepeat marks the request that a waiting agent sends again on every attempt.
var errRepeat = rpc.Repeat.Wrap(errors.New("the same key has asked before"))

// Host returns the request or certificate of a certname. Anyone may ask.
func (a *Authority) Host(ctx context.Context, name string) (*pb.Host, error) {
	host, err := a.db.Host(ctx, name)
	if err == nil && host == nil {
		return nil, errkind.NotFound.Errorf("%.300q has neither a request nor a certificate", name)
	}
	return host, err
}

// Submit takes a Puppet request in PEM from anyone. A name that is taken gives a Conflict.
func (a *Authority) Submit(ctx context.Context, c Caller, name string, csr []byte) error {
	done, err := a.settings().limiter.admit(ctx, c, a.now())
	if err != nil {
		return err
	}
	defer done()
	request, err := readSubmission(name, csr)
	if err != nil {
		return a.commit.Refuse(ctx, c, pb.Kind_KIND_PUPPET, name, errkind.Invalid.Wrap(err))
	}
	err = a.submit(ctx, c, request)
	if err != nil && errkind.Of(err) == errkind.Conflict && !errors.Is(err, errRepeat) {
		return a.commit.Refuse(ctx, c, pb.Kind_KIND_PUPPET, name, err)
	}
	return err
}

func (a *Authority) submit(ctx context.Context, c Caller, request submission) error {
	if request.showsToken() {
		err := a.signByToken(ctx, c, request)
		// Our own client shows a refusal to its user. A stock agent would hide it, so its request waits with the reason.
		if !errors.Is(err, errToken) || !request.blanked {
			return err
		}
		request.tokenRefusal = err.Error()
	}
	host, err := a.db.Host(ctx, request.Name)
	if err != nil {
		return err
	}
	if err = checkFree(host, request.Request); err == nil {
		return a.autosignOrHold(ctx, c, request)
	}
	if request.tokenRefusal != "" {
		return fmt.Errorf("%w; %s", err, request.tokenRefusal)
	}
	return err
}

// hold stores a request for an admin to decide.
func (a *Authority) hold(ctx context.Context, c Caller, request submission, because string) error {
	_, err := a.commit.Change(ctx, c, func(tx *state.Tx) error { return a.putRequest(tx, c, request, because) })
	return err
}

func (a *Authority) putRequest(tx *state.Tx, c Caller, request submission, because string) error {
	if err := checkUnheld(tx, request.Request); err != nil {
		return err
	}
	if err := a.settings().limiter.checkRoom(tx, pb.State_STATE_REQUESTED, len(request.DER) > bulkyRequestSize); err != nil {
		return err
	}
	because = cmp.Or(request.tokenRefusal, because)
	host := &pb.Host{
		Name:    request.Name,
		Request: &pb.Request{Der: request.DER, Frontend: c.Frontend, Source: c.Source, HeldBecause: because},
		Since:   timestamppb.New(tx.Now()),
	}
	if request.blanked {
		host.RequestDigest = request.digest
	}
	tx.PutHost(host)
	tx.Log(state.HostEvent(pb.Action_ACTION_REQUESTED, host, because))
	return nil
}

// checkUnheld is checkFree, and also keeps a name for a host of which an import or a restore has left only the serial.
func checkUnheld(tx *state.Tx, request *ca.Request) error {
	host := tx.Host(request.Name)
	if host == nil && tx.HoldsSerials(request.Name, tx.Earliest()) {
		return errkind.Conflict.Errorf("%s already has a signed certificate, of which this authority has only the serial; if the host was rebuilt, run `fleetpki clean %[1]s` and let it ask again", request.Name)
	}
	return checkFree(host, request)
}

// checkFree says why a name cannot take a new request, if it cannot.
func checkFree(host *pb.Host, request *ca.Request) error {
	switch state.HostState(host) {
	case pb.State_STATE_REQUESTED:
		if holdsKey(host, request) {
			return errkind.Conflict.Errorf("%s already has a requested certificate (%w); it waits for `fleetpki sign %[1]s`", request.Name, errRepeat)
		}
		return errkind.Conflict.Errorf("%s already has a requested certificate, for another key; if the host was rebuilt, run `fleetpki reject --kind puppet %[1]s` and let it ask again", request.Name)
	case pb.State_STATE_SIGNED:
		if holdsKey(host, request) {
			return errkind.Conflict.Errorf("%s already has a signed certificate (%w); fetch it", request.Name, errRepeat)
		}
		return errkind.Conflict.Errorf("%s already has a signed certificate, for another key; if the host was rebuilt, run `fleetpki clean %[1]s` and let it ask again", request.Name)
	case pb.State_STATE_REVOKED:
		return errkind.Conflict.Errorf("%s already has a revoked certificate; to let it enrol again, run `fleetpki clean %[1]s`", request.Name)
	default:
		return nil
	}
}
