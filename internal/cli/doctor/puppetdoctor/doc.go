// Package puppetdoctor finds out why a Puppet agent and a server do not trust
// each other. It reads an ssldir and sends GET requests that any Puppet CA
// answers, then judges what it saw by the rules of a stock agent.
//
// [Diagnose] first gathers: the host's files (host.go) and what each server shows
// (server.go). Then it runs the checks in order, from the connection through the bundle and
// the CRLs (trust.go) to the host's own certificate, and skips those that an earlier fault
// would mislead. A fault quotes the message that the agent would log, so that users can
// match the two.
package puppetdoctor
