// Package admission decides who gets in. Every host certificate and every accepted
// Salt key passes [Decide], whoever asked.
//
//	evidence ── verify ──▶ facts ── Decide ──▶ admit with a profile | hold | try later | refuse
//
// The ways in differ only in their [Facts]: an admin's word, a token, a rule of the policy, autosign, a
// certificate to renew, a frontend that asks for its compiler, or a Salt master's request. Each says what it
// would grant. Decide then holds that grant against the invariants, which bind all alike:
//
//   - A key that was revoked as compromised is never admitted.
//   - A name of an authority, a frontend or an admin is granted only on purpose, by an
//     admin without limits.
//   - A certificate stays within the CA's name constraints, and within the alt names and
//     extensions that are allowed.
//   - An extension that the policy protects is granted only by a rule, a token or an entitled admin.
//   - A limited admin, and each token that it makes, reaches only the names that it
//     covers, and replaces only what it could have revoked.
//   - A name that is held or revoked is not taken unless the facts allow that.
//
// Decide only reads. Whatever is slow, such as a policy program, runs before it in a
// queue of its own (saltprogram.go has that of Salt keys).
// The [Gate] signs outside the store's write lock, decides again
// inside it, and commits only if the profile is still the same.
//
// To add a rule that binds every way in, add a check to Decide in decide.go. To add a
// way in, add a kind of Facts, and give it to the Gate from a use case.
//
// An import, `settle` and fleetpki's own certificates record rather than admit, and stand
// outside. door_test.go lists them, and fails if any other code signs a host or accepts a key.
package admission
