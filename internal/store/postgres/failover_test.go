package postgres

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/store/postgres/pgtest"
	"github.com/fleetpki/fleetpki/internal/store/storetest"
)

func TestFailover(t *testing.T) {
	primary, standby := pgtest.StartPair(t)
	db := open(t, primary.NewDatabase(standby))
	require.NoError(t, db.Update(t.Context(), storetest.Put("before", "1")))
	primary.Fence()
	primary.Freeze()
	standby.Promote()
	primary.Follow(standby)
	require.NoError(t, db.Update(t.Context(), storetest.Put("after", "2")))
	assert.Equal(t, map[string]string{"before": "1", "after": "2"}, storetest.Contents(t, db, ""))
}
