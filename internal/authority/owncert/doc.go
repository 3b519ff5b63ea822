// Package owncert keeps the certificates that an authority shows to its clients.
//
// Whoever holds such a key is the authority to every client, so the certificates last a
// week, are renewed at half of that, and are revoked once replaced. Each is on record
// under the name of its authority, which is also how the authorities of one database know
// of each other. [Listener.Keep] does all of this, and is called by each round of
// maintenance; a failure becomes a finding, since only days remain to mend it.
package owncert
