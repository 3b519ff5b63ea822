package saltwire

import (
	"cmp"
	"context"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"math/big"
	"time"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/keystore"
)

// defaultTimeout is the limit for a [Master] that sets none.
const defaultTimeout = 10 * time.Second

// Master is a master as one minion knows it.
type Master struct {
	// Address is HOST:PORT, where the port is ret_port, normally 4506.
	Address string
	// CachedKey is minion_master.pub, or nil on first contact.
	CachedKey *keystore.Key
	// SigningKey is master_sign.pub, or nil without verify_master_pubkey_sign.
	// With it the signature is always checked, as with always_verify_signature.
	SigningKey *keystore.Key
	// Hash serves both encryption and signatures: SHA-1, the default, or SHA-224.
	Hash crypto.Hash
	// Timeout limits the whole exchange, from the name lookup to the reply.
	Timeout time.Duration
}

// Minion is who signs in.
type Minion struct {
	ID string
	// PublicText is minion.pub. It is sent as it is, since masters compare text.
	PublicText string
	// Key is minion.pem.
	Key *rsa.PrivateKey
}

// Outcome is a master's decision. It is empty if no reply held one.
type Outcome string

const (
	// Accepted means that the master sent its session key.
	Accepted Outcome = "accepted"
	// Pending means that the key waits for a decision.
	Pending Outcome = "pending"
	// Refused covers a rejected id, a denied key and a key that the master
	// cannot read. The reply does not tell them apart.
	Refused Outcome = "refused"
	// Full means that the master has reached max_minions.
	Full Outcome = "full"
)

// Result is what a reply said, whether or not it passed the checks. It holds no
// secret. Its texts come from the network: escape them before printing.
type Result struct {
	Outcome Outcome
	// MasterKey is the text of pub_key, which comes only with Accepted.
	MasterKey string
	// MasterSignature is pub_sig, for [keystore.VerifyMaster], or empty if absent.
	MasterSignature string
	// Notice is what the master said in place of a decision, such as "bad load".
	Notice string
}

// SignIn signs in once. Pending, Refused and Full are outcomes, not errors.
//
// It leaves the traces that a minion would: an unknown id becomes pending, and
// a key that differs from the master's copy is filed as denied.
func SignIn(ctx context.Context, master Master, minion Minion) (Result, error) {
	if err := minion.check(); err != nil {
		return Result{}, err
	}
	return ask(ctx, master, minion)
}

// Probe tests that a master answers and, if there is a CachedKey, that it holds
// that key. It signs in under an id that no master takes, so it changes nothing
// there, needs no minion's keys, and its outcome is Refused.
func Probe(ctx context.Context, master Master) (Result, error) {
	minion, err := nobody()
	if err != nil {
		return Result{}, err
	}
	return ask(ctx, master, minion)
}

func ask(ctx context.Context, master Master, minion Minion) (Result, error) {
	a := newAttempt(master, minion)
	request, err := a.request()
	if err != nil {
		return Result{}, err
	}
	answer, err := exchange(ctx, a.master, request)
	if err != nil {
		return Result{}, err
	}
	return a.verify(answer)
}

// Ping asks a worker of the master at address for an echo, which it neither logs nor puts on its bus.
func Ping(ctx context.Context, address string, timeout time.Duration) error {
	request, err := msgpack.Marshal(map[string]any{"enc": "clear", "load": map[string]string{"cmd": "ping"}})
	if err == nil {
		_, err = exchange(ctx, Master{Address: address, Timeout: timeout}, request)
	}
	return err
}

// errKeyPair means that nothing was sent, since the minion could not decrypt the reply.
// A bad id or public key matches [keystore.ErrInvalidID] or [keystore.ErrInvalidKey] instead.
var errKeyPair = errors.New("minion.pem does not match minion.pub")

// No decision came back. A cancelled call returns its context's error instead.
var (
	// ErrUnreachable means that no connection was made.
	ErrUnreachable = errors.New("cannot connect to the master")
	// errHandshake means that something listens, but is no ZeroMQ request port.
	errHandshake = errors.New("no ZeroMQ handshake")
	// ErrNoReply means that the master took the request and stayed silent or hung up.
	ErrNoReply = errors.New("the master did not reply")
	// errTooLarge means that the peer announced far more than a sign-in takes.
	errTooLarge = errors.New("the reply is too large")
	// errMalformed means that the reply does not have the form of a sign-in reply.
	errMalformed = errors.New("malformed reply")
	// errDeclined means that the master answered with a notice, such as "bad load".
	errDeclined = errors.New("the master declined the request")
)

