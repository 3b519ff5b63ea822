// Package front stands in front of a Puppet compiler: it ends the agents' TLS,
// vouches for them in headers, and cuts off those that are revoked.
//
// The compiler believes those headers, so the two speak mutual TLS, and the compiler
// is to accept no other client. The front probes it for that, and for outages. A
// revision is reported only once every open connection that it revokes is closed.
package front
