package rpc_test

import (
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

func TestEveryKindCrossesIntact(t *testing.T) {
	for kind := errkind.Internal; kind <= errkind.Exhausted; kind++ {
		err := rpc.DecodeError(rpc.EncodeError(kind.Errorf("%s", "100% of web1")))
		require.EqualError(t, err, "100% of web1")
		assert.Equal(t, kind, errkind.Of(err))
	}
}

func TestStatusesOfGRPCItself(t *testing.T) {
	for code, want := range map[codes.Code]errkind.Kind{
		codes.DeadlineExceeded: errkind.Unavailable,
		codes.Canceled:         errkind.Unavailable,
		codes.Unimplemented:    errkind.Internal,
	} {
		err := status.Error(code, "text")
		assert.Equal(t, want, errkind.Of(rpc.DecodeError(err)), code)
		assert.Equal(t, code, status.Code(rpc.EncodeError(err)))
		assert.Equal(t, codes.PermissionDenied, status.Code(rpc.EncodeError(errkind.Forbidden.Wrap(err))))
	}
}

func TestSuccessAndEndOfStreamPassThrough(t *testing.T) {
	require.NoError(t, rpc.EncodeError(nil))
	require.NoError(t, rpc.DecodeError(nil))
	assert.Same(t, io.EOF, rpc.DecodeError(io.EOF))
}
