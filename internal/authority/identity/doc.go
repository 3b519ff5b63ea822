// Package identity verifies the JWTs by which platforms and sign-on services vouch for hosts and people.
//
// An [Issuer] is an entry of the policy. A [Verifier] checks a JWT against some of them, and
// gives its claims as [Verified]; what those are good for is for package policy to say. Anyone
// can send a JWT, so nothing in one chooses where keys come from, and no number of them makes
// the verifier ask an issuer more than once in a few seconds. docs/autoscaling.md is the guide.
package identity
