package saltmirror

import (
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

const fixFiles = "see that the disk has room, and that the frontend's user may write to the pki_dir and the folders in it, and remove any file that is in the way"

// What can be wrong with a master.
var (
	keyFilesCheck = finding.Check{Code: "salt-key-files", Level: finding.Fault, Hold: finding.Blocks, Fix: fixFiles}
	offersCheck   = finding.Check{Code: "salt-offers", Level: finding.Fault, Fix: fixFiles}
	permitsCheck  = finding.Check{Code: "salt-permits", Level: finding.Fault, Fix: "empty that directory"}
	driftCheck    = finding.Check{
		Code: "salt-drift", Level: finding.Fault,
		Fix: "decide with fleetpki instead of salt-key, and turn auto_accept and autosign off; this is listed for an hour, or until the frontend restarts",
	}
	cutoffCheck = finding.Check{Code: "salt-cutoff", Level: finding.Fault, Hold: finding.Blocks, Fix: "see that --salt-cache-dir is the master's cachedir, and that the frontend's user may write there"}
	cacheCheck  = finding.Check{Code: "salt-cache", Level: finding.Fault, Fix: "remove what is in the way by hand, and see that the frontend's user may write to the master's cachedir"}
	stuckCheck  = finding.Check{
		Code: "salt-dropfile-stuck", Level: finding.Fault, Hold: finding.Delays,
		Fix: "see that salt-master runs with that cachedir, and that key_cache is off; " +
			"if `salt-run config.get id` prints another id, pass that to --salt-master-id and restart the frontend",
	}
	unusableCheck = finding.Check{
		Code: "salt-key-unusable", Level: finding.Fault,
		Fix: "on that minion, remove minion.pem and minion.pub, set keysize to 2048 or more, restart it, and accept its new key",
	}
)

var errNoCacheDir = errkind.WithFix("pass --salt-cache-dir", "a revoked minion that is connected to the Salt master is not cut off")
