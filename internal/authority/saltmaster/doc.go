// Package saltmaster lets a Salt minion know that it talks to a true master.
//
// Each frontend registers the public key of the master beside it. If its token allowed
// that, the authority signs the key with the fleet's master_sign key, which minions verify
// with stock Salt. Such a signature cannot be revoked, so one token pays for one, and an
// admin's order for each further one (register.go, order.go).
//
// A minion holds one master_sign key, and a master sends one signature, so the two cannot change
// together. But a minion checks the signature only when it meets another master's key than the last.
// A rotation (rotate.go) therefore keeps the keys of the masters as they are, waits for each
// minion's word that it holds the new key (minions.go), and only then has that key sign.
//
// A new minion has only the CA's fingerprint to go by. So the CA endorses, by a certificate
// that is good for nothing else, the master_sign key, or without one the single key that
// all masters share.
package saltmaster
