package keystore

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	_ "crypto/sha1" //nolint:gosec // The minion chooses the hash, and this is its default.
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
)

// ErrSignature means that a master's key does not carry the signature of master_sign.
var ErrSignature = errors.New("the signature does not match the master's key")

// PublicText returns a key as Salt writes master.pub and master_sign.pub.
func PublicText(key *rsa.PublicKey) (string, error) {
	der, err := x509.MarshalPKIXPublicKey(key)
	return string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der})), err
}

// MasterText returns what master.pub must hold for one signature to serve every
// release of Salt: some send the file as it is, others trimmed and with LF.
// It is written afresh, so that a signature covers the key and nothing else.
func MasterText(key Key) (string, error) {
	text, err := PublicText(key.public)
	return trim(text), err
}

// SignMaster returns the line for master_pubkey_signature. The minions choose
// hash: SHA-1 by default, and SHA-224 with signing_algorithm.
func SignMaster(signer crypto.Signer, text string, hash crypto.Hash) (string, error) {
	if _, ok := signer.Public().(*rsa.PublicKey); !ok {
		return "", errors.New("the master_sign key must be RSA, as minions verify no other")
	}
	digest, err := masterDigest(text, hash)
	if err != nil {
		return "", err
	}
	signature, err := signer.Sign(rand.Reader, digest, hash)
	return base64.StdEncoding.EncodeToString(signature), err
}

// VerifyMaster checks a line of master_pubkey_signature over exactly text, as a minion does.
func VerifyMaster(signing *rsa.PublicKey, text, line string, hash crypto.Hash) error {
	digest, err := masterDigest(text, hash)
	if err != nil {
		return err
	}
	signature, err := base64.StdEncoding.DecodeString(trim(line))
	if err != nil || rsa.VerifyPKCS1v15(signing, hash, digest, signature) != nil {
		return ErrSignature
	}
	return nil
}

func masterDigest(text string, hash crypto.Hash) ([]byte, error) {
	if hash != crypto.SHA1 && hash != crypto.SHA224 {
		return nil, fmt.Errorf("minions verify SHA-1 and SHA-224, not %v", hash)
	}
	h := hash.New()
	h.Write([]byte(text))
	return h.Sum(nil), nil
}
