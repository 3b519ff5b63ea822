package blocklist

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func TestAHostBeyondTheReportMayBeBlocked(t *testing.T) {
	var names []string
	for i := range MaxReported + 5 {
		names = append(names, fmt.Sprint("web", i))
	}
	blocksOf := func(names []string) (blocks []*pb.Block) {
		// The authority bounds a report again.
		for _, name := range Reported(Reported(names)) {
			blocks = append(blocks, &pb.Block{Frontend: "a", Kind: pb.Kind_KIND_SALT, Name: name})
		}
		return blocks
	}
	for id, want := range map[string]string{"web1": "web1 is blocked at a", "web204": "web204 may be blocked at a"} {
		found := Against(blocksOf(names), &pb.Outcome{Name: id, Kind: pb.Kind_KIND_SALT, Result: pb.Result_RESULT_CHANGED})
		require.Len(t, found, 1)
		assert.Contains(t, found[0].GetReason(), want)
	}
	assert.Empty(t, Against(blocksOf(names[:MaxReported]), &pb.Outcome{Name: "WEB1", Kind: pb.Kind_KIND_SALT, Result: pb.Result_RESULT_CHANGED}))
	assert.Empty(t, Against(blocksOf(names), &pb.Outcome{Name: "web1", Kind: pb.Kind_KIND_SALT, Result: pb.Result_RESULT_REFUSED}))
}
