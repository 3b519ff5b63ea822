package puppetmirror

import "github.com/fleetpki/fleetpki/internal/finding"

const readLog = "read the log on that machine"

// What can be wrong with a compiler's files.
var (
	ssldirCheck    = finding.Check{Code: "puppet-ssldir", Level: finding.Fault, Hold: finding.Delays, Fix: readLog}
	reloadCheck    = finding.Check{Code: "puppet-reload", Level: finding.Fault, Hold: finding.Delays, Fix: readLog}
	certifyCheck   = finding.Check{Code: "puppet-certificate", Level: finding.Fault, Hold: finding.Delays, Fix: readLog}
	enrolmentCheck = finding.Check{Code: "puppet-enrolment", Level: finding.Fault, Hold: finding.Delays, Fix: readLog}
	caDirCheck     = finding.Check{Code: "puppet-old-ca", Level: finding.Fault, Fix: readLog}
	namesCheck     = finding.Check{Code: "puppet-names", Level: finding.Fault, Fix: readLog}
	watchCheck     = finding.Check{Code: "puppet-unwatched", Level: finding.Fault, Fix: readLog}
	driftCheck     = finding.Check{Code: "puppet-drift", Level: finding.Fault, Fix: readLog}
)
