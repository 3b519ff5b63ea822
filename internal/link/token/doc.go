// Package token defines the enrolment token: the one string with which a frontend, an admin
// or a host gets its first certificate or has its key accepted.
//
// A [Token] holds the pin of the fleet's CA, by which its holder recognises the server, and
// an Ed25519 seed, whose public half the authority keeps. fleetpki's own clients never send
// the seed. They sign a [Claim], which binds the proof to one purpose, name and key. Only a
// stock Puppet agent sends the token itself, as its challengePassword; [Within] and
// [BlankOut] keep it out of what is stored.
//
// A host without a token shows a JWT from its platform, which [Claim.Audience] binds in the same way.
package token
