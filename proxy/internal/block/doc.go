// Package block shuts hosts out of one frontend by an operator's word, as `fleetpki block` records it.
//
// It is the brake for the time in which the authority cannot revoke. A frontend may always refuse more
// than the authority does, so this needs nobody's leave. Requests with the host's certificate are refused, and its Salt
// key is mirrored as a rejected one. A compiler in mirror mode goes by the CRL, which only the authority can sign.
//
// A block ends with `fleetpki unblock`, or once an admin's decision has left the host nothing that works.
// A master's request or a retirement does not end it, since the name could then enrol again.
package block
