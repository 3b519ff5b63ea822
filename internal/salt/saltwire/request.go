package saltwire

import (
	"cmp"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"math/big"
	"net"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/keystore"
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

func newAttempt(master Master, minion Minion) (attempt, error) {
	master.Hash = cmp.Or(master.Hash, crypto.SHA1)
	master.Timeout = cmp.Or(master.Timeout, defaultTimeout)
	if err := master.check(); err != nil {
		return attempt{}, err
	}
	a := attempt{master: master, minion: minion, nonce: hex.EncodeToString(randomBytes(nonceSize))}
	if master.CachedKey != nil && minion.Key != nil {
		a.token = base64.StdEncoding.EncodeToString(randomBytes(secretSize))
	}
	return a, nil
}

func (m Master) check() error {
	if host, port, err := net.SplitHostPort(m.Address); err != nil || host == "" || port == "" {
		return fmt.Errorf("%w: the address %q is not HOST:PORT, such as salt:4506", errSettings, m.Address)
	}
	if hashNames[m.Hash] == "" {
		return fmt.Errorf("%w: Salt knows SHA-1 and SHA-224, not %v", errSettings, m.Hash)
	}
	if m.Timeout < 0 {
		return fmt.Errorf("%w: the timeout is negative", errSettings)
	}
	for _, key := range []*keystore.Key{m.CachedKey, m.SigningKey} {
		if key != nil && key.Public() == nil {
			return fmt.Errorf("%w: a key is empty", errSettings)
		}
	}
	return nil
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
			return nil, fmt.Errorf("%w: cannot encrypt to the cached key: %w", errSettings, err)
		}
	}
	return msgpack.Marshal(request{Enc: "clear", Version: protocolVersion, Load: load})
}

func randomBytes(size int) []byte {
	random := make([]byte, size)
	rand.Read(random)
	return random
}
