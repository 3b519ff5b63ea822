// Package servercert keeps the server certificates of authorities and frontends.
//
// [Certificates] holds those of one process, as files in its data directory, and gives its
// listeners a TLS configuration that always shows the current ones with the current chain.
// The owner has them issued and renewed: an authority by its own signer, a frontend over gRPC.
package servercert
