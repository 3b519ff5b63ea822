// Package signer holds the CA's private keys, and signs with them. It decides nothing: its callers have.
//
// The [Keyring] finds each key in custody and checks it against its certificate. It needs
// no running authority. The [Signer] adds the store and the clock:
//
//   - A certificate is signed outside the store's write lock, since a PKCS#11 token may be
//     slow. The result is [Unrecorded], and must not leave the process until a change has
//     checked the decision again and recorded it. Only [Signer.SignHost] signs for a host.
//   - A revocation is committed first, and [Signer.RefreshCRLs] then signs the list.
//     Callers that arrive during one signing share the next.
//   - OCSP responses are signed on demand, and reused for some minutes.
//
// The keys are tried in the background, so that no health check waits for one. A client
// is told only that a key failed; the log and the findings say why.
package signer
