package saltwiretest

import (
	"cmp"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/rsax931"
)

// PublishPort is what an admission names. Nothing listens there.
const PublishPort = 4505

// Load is the signed part of a reply.
type Load struct {
	Ret         msgpack.RawMessage `msgpack:"ret,omitempty"`
	Nonce       string             `msgpack:"nonce"`
	PubKey      string             `msgpack:"pub_key,omitempty"`
	PubSig      string             `msgpack:"pub_sig,omitempty"`
	PublishPort int                `msgpack:"publish_port,omitempty"`
	AES         []byte             `msgpack:"aes,omitempty"`
	Sig         []byte             `msgpack:"sig,omitempty"`
	Token       []byte             `msgpack:"token,omitempty"`
}

func (c Config) reply(request Request) ([]byte, error) {
	if c.Raw != nil {
		return c.Raw, nil
	}
	c.Hash = cmp.Or(c.Hash, crypto.SHA1)
	load, err := c.decide(request)
	if err != nil {
		return nil, err
	}
	load.Nonce = request.Nonce
	if c.Edit != nil {
		c.Edit(&load)
	}
	packed, err := msgpack.Marshal(load)
	if err != nil {
		return nil, err
	}
	digest := c.Hash.New()
	digest.Write(packed)
	signature, err := rsa.SignPKCS1v15(nil, c.Key, c.Hash, digest.Sum(nil))
	if err != nil {
		return nil, err
	}
	return msgpack.Marshal(map[string]string{"enc": "clear", "load": string(packed), "sig": string(signature)})
}

func (c Config) decide(request Request) (load Load, err error) {
	switch {
	case c.State == Rejected || keystore.CheckID(request.ID) != nil:
		load.Ret, err = msgpack.Marshal(false)
	case c.State == Pending:
		load.Ret, err = msgpack.Marshal(true)
	case c.State == Full:
		load.Ret, err = msgpack.Marshal("full")
	default:
		return c.admit(request)
	}
	return load, err
}

func (c Config) admit(request Request) (Load, error) {
	minion, err := keystore.ParseKey([]byte(request.Pub))
	if err != nil {
		return Load{}, err
	}
	encrypt := func(secret []byte) ([]byte, error) {
		return rsa.EncryptOAEP(c.Hash.New(), rand.Reader, minion.Public(), secret, nil)
	}
	session := base64.StdEncoding.AppendEncode(nil, make([]byte, 56))
	text, textErr := keystore.PublicText(&c.Key.PublicKey)
	aes, aesErr := encrypt(session)
	sig, sigErr := rsax931.Sign(c.Key, fmt.Appendf(nil, "%x", sha256.Sum256(session)))
	load := Load{PubKey: cmp.Or(c.KeyText, text), PubSig: c.Signature, PublishPort: PublishPort, AES: aes, Sig: sig}
	if token, unreadable := rsa.DecryptOAEP(c.Hash.New(), nil, c.Key, request.Token, nil); unreadable == nil {
		load.Token, err = encrypt(token)
	}
	return load, errors.Join(textErr, aesErr, sigErr, err)
}
