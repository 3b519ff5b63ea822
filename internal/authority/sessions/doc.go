// Package sessions keeps the logins to the salt-api, and who started each job.
//
// They are in the store, so that they outlast a restart and hold at every authority of a
// database. Of a session token only the hash is kept. The salt-api checks the password
// and the ACL; nothing here authorizes anything.
package sessions
