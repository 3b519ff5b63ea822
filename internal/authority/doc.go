// Package authority is where everything is decided: one Puppet CA and one Salt key store.
//
// A use case is a method of [Authority]. It authorizes its [Caller], applies the rules of
// ca or keystore, and commits one change. Errors have kinds, which a transport turns into
// its own codes. [Authority.Maintain] renews what would otherwise expire.
//
// The use cases stand on parts, each a package below this one that never imports it:
//
//   - admission is the one decision that every host certificate and accepted key passes.
//   - policy reads the rules that admission goes by, and identity verifies JWTs for them.
//   - commit makes a change in a caller's name, if the clock and the disk allow.
//   - signer holds the keys, and signs certificates, CRLs and OCSP responses.
//   - feed is what frontends are sent, and what they report.
//   - hierarchy extends and rotates the CAs.
//   - owncert keeps the authority's own server certificates.
//   - ownnames says which names those have.
//   - catalog indexes the hosts in memory, while somebody browses them.
//   - cluster knows of the other authorities on one database.
//   - presence knows when hosts were last seen, and cleans those that are gone.
//   - recovery gets back what a restore lost.
//   - saltmaster vouches for the keys of Salt masters.
//   - sessions keeps the logins to the salt-api.
//
// Where a call concerns one part alone, a transport reaches it through an accessor such
// as [Authority.Feed], and the part authorizes the caller.
package authority
