// Package keyfile reads and writes private keys, and reads the certificates kept beside them.
//
// It reads the PEM forms that OpenSSL, Puppet and Salt write, also encrypted ones, and
// writes PKCS#8 that only its owner can read. No error quotes a key.
package keyfile
