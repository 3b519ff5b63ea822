package saltwire

import (
	"crypto"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"encoding/hex"
	"strings"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/rsax931"
)

// Binary fields are strings here, which decode from both str and bin.
type envelope struct {
	Load msgpack.RawMessage `msgpack:"load"`
	Sig  string             `msgpack:"sig"`
}

type replyLoad struct {
	Ret    msgpack.RawMessage `msgpack:"ret"`
	Nonce  string             `msgpack:"nonce"`
	PubKey string             `msgpack:"pub_key"`
	PubSig string             `msgpack:"pub_sig"`
	AES    string             `msgpack:"aes"`
	Sig    string             `msgpack:"sig"`
	Token  string             `msgpack:"token"`
}

// reply is decoded, and not yet checked.
type reply struct {
	load replyLoad
	// signed has the bytes of load that signature covers. An unsigned reply has neither.
	signed, signature string
	outcome           Outcome
	notice            string
}

func decodeReply(data []byte) (reply, error) {
	if notice, ok := decodeAs[string](data); ok && notice != "" {
		return reply{notice: notice}, nil
	}
	outer, ok := decodeAs[envelope](data)
	if !ok {
		return reply{}, malformed("it is no msgpack map")
	}
	var r reply
	// Only a signed load is packed twice. An unsigned one may lack the envelope too.
	if packed, ok := decodeAs[string](outer.Load); ok {
		r.signed, r.signature, data = packed, outer.Sig, []byte(packed)
	} else if len(outer.Load) > 0 {
		data = outer.Load
	}
	if r.load, ok = decodeAs[replyLoad](data); !ok {
		return reply{}, malformed("its load is not that of a sign-in")
	}
	r.outcome, r.notice = r.load.decision()
	if r.outcome == "" && r.notice == "" {
		return reply{}, malformed("it holds no decision")
	}
	return r, nil
}

func (l replyLoad) decision() (outcome Outcome, notice string) {
	if len(l.Ret) == 0 && l.PubKey != "" {
		return Accepted, ""
	}
	if wait, ok := decodeAs[bool](l.Ret); ok {
		if wait {
			return Pending, ""
		}
		return Refused, ""
	}
	if notice, _ = decodeAs[string](l.Ret); notice == string(Full) {
		return Full, ""
	}
	return "", notice
}

func (r reply) observed() Result {
	result := Result{Outcome: r.outcome, Notice: r.notice}
	if r.outcome == Accepted {
		result.MasterKey, result.MasterSignature = r.load.PubKey, r.load.PubSig
	}
	return result
}

func decodeAs[T bool | string | envelope | replyLoad](data []byte) (value T, ok bool) {
	ok = isWhole(data) && msgpack.Unmarshal(data, &value) == nil
	return value, ok
}

func malformed(cause string) error {
	return errkind.WithFix("check that the address is a Salt master's ret_port", "%w: %s", errMalformed, cause)
}

const (
	fixCachedKey  = "if the master's key was meant to change, remove minion_master.pub"
	fixMasterPair = "check that master.pem matches master.pub, and restart the master"
)

// A minion compares master keys as text, without the line breaks.
var lineBreaks = strings.NewReplacer("\r", "", "\n", "")

func (a attempt) verify(data []byte) (Result, error) {
	r, err := decodeReply(data)
	result := r.observed()
	switch {
	case err != nil:
	case r.notice != "":
		err = errkind.WithFix("its log has the reason", "%w: it said %.80q", errDeclined, r.notice)
	case r.signature == "":
		err = errkind.WithFix("upgrade the master to a release that signs its replies", "%w", errUnsigned)
	case a.minion.ID == probeID && r.outcome != Refused:
		err = malformed("it does not refuse an invalid id")
	case r.outcome == Accepted:
		err = a.verifyAcceptance(r)
	default:
		err = a.verifyEnvelope(r, a.master.CachedKey, fixCachedKey)
	}
	return result, err
}

func (a attempt) verifyAcceptance(r reply) error {
	key, err := keystore.ParseKey([]byte(r.load.PubKey))
	if err != nil {
		return errkind.WithFix("check that master.pub holds an RSA key of 2048 bits or more", "%w", errMasterKeyInvalid)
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
		return errkind.WithFix("set master_sign_pubkey on the master, or unset verify_master_pubkey_sign", "%w", ErrMasterSignatureMissing)
	case m.SigningKey == nil && signature != "":
		return errkind.WithFix("give the minion master_sign.pub and set verify_master_pubkey_sign", "%w", ErrMasterSignatureUnexpected)
	case m.SigningKey != nil:
		if keystore.VerifyMaster(m.SigningKey.Public(), key.Text, signature, m.Hash) != nil {
			return errkind.WithFix("check master_sign.pub, or sign master.pub again with "+m.Hash.String()+" and restart the master", "%w", ErrMasterSignature)
		}
	case m.CachedKey == nil:
		// First contact: a minion takes the key that it is shown.
	case m.CachedKey.Identity != key.Identity:
		return errkind.WithFix(fixCachedKey, "%w", ErrMasterKeyChanged)
	case lineBreaks.Replace(m.CachedKey.Text) != lineBreaks.Replace(key.Text):
		return errkind.WithFix("copy master.pub over minion_master.pub", "%w", ErrMasterKeyRespelled)
	}
	return nil
}

// verifyEnvelope checks the outer signature, if there is a key for it, and the nonce.
func (a attempt) verifyEnvelope(r reply, key *keystore.Key, fix string) error {
	if key != nil && !r.signedBy(key.Public(), a.master.Hash) {
		for hash, name := range hashNames {
			if r.signedBy(key.Public(), hash) {
				return errkind.WithFix("set the minion's signing_algorithm to PKCS1v15-"+name+", or upgrade the master", "%w: %v", ErrHash, hash)
			}
		}
		return errkind.WithFix(fix, "%w", ErrReplySignature)
	}
	if r.load.Nonce != a.nonce {
		return errkind.WithFix("look for something that replays traffic on the way to the master", "%w", errNonce)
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
		return nil, errkind.WithFix("check that the key that the master accepted is this minion's", "%w", errSessionKey)
	}
	digest := sha256.Sum256(session)
	signed, err := rsax931.Recover(master.Public(), []byte(load.Sig))
	if err != nil || string(signed) != hex.EncodeToString(digest[:]) {
		return nil, errkind.WithFix(fixMasterPair, "%w", errSessionSignature)
	}
	return session, nil
}

func (a attempt) verifyToken(returned string, master keystore.Key) error {
	// After a failover the sign-in token was for the previous master, and this one cannot read it.
	if a.token == "" || a.master.CachedKey.Identity != master.Identity {
		return nil
	}
	if returned == "" {
		return errkind.WithFix(fixMasterPair, "%w", errTokenMissing)
	}
	token, err := a.decrypt(returned)
	if err != nil || subtle.ConstantTimeCompare(token, []byte(a.token)) != 1 {
		return errkind.WithFix(fixMasterPair, "%w", errToken)
	}
	return nil
}

func (a attempt) decrypt(ciphertext string) ([]byte, error) {
	return rsa.DecryptOAEP(a.master.Hash.New(), nil, a.minion.Key, []byte(ciphertext), nil)
}
