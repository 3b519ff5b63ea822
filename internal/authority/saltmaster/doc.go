// Package saltmaster lets a Salt minion know that it talks to a true master.
//
// Each frontend registers the public key of the master beside it. If its token allowed
// that, the authority signs the key with the fleet's master_sign key, which minions verify
// with stock Salt. Such a signature cannot be revoked, so one token pays for one.
//
// A new minion has only the CA's fingerprint to go by. So the CA endorses, by a certificate
// that is good for nothing else, the master_sign key, or without one the single key that
// all masters share.
package saltmaster
