// Package login checks the passwords of salt-api users against an htpasswd file, an LDAP
// directory or PAM, or takes a JWT for an identity of the policy. Salt calls these backends "eauth".
//
// [Open] takes each backend's settings from the auth file. [Backends.Login] passes an attempt
// through the throttle, which slows down guessing, waits for one of the backend's slots, and
// returns the user's name and groups. It tells a refusal from an outage, since only a refusal
// counts as a failed login or ends a session. Clients learn nothing more; the log has the reason.
//
// No password is kept. A login holds a stamp instead, which changes when the password does.
// [Backends.StillKnown] and [Backends.Recheck] compare it, so that a new password, a removed
// account or a lost group ends the sessions that are open.
//
// [AddUser], [RemoveUser] and [ReadUsers] keep the file for `fleetpki user`. PAM needs cgo and
// the build tag "pam".
package login
