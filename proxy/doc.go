// Package proxy is the frontend that runs beside each Puppet compiler or Salt
// master. It can ask the authority or refuse a host, and never admit one.
//
// A frontend joins once with a token, and from then on keeps a replica of the
// authority's public state. It serves the agent's side of the Puppet CA API,
// forwards requests, ends TLS for a compiler or keeps its ssldir, and mirrors
// decisions into a Salt master's pki_dir. While the authority is down it goes on
// serving from the replica, and outside a pool also after a restart of its own.
//
// [Run] makes a component for each of those jobs that the [Config] asks for. The
// replica tells each component of every change, and each amends the frontend's
// report with its problems and with how far it has enforced the log. The authority
// counts a revocation as in force only when those reports have reached it.
package proxy
