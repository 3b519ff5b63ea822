package puppetmirror

import "github.com/fleetpki/fleetpki/internal/link/finding"

// What can be wrong with the files. A check without a fix gets one from its error.
var (
	ssldirCheck = finding.Check{
		Code: "puppet-ssldir", Level: finding.Fault, Hold: finding.Blocks,
		Fix: "see that the path is a directory which the frontend's user can write to, on a disk with room",
	}
	// certificateCheck is lowered to a warning while the present certificate still serves.
	certificateCheck = finding.Check{Code: "puppet-certificate", Level: finding.Fault}
	namesCheck       = finding.Check{Code: "puppet-names", Level: finding.Fault}
	ownCACheck       = finding.Check{Code: "puppet-own-ca", Level: finding.Fault}
	caCopyCheck      = finding.Check{Code: "puppet-ca-copy", Level: finding.Warning}
	watchCheck       = finding.Check{
		Code: "puppet-unwatched", Level: finding.Warning,
		Fix: "raise the sysctls fs.inotify.max_user_instances and fs.inotify.max_user_watches, then restart the frontend",
	}
	driftCheck = finding.Check{
		Code: "puppet-drift", Level: finding.Warning,
		Fix: "most likely the compiler's own CA service is still on: disable it in services.d/ca.cfg, and let nothing else manage that file; " +
			"this then clears after an hour, or when the frontend restarts",
	}
)

// What a probe can find, whether or not a reload is due.
var (
	downCheck = finding.Check{
		Code: "puppet-compiler-down", Level: finding.Fault, Hold: finding.Delays,
		Fix: "start the compiler, or give --puppet-probe the address at which it ends TLS",
	}
	ownProbeCheck = finding.Check{
		Code: "puppet-probe", Level: finding.Unknown, Hold: finding.Delays,
		Fix: "give --puppet-probe the address at which the compiler ends TLS, or leave that port to the compiler with --listen :8142",
	}
	rereadCheck = finding.Check{
		Code: "puppet-crl-not-reread", Level: finding.Unknown, Hold: finding.Delays,
		Fix: "put filesystem-watch-service in services.d/ca.cfg, set ssl-crl-path in webserver.conf if that sets ssl-cert, and restart Puppet Server; " +
			"if another program ends TLS for it, pass --puppet-reload-on-crl",
	}
)

// Why the compiler does not run on its files yet. At most one of these stands at a time.
var (
	dueCheck     = finding.Check{Code: "puppet-reload-due", Level: finding.Fault, Hold: finding.Blocks}
	pendingCheck = finding.Check{
		Code: "puppet-reload-pending", Level: finding.Warning, Hold: finding.Delays,
		Fix: "wait, since compilers reload one at a time",
	}
	failedCheck = finding.Check{
		Code: "puppet-reload-failed", Level: finding.Fault, Hold: finding.Blocks,
		Fix: "start the compiler, or correct the command",
	}
	ignoredCheck = finding.Check{
		Code: "puppet-reload-ignored", Level: finding.Fault, Hold: finding.Blocks,
		Fix: "mend what that server's log or its own check (`nginx -t`, `apachectl -t`) finds, or make --puppet-reload reload that server",
	}
	unseenCheck = finding.Check{
		Code: "puppet-reload-unseen", Level: finding.Unknown, Hold: finding.Blocks,
		Fix: "turn its session tickets on (`ssl_session_tickets on`, `SSLSessionTickets on`)",
	}
	sessionsCheck = finding.Check{
		Code: "puppet-sessions-survive", Level: finding.Fault, Hold: finding.Blocks,
		Fix: "give it no shared session cache (`ssl_session_cache off`) and no ticket key file, then reload it",
	}
	otherFilesCheck = finding.Check{
		Code: "puppet-other-files", Level: finding.Fault, Hold: finding.Blocks,
		Fix: "have that server read the files of --puppet-ssldir and reload it, or point --puppet-probe at the one that does",
	}

	reloadChecks = []finding.Check{dueCheck, pendingCheck, failedCheck, ignoredCheck, unseenCheck, sessionsCheck, otherFilesCheck}
)
