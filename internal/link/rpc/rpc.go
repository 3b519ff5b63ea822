package rpc

import (
	"context"
	"errors"
	"io"
	"slices"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// Puppet's API has one status for every refusal, so bootstrap tells these apart by their codes.
const (
	// Repeat refuses a request whose key already waits or is certified.
	Repeat errkind.Code = "repeat"
	// TokenRefused says that a host's token does not admit it.
	TokenRefused errkind.Code = "token-refused"
	// Blocked says that this frontend shuts the host out.
	Blocked errkind.Code = "blocked"
)

var codeOf = map[errkind.Kind]codes.Code{
	errkind.Internal:        codes.Internal,
	errkind.Invalid:         codes.InvalidArgument,
	errkind.NotFound:        codes.NotFound,
	errkind.Conflict:        codes.FailedPrecondition,
	errkind.Unauthenticated: codes.Unauthenticated,
	errkind.Forbidden:       codes.PermissionDenied,
	errkind.Unavailable:     codes.Unavailable,
	errkind.Exhausted:       codes.ResourceExhausted,
}

// EncodeError turns a server's error into a gRPC status. One that holds a status
// already passes through, unless it has been given a kind since.
func EncodeError(err error) error {
	kind := errkind.Of(err)
	if _, already := status.FromError(err); already && kind == errkind.Internal {
		return err
	}
	s := status.New(codeOf[kind], err.Error())
	if code := errkind.CodeOf(err); code != "" {
		s, _ = s.WithDetails(&errdetails.ErrorInfo{Domain: "fleetpki", Reason: string(code)}) // It fails only for the status OK.
	}
	return s.Err()
}

// DecodeError turns a gRPC status back into an error with a kind and a plain text.
// Other errors, such as io.EOF, pass through.
func DecodeError(err error) error {
	s, ok := status.FromError(err)
	if !ok || err == nil {
		return err
	}
	code := s.Code()
	if code == codes.DeadlineExceeded || code == codes.Canceled {
		code = codes.Unavailable
	}
	var reason errkind.Code
	for _, detail := range s.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			reason = errkind.Code(info.GetReason())
		}
	}
	for kind, known := range codeOf {
		if known == code {
			return reason.Wrap(kind.Errorf("%s", s.Message()))
		}
	}
	return errkind.Internal.Errorf("%s", s.Message())
}

// MaxTargets is the most names that one decision takes, which bounds its log entry.
const MaxTargets = 1000

// Stream is the receiving end of a call that answers in pages.
type Stream[Page any] interface {
	Recv() (Page, error)
}

// EachPage visits the pages as they arrive, and returns nil only if the stream came
// to its proper end. If visit may fail, cancel the call afterwards to free it.
func EachPage[Page any](stream Stream[Page], visit func(Page) error) error {
	for {
		page, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := visit(page); err != nil {
			return err
		}
	}
}

// Decider makes one decision, about at most MaxTargets names.
type Decider func(context.Context, *pb.Selection) (*pb.Decision, error)

// Decide takes any number of targets to decide, a batch at a time, and passes
// on each outcome. If a batch fails, those before it stand.
func Decide(ctx context.Context, decide Decider, targets []*pb.Target, record func(*pb.Outcome)) error {
	for batch := range slices.Chunk(targets, MaxTargets) {
		decision, err := decide(ctx, &pb.Selection{Targets: batch})
		if err != nil {
			return err
		}
		for _, outcome := range decision.GetOutcomes() {
			record(outcome)
		}
	}
	return nil
}

// Succeeded reports whether a decision holds for its target, also if it did so before.
func Succeeded(result pb.Result) bool {
	return result == pb.Result_RESULT_CHANGED || result == pb.Result_RESULT_UNCHANGED
}

// EnforcementOf says who must act on a decision about names of some kinds.
func EnforcementOf(kinds ...pb.Kind) pb.Enforcement {
	switch {
	case !slices.Contains(kinds, pb.Kind_KIND_SALT):
		return pb.Enforcement_ENFORCEMENT_CERTIFICATES
	case !slices.ContainsFunc(kinds, func(kind pb.Kind) bool { return kind != pb.Kind_KIND_SALT }):
		return pb.Enforcement_ENFORCEMENT_SALT_KEYS
	default:
		return pb.Enforcement_ENFORCEMENT_UNSPECIFIED
	}
}

// WaitingStates are those of a request or a key that waits for a decision.
func WaitingStates() []pb.State {
	return []pb.State{pb.State_STATE_REQUESTED, pb.State_STATE_PENDING, pb.State_STATE_DENIED}
}
