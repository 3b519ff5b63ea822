package keyfile

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"go.step.sm/crypto/pemutil"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	maxSize             = 64 << 10
	maxCertificatesSize = 1 << 20
)

var (
	// ErrEncrypted is for a key that needs a passphrase where none is taken.
	ErrEncrypted = errors.New("the key is encrypted; decrypt a copy with `openssl pkey`")
	// ErrPassphrase is for a key that a passphrase does not open. The format
	// cannot tell that from damage.
	ErrPassphrase = errors.New("the passphrase is wrong, or the file is damaged")
)

// Parse reads the first private key of a PEM text: PKCS#1, PKCS#8 or SEC 1.
// Its errors never quote the text.
func Parse(text []byte) (crypto.Signer, error) { return Decrypt(text, "") }

// Decrypt is Parse for a key that may be encrypted.
func Decrypt(text []byte, passphrase string) (crypto.Signer, error) {
	for block, rest := pem.Decode(textfile.Normalize(text)); block != nil; block, rest = pem.Decode(rest) {
		if !strings.HasSuffix(block.Type, "PRIVATE KEY") {
			continue
		}
		var options []pemutil.Options
		encrypted := strings.HasPrefix(block.Type, "ENCRYPTED") || len(block.Headers) > 0
		if encrypted {
			if passphrase == "" {
				return nil, ErrEncrypted
			}
			options = append(options, pemutil.WithPassword([]byte(passphrase)))
		}
		if key := parsePSS(block.Bytes); key != nil {
			return key, nil
		}
		key, err := pemutil.Parse(pem.EncodeToMemory(block), options...)
		switch signer, ok := key.(crypto.Signer); {
		case ok && err == nil:
			return signer, nil
		case encrypted && err != nil && strings.Contains(err.Error(), "unsupported encrypted PEM"):
			return nil, errors.New("its kind of encryption is not supported; convert it with `openssl pkcs8 -topk8 -v2 aes256`")
		case encrypted:
			return nil, ErrPassphrase
		}
	}
	return nil, errors.New("it holds no readable private key in PEM; restore the file from a copy")
}

// parsePSS returns an RSA key that PKCS#8 declares to be for PSS alone, which Go does not read, or nil.
func parsePSS(der []byte) *rsa.PrivateKey {
	var wrapped struct {
		Version   int
		Algorithm pkix.AlgorithmIdentifier
		Key       []byte
	}
	if _, err := asn1.Unmarshal(der, &wrapped); err != nil || wrapped.Algorithm.Algorithm.String() != "1.2.840.113549.1.1.10" {
		return nil
	}
	key, _ := x509.ParsePKCS1PrivateKey(wrapped.Key)
	return key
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

// Encrypt is Encode with PBKDF2 and AES-256, unless the passphrase is empty.
func Encrypt(key crypto.Signer, passphrase string) ([]byte, error) {
	if passphrase == "" {
		return Encode(key)
	}
	block, err := pemutil.Serialize(key, pemutil.WithPKCS8(true), pemutil.WithPassword([]byte(passphrase)))
	if err != nil {
		return nil, err
	}
	return pem.EncodeToMemory(block), nil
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

// ReadCertificates reads a PEM file of certificates.
func ReadCertificates(path string) ([]*x509.Certificate, error) {
	text, err := textfile.Read(path, maxCertificatesSize)
	if err != nil {
		return nil, err
	}
	certs, err := ca.ParseCertificates(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w; restore the file, or remove it to have it made again", path, err)
	}
	return certs, nil
}

// Passfile is the file that Puppet encrypts a host's key through, if it exists. The zero value is none.
type Passfile string

// PassfileOf returns where Puppet looks for one.
func PassfileOf(ssldir string) Passfile {
	return Passfile(filepath.Join(ssldir, "private", "password"))
}

// Password is every byte of the file, even a final newline, because Puppet reads it so.
// It is empty if there is no file.
func (p Passfile) Password() (string, error) {
	if p == "" {
		return "", nil
	}
	password, err := textfile.ReadRegular(string(p))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(password), err
}

// Parse reads a key as Puppet does. If the password is at fault, the error
// matches ErrEncrypted or ErrPassphrase.
func (p Passfile) Parse(text []byte) (crypto.Signer, error) {
	key, err := Parse(text)
	if p == "" || !errors.Is(err, ErrEncrypted) {
		return key, err
	}
	password, err := p.Password()
	if err != nil {
		return nil, err
	}
	switch key, err = Decrypt(text, password); {
	case errors.Is(err, ErrEncrypted):
		return nil, fmt.Errorf("%s is missing or empty, and %w", p, err)
	case errors.Is(err, ErrPassphrase):
		return nil, fmt.Errorf("%s does not open the key: %w; Puppet counts every byte of that file, even a final newline", p, err)
	}
	return key, err
}
