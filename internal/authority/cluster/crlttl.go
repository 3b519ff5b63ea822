package cluster

import (
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

var crlTTLCheck = finding.Check{Code: "crl-ttl-differs", Level: finding.Fault, Fix: "give every authority the same --crl-ttl, and reload or restart it"}

// AgreedCRLTTL returns the shortest --crl-ttl of the authorities that serve. If each went by its own, they would
// replace each other's lists without end.
func (c *Cluster) AgreedCRLTTL() time.Duration {
	agreed := c.CRLTTL()
	for _, note := range *c.peers.Load() {
		if theirs := note.GetCrlTtl().AsDuration(); agreed == 0 || theirs > 0 && theirs < agreed {
			agreed = theirs
		}
	}
	return agreed
}

func (c *Cluster) crlTTLFindings() (findings []*pb.HealthFinding) {
	for _, note := range *c.peers.Load() {
		if note.GetCrlTtl().AsDuration() != c.CRLTTL() {
			findings = append(findings, crlTTLCheck.Foundf(note.GetName(), "its --crl-ttl is not that of %s, so the shortest holds, and only while its authority serves", c.name))
		}
	}
	return findings
}
