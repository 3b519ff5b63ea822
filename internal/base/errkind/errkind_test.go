package errkind_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

func TestOf(t *testing.T) {
	missing := errkind.NotFound.Errorf("no web1")
	tests := []struct {
		name string
		err  error
		want errkind.Kind
	}{
		{"unsorted", io.EOF, errkind.Internal},
		{"with context added", fmt.Errorf("sign: %w", missing), errkind.NotFound},
		{"with a failed clean-up", errors.Join(io.EOF, missing), errkind.NotFound},
		{"sorted again", errkind.Conflict.Wrap(missing), errkind.Conflict},
		{"timed out", fmt.Errorf("dial: %w", context.DeadlineExceeded), errkind.Unavailable},
		{"cancelled for a reason", errkind.Unauthenticated.Wrap(context.Canceled), errkind.Unauthenticated},
	}
	for _, tt := range tests {
		assert.Equal(t, tt.want, errkind.Of(tt.err), tt.name)
	}
}

func TestKindKeepsTheCause(t *testing.T) {
	require.NoError(t, errkind.Invalid.Wrap(nil))
	require.EqualError(t, errkind.Invalid.Wrap(io.EOF), "EOF")
	assert.ErrorIs(t, errkind.Invalid.Errorf("read: %w", io.EOF), io.EOF)
}
