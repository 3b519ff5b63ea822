// Package puppetapi serves the Puppet CA's HTTP API. The authority and each frontend serve it
// with this same code, over a [Backend] of their own.
//
// [Handler.ServeHTTP] identifies the peer by its certificate, and looks the request up in the
// table of routes, which says whether it is for anyone, for an enrolled node or for an admin.
// As in Puppet Server, whatever is not listed is forbidden. Paths outside the CA go to
// [Handler.Next], which is how a frontend stands before a compiler. A route returns an error
// with an errkind, which one place turns into the status that Puppet's clients expect.
//
//	agent.go       what agents call: certificates, requests, CRLs and renewal
//	admin.go       what `puppetserver ca` calls to sign, revoke and clean
//	hoststatus.go  its listings
//	extensions.go  what Puppet does not have: the calls of `fleetpki bootstrap`, `renew` and `leave`
//	services.go    OCSP, and the plain HTTP port with the CRL distribution point
//	health.go      /status/v1, for load balancers
//	timeouts.go    why an enrolled agent gets a quick error rather than a slow answer
package puppetapi
