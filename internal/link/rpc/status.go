package rpc

import (
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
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
	return status.Error(codeOf[kind], err.Error())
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
	for kind, known := range codeOf {
		if known == code {
			return kind.Errorf("%s", s.Message())
		}
	}
	return errkind.Internal.Errorf("%s", s.Message())
}
