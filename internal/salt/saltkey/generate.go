package saltkey

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	// DefaultKeySize is Salt's default, and the least that the authority takes.
	DefaultKeySize = 2048
	maxKeySize     = 16384
)

// Pair is the content of a minion.pem and its minion.pub, which Salt writes without a final newline.
type Pair struct{ Private, Public string }

// CheckKeySize refuses a size that the authority would not accept from a minion.
func CheckKeySize(bits int) error {
	if bits < DefaultKeySize || bits > maxKeySize {
		return errkind.Invalid.Errorf("the keysize must be from %d to %d, not %d", DefaultKeySize, maxKeySize, bits)
	}
	return nil
}

// Generate makes an RSA key pair, and stores nothing.
func Generate(bits int) (Pair, error) {
	if err := CheckKeySize(bits); err != nil {
		return Pair{}, err
	}
	key, err := rsa.GenerateKey(rand.Reader, bits)
	if err != nil {
		return Pair{}, err
	}
	public, err := keystore.PublicText(&key.PublicKey)
	private := pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})
	return Pair{Private: strings.TrimSpace(string(private)), Public: strings.TrimSpace(public)}, err
}
