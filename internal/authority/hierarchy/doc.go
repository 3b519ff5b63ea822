// Package hierarchy changes the chain of CAs under a fleet that keeps running.
//
// To extend a CA gives the same key and subject a later end, so nothing that it issued
// changes. To rotate replaces the issuing CA by one with a new key, in three steps:
//
//  1. Publish puts the new CA into the bundle, so that everyone comes to trust it.
//  2. Activate has it sign. The old CA vouches for it, so that clients' pins still fit.
//  3. Retire takes the old CA out, once no certificate depends on it.
//
// A step is refused, short of --force, while a host, a frontend or another authority has not
// taken the one before; a census tells. The stage is not stored: it is read off the chain.
//
// A few hosts can have the new CA sign early. Deactivate leads back to the first stage, and
// Abandon out of it. The hosts that a CA's leaving cuts off are then marked as revoked.
//
// Every change, and every upload of an outside CA's CRL, holds the signer's TrustLock, and
// commits the chain together with its CRLs, since agents need a list for each CA.
package hierarchy
