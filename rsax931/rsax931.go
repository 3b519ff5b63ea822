package rsax931

import (
	"bytes"
	"crypto/rsa"
	"errors"
	"fmt"

	"filippo.io/bigmod"
)

var (
	// ErrInvalidKey means that a key is incomplete, too short or inconsistent.
	ErrInvalidKey = errors.New("invalid RSA key")
	// ErrMessageTooLong means that a message does not fit into one signature.
	ErrMessageTooLong = errors.New("message too long for the RSA key")
	// ErrVerification means that the key did not make the signature.
	ErrVerification = errors.New("invalid X9.31 signature")
)

// minKeyBits is also the least that crypto/rsa takes.
const minKeyBits = 1024

// Sign returns the signature of msg, which may be up to key.Size()-2 bytes long.
// The result is deterministic and key.Size() bytes long. The private operation
// runs in constant time, and its result is checked before it is returned.
func Sign(key *rsa.PrivateKey, msg []byte) ([]byte, error) {
	if key == nil {
		return nil, fmt.Errorf("%w: it is nil", ErrInvalidKey)
	}
	n, err := modulus(&key.PublicKey)
	if err != nil {
		return nil, err
	}
	if key.D == nil || key.D.Sign() <= 0 || key.D.BitLen() > n.BitLen() {
		return nil, fmt.Errorf("%w: the private exponent is missing or out of range", ErrInvalidKey)
	}
	padded, err := pad(msg, n.Size())
	if err != nil {
		return nil, err
	}
	block, err := bigmod.NewNat().SetBytes(padded, n)
	if err != nil {
		return nil, fmt.Errorf("%w: the padding does not fit %d bits; use a multiple of 8", ErrInvalidKey, n.BitLen())
	}
	// The exponent is as wide as the modulus, so that its length does not show.
	s := bigmod.NewNat().Exp(block, key.D.FillBytes(make([]byte, n.Size())), n)
	// The result of a faulty computation can give the key away.
	if power(s, &key.PublicKey, n).Equal(block) != 1 {
		return nil, fmt.Errorf("%w: its private and public halves do not match", ErrInvalidKey)
	}
	// Each of the two follows from the other, so choosing may take variable time.
	sig, other := s.Bytes(n), negate(s, n).Bytes(n)
	if bytes.Compare(other, sig) < 0 {
		return other, nil
	}
	return sig, nil
}

// Recover returns the message inside sig, or an error matching [ErrVerification].
// Like OpenSSL it takes both s and n-s, so a signature is not a unique identifier.
func Recover(key *rsa.PublicKey, sig []byte) ([]byte, error) {
	n, err := modulus(key)
	if err != nil {
		return nil, err
	}
	if len(sig) != n.Size() {
		return nil, fmt.Errorf("%w: it has %d bytes, and this key makes %d", ErrVerification, len(sig), n.Size())
	}
	s, err := bigmod.NewNat().SetBytes(sig, n)
	if err != nil {
		return nil, ErrVerification
	}
	r := power(s, key, n)
	block := r.Bytes(n)
	if block[len(block)-1]&0x0F != trailer&0x0F {
		block = negate(r, n).Bytes(n)
	}
	return unpad(block)
}

func modulus(key *rsa.PublicKey) (*bigmod.Modulus, error) {
	switch {
	case key == nil || key.N == nil:
		return nil, fmt.Errorf("%w: it has no modulus", ErrInvalidKey)
	case key.N.BitLen() < minKeyBits:
		return nil, fmt.Errorf("%w: it has %d bits, fewer than %d", ErrInvalidKey, key.N.BitLen(), minKeyBits)
	case key.N.Sign() < 0 || key.N.Bit(0) == 0 || key.E < 3 || key.E%2 == 0:
		return nil, fmt.Errorf("%w: the modulus or exponent is impossible for RSA", ErrInvalidKey)
	}
	return bigmod.NewModulus(key.N.Bytes())
}

// power is the public operation.
func power(x *bigmod.Nat, key *rsa.PublicKey, n *bigmod.Modulus) *bigmod.Nat {
	return bigmod.NewNat().ExpShortVarTime(x, uint(key.E), n)
}

func negate(x *bigmod.Nat, n *bigmod.Modulus) *bigmod.Nat {
	return bigmod.NewNat().ExpandFor(n).Sub(x, n)
}

// A block is "6B BB…BB BA message CC", or "6A message CC" if the message fills it.
const (
	headerFull   = 0x6A
	headerPadded = 0x6B
	filler       = 0xBB
	fillerEnd    = 0xBA
	trailer      = 0xCC
)

func pad(msg []byte, size int) ([]byte, error) {
	spare := size - 2 - len(msg)
	if spare < 0 {
		return nil, fmt.Errorf("%w: %d bytes, and %d fit; sign a digest", ErrMessageTooLong, len(msg), size-2)
	}
	block := bytes.Repeat([]byte{filler}, size)
	if spare == 0 {
		block[0] = headerFull
	} else {
		block[0], block[spare] = headerPadded, fillerEnd
	}
	copy(block[spare+1:], msg)
	block[size-1] = trailer
	return block, nil
}

func unpad(block []byte) ([]byte, error) {
	header, body, last := block[0], block[1:len(block)-1], block[len(block)-1]
	if last != trailer {
		return nil, ErrVerification
	}
	if header == headerFull {
		return body, nil
	}
	padding, msg, found := bytes.Cut(body, []byte{fillerEnd})
	if header != headerPadded || !found || bytes.Count(padding, []byte{filler}) != len(padding) {
		return nil, ErrVerification
	}
	return msg, nil
}
