// Package keyfile reads and writes unencrypted private keys.
package keyfile

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"go.step.sm/crypto/pemutil"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/durable"
	"github.com/fleetpki/fleetpki/internal/textfile"
)

const maxSize = 64 << 10

// Parse reads the first private key of a PEM text: PKCS#1, PKCS#8 or SEC 1.
// Its errors never quote the text.
func Parse(text []byte) (crypto.Signer, error) {
	for block, rest := pem.Decode(textfile.Normalize(text)); block != nil; block, rest = pem.Decode(rest) {
		if !strings.HasSuffix(block.Type, "PRIVATE KEY") {
			continue
		}
		if strings.HasPrefix(block.Type, "ENCRYPTED") || len(block.Headers) > 0 {
			return nil, errors.New("the key is encrypted; decrypt a copy with `openssl pkey`")
		}
		key, err := pemutil.Parse(pem.EncodeToMemory(block))
		if signer, ok := key.(crypto.Signer); ok && err == nil {
			return signer, nil
		}
	}
	return nil, errors.New("it holds no readable private key in PEM; restore the file from a copy")
}

// Read reads a key file. If there is none, the error matches fs.ErrNotExist.
func Read(path string) (crypto.Signer, error) {
	text, err := textfile.Read(path, maxSize)
	if err != nil {
		return nil, err
	}
	key, err := Parse(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return key, nil
}

// Encode returns a key as PKCS#8 in PEM.
func Encode(key crypto.Signer) ([]byte, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), nil
}

// Write stores a key that only its owner can read.
func Write(path string, key crypto.Signer) error {
	text, err := Encode(key)
	if err != nil {
		return err
	}
	return durable.WriteFile(path, text, 0o600)
}

// ReadOrCreate reads a key file, or makes one of this type if there is none.
func ReadOrCreate(path string, keyType ca.KeyType) (crypto.Signer, error) {
	key, err := Read(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return key, err
	}
	if target, err := os.Readlink(path); err == nil {
		return nil, fmt.Errorf("%s is a link to %s, which is missing; bring that file back, or remove the link to get a new key", path, target)
	}
	if key, err = keyType.Generate(); err != nil {
		return nil, err
	}
	if err := Write(path, key); err != nil {
		return nil, err
	}
	return key, nil
}

// Request returns a PKCS#10 request in DER that only proves possession of key.
func Request(key crypto.Signer) ([]byte, error) {
	return x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
}
