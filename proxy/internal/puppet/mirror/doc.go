// Package mirror keeps the ssldir of a compiler, and sees that the compiler runs on it.
//
// The [Mirror] writes the CA bundle, the CRLs, the certificate and the key. After each
// round it hands a snapshot of those files to its reloader, which works on a goroutine
// of its own, so that no file waits for a compiler.
//
// The reloader compares that snapshot with the ledger of what the compiler last loaded,
// and with what a TLS handshake shows. If a reload is due, it waits for a lease from the
// authority, so that compilers reload one at a time, and runs the reload command. A CRL
// counts as in force only when a witness has seen that the compiler took it in.
package mirror
