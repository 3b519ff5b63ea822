package metrics

import pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"

var (
	replicaLinkUp   = newGauge("replica_link_up", "Whether this frontend follows the authority's log.")
	replicaRevision = newGauge("replica_revision", "The last change that this frontend has in force.")
	replicaProblems = newGauge("replica_problems", "Problems that this frontend has with its replica and mirrors.")
)

// Frontend is a frontend as it sees itself.
type Frontend interface {
	Ready() bool
	LinkUp() bool
	Report() *pb.Report
}

// WatchFrontend has each scrape report on f.
func (m *Monitor) WatchFrontend(f Frontend) {
	if m == nil {
		return
	}
	m.registry.MustRegister(atScrape(func(s scrape) {
		report := f.Report()
		s.flag(replicaLinkUp, f.LinkUp())
		s.set(replicaRevision, float64(report.GetRevision()))
		s.set(replicaProblems, float64(len(report.GetProblems())))
	}))
	m.isReady.Store(new(f.Ready))
}
