package puppetfront

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"path/filepath"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

const (
	certificateFile = "fleetpki-frontend.pem"
	keyFile         = "compiler-client-key.pem"
)

// OpenIdentity returns the certificate that the frontend in dir shows to its
// compiler, and makes it if need be.
//
// It is self-signed. A compiler believes the identity headers of any client that
// completes its handshake, so it must trust this one certificate and not the
// fleet's CA, under which every agent has one. It is trusted for as long as the
// compiler has the file, so it has no end and outlasts every rotation of the CA.
func OpenIdentity(dir string) (*tls.Certificate, error) {
	keyPath, path := filepath.Join(dir, keyFile), filepath.Join(dir, certificateFile)
	key, err := keyfile.ReadOrCreate(keyPath, ca.ECP256)
	if err != nil {
		return nil, err
	}
	if held, err := keyfile.ReadCertificates(path); err == nil && len(held) == 1 && sameKey(key.Public(), held[0].PublicKey) {
		return &tls.Certificate{Certificate: [][]byte{held[0].Raw}, Leaf: held[0], PrivateKey: key}, nil
	}
	template := &x509.Certificate{
		// Without a common name it is no host, so a compiler that ignores the
		// headers takes each request for an anonymous one.
		Subject:   pkix.Name{Organization: []string{"fleetpki frontend"}},
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, time.December, 31, 23, 59, 59, 0, time.UTC),
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}, BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: [][]byte{der}, Leaf: cert, PrivateKey: key}, durable.WriteFile(path, ca.EncodeCertificates(cert), 0o644)
}

func sameKey(a, b crypto.PublicKey) bool {
	key, ok := a.(interface{ Equal(crypto.PublicKey) bool })
	return ok && key.Equal(b)
}
