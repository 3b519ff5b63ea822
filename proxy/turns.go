package proxy

import (
	"context"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// Together these stay well under the 256 streams of a connection to the authority.
const (
	maxLookups, maxEnrolments, maxOCSPQuestions = 64, 96, 32
	maxWaitForTurn                              = 20 * time.Second
)

// turnTaker bounds the calls that anyone can make a frontend forward. They share
// its one connection with renewals and its own calls, which a flood must not hold up.
type turnTaker struct {
	puppetapi.Backend
	lookups, enrolments, ocsp chan struct{}
}

func takingTurns(backend puppetapi.Backend) turnTaker {
	return turnTaker{backend, make(chan struct{}, maxLookups), make(chan struct{}, maxEnrolments), make(chan struct{}, maxOCSPQuestions)}
}

func inTurn[T any](ctx context.Context, turns chan struct{}, call func() (T, error)) (none T, _ error) {
	select {
	case turns <- struct{}{}:
		defer func() { <-turns }()
		return call()
	case <-time.After(maxWaitForTurn):
		return none, errkind.Exhausted.Errorf("this server is busy with other requests from hosts that are not enrolled; try again shortly")
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

func (t turnTaker) Host(ctx context.Context, name string) (*pb.Host, error) {
	return inTurn(ctx, t.lookups, func() (*pb.Host, error) { return t.Backend.Host(ctx, name) })
}

func (t turnTaker) Submit(ctx context.Context, source, name string, csr []byte) error {
	_, err := inTurn(ctx, t.enrolments, func() (struct{}, error) { return struct{}{}, t.Backend.Submit(ctx, source, name, csr) })
	return err
}

func (t turnTaker) EnrolMinion(ctx context.Context, r *pb.EnrolMinionRequest) (*pb.EnrolMinionResponse, error) {
	return inTurn(ctx, t.enrolments, func() (*pb.EnrolMinionResponse, error) { return t.Backend.EnrolMinion(ctx, r) })
}

func (t turnTaker) AnswerOCSP(ctx context.Context, source string, request []byte) ([]byte, error) {
	return inTurn(ctx, t.ocsp, func() ([]byte, error) { return t.Backend.AnswerOCSP(ctx, source, request) })
}
