// Package acl decides what a salt-api user may run, from external_auth rules in Salt's syntax.
// The masters see one service account, so this is the only check of each user's rights.
// docs/salt-api-access.md is the reference.
//
// [Load] parses the rules once into a [Policy], which never changes. It refuses a malformed
// rule, and review.go refuses or warns about a dangerous one. [Policy.For] picks the [Rights]
// of one login. Rules only grant: a rule names functions, and may limit their arguments and
// the minions that they run on, which is its scope.
//
// [Rights.Authorize] checks a call. Under a scope it expands the call's target (target.go) over
// the accepted keys, and rewrites it to the ids that it checked, so that no minion can join
// in by reading the target differently or by claiming a grain.
package acl
