package files

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/durable"
)

func TestChooseOwner(t *testing.T) {
	root, puppet, other := &durable.Owner{}, &durable.Owner{UID: 52, GID: 52}, &durable.Owner{UID: 33, GID: 34}
	for _, tt := range []struct {
		name                string
		self                process
		held, service, want *durable.Owner
	}{
		{"root, and no ssldir yet", process{}, nil, puppet, puppet},
		{"an agent made the ssldir", process{}, root, puppet, puppet},
		{"nginx, and no user puppet", process{}, root, nil, root},
		{"the compiler runs as someone else", process{}, other, puppet, other},
		{"unprivileged, and no ssldir yet", process{uid: 33}, nil, puppet, nil},
		{"unprivileged, in the ssldir's group", process{33, []int{34}}, other, puppet, other},
		{"unprivileged, outside that group", process{uid: 33}, other, puppet, nil},
	} {
		got, err := tt.self.chooseOwner(tt.held, func() *durable.Owner { return tt.service })
		require.NoError(t, err, tt.name)
		assert.Equal(t, tt.want, got, tt.name)
	}
	_, err := process{uid: 33}.chooseOwner(puppet, nil)
	assert.ErrorContains(t, err, "as that user or as root")
}
