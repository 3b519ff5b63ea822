// Package offline works on a data directory at rest: it makes a CA, restores one
// from a backup, moves its store to PostgreSQL, and takes Puppet Server's CA
// directory in and out. Package cadir knows the files of that directory.
//
// All but the export and the dry run of an import take the directory's lock, so no
// authority can run there meanwhile. The export asks a running authority for the
// records, and needs the directory only for the CA's key.
//
// Init, restore and import change all or nothing. They write to a staging store,
// then put the keys in place, and install the staging store last. Until then the
// directory is as it was, so a command that was killed can simply be run again.
//
// Nothing here passes the admission decision. An import records what another CA
// has already issued, and a restore what this one had. An import into a directory
// that has the same CA merges, and never undoes a decision made here: what the
// source has since issued to a name that was revoked here is recorded as revoked.
package offline
