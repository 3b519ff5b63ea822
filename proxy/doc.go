// Package proxy is the frontend that runs beside each Puppet compiler or Salt
// master. It can ask the authority, and never decide.
//
// A frontend joins once with a token, and from then on keeps a replica of the
// authority's public state. It serves the agent's side of the Puppet CA API,
// forwards requests, ends TLS for a compiler or keeps its ssldir, and mirrors
// decisions into a Salt master's pki_dir. While the authority is down it goes on
// serving from the replica, also after a restart of its own.
package proxy
