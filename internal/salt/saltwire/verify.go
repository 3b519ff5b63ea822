package saltwire

import (
	"crypto"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"strings"

	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/rsax931"
)

const (
	fixCachedKey  = "if the master's key was meant to change, remove minion_master.pub"
	fixMasterPair = "check that master.pem matches master.pub, and restart the master"
)

// A minion compares master keys as text, without the line breaks.
var lineBreaks = strings.NewReplacer("\r", "", "\n", "")

func (a attempt) verify(data []byte) (Result, error) {
	r, err := decodeReply(data)
	result := r.observed()
	result.TokenSent = a.token != ""
	switch {
	case err != nil:
	case r.notice != "":
		err = fmt.Errorf("%w: it said %.80q; its log has the reason", errDeclined, r.notice)
	case r.signature == "":
		err = fmt.Errorf("%w; upgrade the master to a release that signs its replies", errUnsigned)
	case a.minion.ID == probeID && r.outcome != Refused:
		err = malformed("it does not refuse an invalid id")
	case r.outcome == Accepted:
		err = a.verifyAdmission(r)
		result.Authenticated = err == nil && (a.master.CachedKey != nil || a.master.SigningKey != nil)
	default:
		err = a.verifyEnvelope(r, a.master.CachedKey, fixCachedKey)
		result.Authenticated = err == nil && a.master.CachedKey != nil
	}
	return result, err
}

func (a attempt) verifyAdmission(r reply) error {
	key, err := keystore.ParseKey([]byte(r.load.PubKey))
	if err != nil {
		return fmt.Errorf("%w; check that master.pub holds an RSA key of 2048 bits or more", errMasterKeyInvalid)
	}
	if err := a.master.trust(key, r.load.PubSig); err != nil {
		return err
	}
	if err := a.verifyEnvelope(r, &key, fixMasterPair); err != nil {
		return err
	}
	if _, err := a.openSession(r.load, key); err != nil {
		return err
	}
	return a.verifyToken(r.load.Token, key)
}

func (m Master) trust(key keystore.Key, signature string) error {
	switch {
	case m.SigningKey != nil && signature == "":
		return fmt.Errorf("%w; set master_sign_pubkey on the master, or unset verify_master_pubkey_sign", ErrMasterSignatureMissing)
	case m.SigningKey == nil && signature != "":
		return fmt.Errorf("%w; give the minion master_sign.pub and set verify_master_pubkey_sign", ErrMasterSignatureUnexpected)
	case m.SigningKey != nil:
		if keystore.VerifyMaster(m.SigningKey.Public(), key.Text, signature, m.Hash) != nil {
			return fmt.Errorf("%w; check master_sign.pub, or sign master.pub again with %v and restart the master", ErrMasterSignature, m.Hash)
		}
	case m.CachedKey == nil:
		// First contact: a minion takes the key that it is shown.
	case m.CachedKey.Identity != key.Identity:
		return fmt.Errorf("%w; %s", ErrMasterKeyChanged, fixCachedKey)
	case lineBreaks.Replace(m.CachedKey.Text) != lineBreaks.Replace(key.Text):
		return fmt.Errorf("%w; copy master.pub over minion_master.pub", ErrMasterKeyRespelled)
	}
	return nil
}

// verifyEnvelope checks the outer signature, if there is a key for it, and the nonce.
func (a attempt) verifyEnvelope(r reply, key *keystore.Key, fix string) error {
	if key != nil && !r.signedBy(key.Public(), a.master.Hash) {
		for hash, name := range hashNames {
			if r.signedBy(key.Public(), hash) {
				return fmt.Errorf("%w: %v; set the minion's signing_algorithm to PKCS1v15-%s, or upgrade the master", ErrHash, hash, name)
			}
		}
		return fmt.Errorf("%w; %s", ErrReplySignature, fix)
	}
	if r.load.Nonce != a.nonce {
		return fmt.Errorf("%w; look for something that replays traffic on the way to the master", errNonce)
	}
	return nil
}

func (r reply) signedBy(key *rsa.PublicKey, hash crypto.Hash) bool {
	digest := hash.New()
	digest.Write([]byte(r.signed))
	return rsa.VerifyPKCS1v15(key, hash, digest.Sum(nil), []byte(r.signature)) == nil
}

// openSession returns the session key, still in base64, if the master signed it.
func (a attempt) openSession(load replyLoad, master keystore.Key) ([]byte, error) {
	session, err := a.decrypt(load.AES)
	raw, formErr := base64.StdEncoding.DecodeString(string(session))
	if err != nil || formErr != nil || len(raw) != secretSize {
		return nil, fmt.Errorf("%w; check that the key that the master accepted is this minion's", errSessionKey)
	}
	digest := sha256.Sum256(session)
	signed, err := rsax931.Recover(master.Public(), []byte(load.Sig))
	if err != nil || string(signed) != hex.EncodeToString(digest[:]) {
		return nil, fmt.Errorf("%w; %s", errSessionSignature, fixMasterPair)
	}
	return session, nil
}

func (a attempt) verifyToken(returned string, master keystore.Key) error {
	// After a failover the token was for the previous master, and this one cannot read it.
	if a.token == "" || a.master.CachedKey.Identity != master.Identity {
		return nil
	}
	if returned == "" {
		return fmt.Errorf("%w; %s", errTokenMissing, fixMasterPair)
	}
	token, err := a.decrypt(returned)
	if err != nil || subtle.ConstantTimeCompare(token, []byte(a.token)) != 1 {
		return fmt.Errorf("%w; %s", errToken, fixMasterPair)
	}
	return nil
}

func (a attempt) decrypt(ciphertext string) ([]byte, error) {
	return rsa.DecryptOAEP(a.master.Hash.New(), nil, a.minion.Key, []byte(ciphertext), nil)
}
