package ca

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// KeyType is an algorithm and a size.
type KeyType string

// The key types that a CA can be made with.
const (
	ECP256  KeyType = "ec-p256"
	ECP384  KeyType = "ec-p384"
	RSA2048 KeyType = "rsa-2048"
	RSA3072 KeyType = "rsa-3072"
	RSA4096 KeyType = "rsa-4096"

	// DefaultKeyType is RSA because Puppet Server cannot take an ECDSA CA back.
	DefaultKeyType = RSA3072
)

const minRSABits, maxRSABits = 2048, 8192

var (
	curves  = map[KeyType]elliptic.Curve{ECP256: elliptic.P256(), ECP384: elliptic.P384()}
	rsaBits = map[KeyType]int{RSA2048: 2048, RSA3072: 3072, RSA4096: 4096}
)

// ParseKeyType reads the name of a key type, in any letter case.
func ParseKeyType(name string) (KeyType, error) {
	t := KeyType(strings.ToLower(name))
	if curves[t] == nil && rsaBits[t] == 0 {
		return "", fmt.Errorf("unknown key type %q; use %s, %s, %s, %s or %s", name, ECP256, ECP384, RSA2048, RSA3072, RSA4096)
	}
	return t, nil
}

// Generate makes a private key of this type.
func (t KeyType) Generate() (crypto.Signer, error) {
	t, err := ParseKeyType(string(t))
	if err != nil {
		return nil, err
	}
	if curve := curves[t]; curve != nil {
		return ecdsa.GenerateKey(curve, rand.Reader)
	}
	return rsa.GenerateKey(rand.Reader, rsaBits[t])
}

// KeyTypeOf names the type of a key, which need not be one that Generate makes.
func KeyTypeOf(key crypto.PublicKey) KeyType {
	switch key := key.(type) {
	case *rsa.PublicKey:
		return KeyType(fmt.Sprintf("rsa-%d", key.N.BitLen()))
	case *ecdsa.PublicKey:
		return KeyType(fmt.Sprintf("ec-p%d", key.Params().BitSize))
	default:
		return "unknown"
	}
}

// SameKey reports whether a and b are the same public key.
func SameKey(a, b crypto.PublicKey) bool {
	key, ok := a.(interface{ Equal(crypto.PublicKey) bool })
	return ok && key.Equal(b)
}

func checkPublicKey(key crypto.PublicKey) error {
	switch key := key.(type) {
	case *rsa.PublicKey:
		if bits := key.N.BitLen(); bits < minRSABits || bits > maxRSABits {
			return fmt.Errorf("its RSA key has %d bits; make one of %d to %d", bits, minRSABits, maxRSABits)
		}
	case *ecdsa.PublicKey:
		if !slices.Contains([]elliptic.Curve{elliptic.P256(), elliptic.P384(), elliptic.P521()}, key.Curve) {
			return fmt.Errorf("its key is on curve %s; use P-256, P-384 or P-521", key.Params().Name)
		}
	default:
		return errors.New("its key is neither RSA nor ECDSA; make one of those")
	}
	return nil
}
