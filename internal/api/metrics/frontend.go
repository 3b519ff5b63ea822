package metrics

import pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"

var (
	replicaLinkUp   = newGauge("replica_link_up", "Whether this frontend follows the authority's log.")
	replicaRevision = newGauge("replica_revision", "The last change that this frontend has in force.")
	replicaProblems = newGauge("replica_problems", "Problems that this frontend has with its replica and mirrors.")
	replicaFindings = newGauge("replica_findings", "Findings in `fleetpki status` with this frontend's directory.", "code", "level")
)

// Frontend is a frontend as it sees itself.
type Frontend interface {
	Ready() bool
	Own() *pb.OwnStatus
}

// WatchFrontend has each scrape report on f.
func (m *Monitor) WatchFrontend(f Frontend) {
	if m == nil {
		return
	}
	m.registry.MustRegister(atScrape(func(s scrape) {
		own := f.Own()
		s.flag(replicaLinkUp, own.GetConnected())
		s.set(replicaRevision, float64(own.GetReport().GetRevision()))
		s.set(replicaProblems, float64(len(own.GetReport().GetProblems())))
		for labels, count := range countFindings(own.GetFindings(), nil) {
			s.set(replicaFindings, count, labels[:2]...)
		}
	}))
	m.isReady.Store(new(f.Ready))
}
