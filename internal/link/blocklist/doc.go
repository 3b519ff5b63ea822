// Package blocklist keeps the names that are blocked at one frontend, as one file each in its directory.
//
// `fleetpki block` writes there and the frontend reads, so a block needs neither the authority nor a
// frontend that runs, and outlives both. No two writers share a file, so there is no lock.
package blocklist
