package rpcstatus_test

import (
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpcstatus"
)

func TestEveryKindCrossesIntact(t *testing.T) {
	for kind := errkind.Internal; kind <= errkind.Exhausted; kind++ {
		err := rpcstatus.Decode(rpcstatus.Encode(kind.Errorf("%s", "100% of web1")))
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
		assert.Equal(t, want, errkind.Of(rpcstatus.Decode(err)), code)
		assert.Equal(t, code, status.Code(rpcstatus.Encode(err)))
		assert.Equal(t, codes.PermissionDenied, status.Code(rpcstatus.Encode(errkind.Forbidden.Wrap(err))))
	}
}

func TestSuccessAndEndOfStreamPassThrough(t *testing.T) {
	require.NoError(t, rpcstatus.Encode(nil))
	require.NoError(t, rpcstatus.Decode(nil))
	assert.Same(t, io.EOF, rpcstatus.Decode(io.EOF))
}
