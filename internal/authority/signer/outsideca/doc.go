// Package outsideca reads and checks what a CA outside fleetpki has signed.
//
// Such files come as PEM, DER or PKCS#7, in any order and under any label, so they are told
// apart by their content. [Read] finds the certificate for our key and its path to a root,
// picks the newest CRL of each CA above it, and refuses a chain under which a fleet would not work.
package outsideca
