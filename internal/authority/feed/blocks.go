package feed

import (
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Blocks returns the hosts that c covers and that frontends last said they keep out.
func (f *Feed) Blocks(v *state.View, c commit.Caller) (blocks []*pb.Block) {
	if !f.board.hasBlocks() {
		return nil // That is the rule, and spares each decision a look at every frontend's certificates.
	}
	for _, status := range f.Statuses(v) {
		master := status.GetReport().GetSaltMaster()
		for _, name := range status.GetReport().GetBlocked() {
			if name != "" && !c.Covers(name) && !c.Covers(netaddr.FoldCase(name)) {
				continue
			}
			blocks = append(blocks, &pb.Block{Frontend: status.GetName(), Kind: pb.Kind_KIND_PUPPET, Name: name})
			if master != nil && (name == "" || idlist.Scope(master.GetScope()).Has(name)) {
				blocks = append(blocks, &pb.Block{Frontend: status.GetName(), Kind: pb.Kind_KIND_SALT, Name: name})
			}
		}
	}
	return blocks
}

func (b *board) hasBlocks() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	var reports []*pb.Report
	for _, row := range b.rows {
		reports = append(reports, row.report)
	}
	for _, status := range b.elsewhere {
		reports = append(reports, status.GetReport())
	}
	return slices.ContainsFunc(reports, func(report *pb.Report) bool { return len(report.GetBlocked()) > 0 })
}