// A check failed. They run in this order, and the first failure is returned.
var (
	// errUnsigned means that the reply has no signature, and so proves nothing.
	errUnsigned = errors.New("the reply is not signed")
	// errMasterKeyInvalid means that pub_key is no usable RSA key.
	errMasterKeyInvalid = errors.New("the master's key is unusable")
	// ErrMasterSignatureMissing means that there is a SigningKey, and no pub_sig.
	ErrMasterSignatureMissing = errors.New("the master sent no signature of its key")
	// ErrMasterSignatureUnexpected means that there is a pub_sig, and no SigningKey.
	ErrMasterSignatureUnexpected = errors.New("the master signs its key, and the minion does not verify it")
	// ErrMasterSignature means that pub_sig does not verify.
	ErrMasterSignature = errors.New("the signature of the master's key does not verify")
	// ErrMasterKeyChanged means that pub_key is not the cached key.
	ErrMasterKeyChanged = errors.New("the master's key has changed")
	// ErrMasterKeyRespelled means that pub_key is the cached key, in other text.
	ErrMasterKeyRespelled = errors.New("the cached master key is spelled differently")
	// ErrHash means that the master signed the reply with the other hash.
	ErrHash = errors.New("the master answers with another hash")
	// ErrReplySignature means that the outer signature does not verify.
	ErrReplySignature = errors.New("the reply's signature does not verify")
	// errNonce means that the reply answers another request.
	errNonce = errors.New("the reply does not echo the nonce")
	// errSessionKey means that aes does not decrypt to a session key.
	errSessionKey = errors.New("cannot decrypt the session key")
	// errSessionSignature means that the inner X9.31 signature does not verify.
	errSessionSignature = errors.New("the session key's signature does not verify")
	// errTokenMissing means that the master could not decrypt the sign-in token.
	errTokenMissing = errors.New("the master did not return the token")
	// errToken means that the sign-in token came back altered.
	errToken = errors.New("the master returned another token")
)

const (
	protocolVersion = 3
	nonceSize       = 16
	// secretSize is the size of a sign-in token or session key before base64.
	secretSize = 56
	// probeID has a slash, for which a master refuses it before touching its disk.
	probeID = "probe/"
)

// hashNames has the hashes that Salt knows, as it spells them.
var hashNames = map[crypto.Hash]string{crypto.SHA1: "SHA1", crypto.SHA224: "SHA224"}

type request struct {
	Enc     string      `msgpack:"enc"`
	Version int         `msgpack:"version"`
	Load    requestLoad `msgpack:"load"`
}

type requestLoad struct {
	Cmd     string `msgpack:"cmd"`
	ID      string `msgpack:"id"`
	Pub     string `msgpack:"pub"`
	Nonce   string `msgpack:"nonce"`
	Token   []byte `msgpack:"token,omitempty"`
	EncAlgo string `msgpack:"enc_algo"`
	SigAlgo string `msgpack:"sig_algo"`
}

// check refuses what would raise an exception in a master, whose worker would
// then stay stuck until a restart.
func (m Minion) check() error {
	if err := keystore.CheckID(m.ID); err != nil {
		return err
	}
	public, err := keystore.ParseKey([]byte(m.PublicText))
	if err != nil {
		return err
	}
	if m.Key == nil || m.Key.N == nil || !public.Public().Equal(&m.Key.PublicKey) {
		return errkind.WithFix("restore the pair, or write minion.pub again from minion.pem", "%w", errKeyPair)
	}
	return nil
}

// nobody returns the minion of a probe. Its key only has to be well-formed.
func nobody() (Minion, error) {
	n := randomBytes(256)
	n[0] |= 0x80
	n[len(n)-1] |= 1
	text, err := keystore.PublicText(&rsa.PublicKey{N: new(big.Int).SetBytes(n), E: 65537})
	return Minion{ID: probeID, PublicText: text}, err
}

// attempt is one request, and what its reply must echo.
type attempt struct {
	master       Master
	minion       Minion
	nonce, token string
}

func newAttempt(master Master, minion Minion) attempt {
	master.Hash = cmp.Or(master.Hash, crypto.SHA1)
	master.Timeout = cmp.Or(master.Timeout, defaultTimeout)
	a := attempt{master: master, minion: minion, nonce: hex.EncodeToString(randomBytes(nonceSize))}
	if master.CachedKey != nil && minion.Key != nil {
		a.token = base64.StdEncoding.EncodeToString(randomBytes(secretSize))
	}
	return a
}

func (a attempt) request() ([]byte, error) {
	hash := hashNames[a.master.Hash]
	load := requestLoad{
		Cmd: "_auth", ID: a.minion.ID, Pub: a.minion.PublicText, Nonce: a.nonce,
		EncAlgo: "OAEP-" + hash, SigAlgo: "PKCS1v15-" + hash,
	}
	if a.token != "" {
		var err error
		load.Token, err = rsa.EncryptOAEP(a.master.Hash.New(), rand.Reader, a.master.CachedKey.Public(), []byte(a.token), nil)
		if err != nil {
			return nil, fmt.Errorf("cannot encrypt to the cached key: %w", err)
		}
	}
	return msgpack.Marshal(request{Enc: "clear", Version: protocolVersion, Load: load})
}

func randomBytes(size int) []byte {
	random := make([]byte, size)
	rand.Read(random)
	return random
}
