package saltwire

import (
	"crypto"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/fleetpki/fleetpki/keystore"
)

func fixture(t testing.TB, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("testdata", "signin", name))
	require.NoError(t, err)
	return data
}

func publicKey(t testing.TB, name string) *keystore.Key {
	t.Helper()
	key, err := keystore.ParseKey(fixture(t, "keys/"+name+".pub"))
	require.NoError(t, err)
	return &key
}

func privateKey(t testing.TB, name string) *rsa.PrivateKey {
	t.Helper()
	block, _ := pem.Decode(fixture(t, "keys/"+name+".pem"))
	require.NotNil(t, block)
	key, err := x509.ParsePKCS1PrivateKey(block.Bytes)
	require.NoError(t, err)
	return key
}

func minionOf(t testing.TB, id, key string) Minion {
	return Minion{ID: id, PublicText: publicKey(t, key).Text, Key: privateKey(t, key)}
}

// capture is an exchange with a real master.
type capture struct {
	Name, ID, Hash, Nonce, AES, Token string
	Outcome                           Outcome
	MinionKey                         string `json:"minion_key"`
	MasterKey                         string `json:"master_key"`
	Signed                            bool   `json:"reply_signed"`
	TokenEchoed                       bool   `json:"token_echoed"`
	PubSig                            bool   `json:"pub_sig_valid"`
	FinalNewline                      bool   `json:"pub_key_ends_with_newline"`
}

func captures(t testing.TB) []capture {
	t.Helper()
	var expected struct{ Cases []capture }
	require.NoError(t, json.Unmarshal(fixture(t, "expected.json"), &expected))
	replies, err := filepath.Glob("testdata/signin/*.reply.bin")
	require.NoError(t, err)
	require.Len(t, expected.Cases, len(replies))
	return expected.Cases
}

func (c capture) attempt(t testing.TB) attempt {
	master := Master{CachedKey: publicKey(t, c.MasterKey), Hash: crypto.SHA1}
	if c.Hash == "sha224" {
		master.Hash = crypto.SHA224
	}
	if c.PubSig {
		master.SigningKey = publicKey(t, "master_sign")
	}
	return attempt{master: master, minion: minionOf(t, c.ID, c.MinionKey), nonce: c.Nonce, token: c.Token}
}

func TestCapturedReplies(t *testing.T) {
	for _, c := range captures(t) {
		t.Run(c.Name, func(t *testing.T) {
			a, data := c.attempt(t), fixture(t, c.Name+".reply.bin")
			var want error
			if !c.Signed {
				want = errUnsigned
			} else if c.Token != "" && !c.TokenEchoed {
				want = errTokenMissing
			}
			result, err := a.verify(data)
			require.ErrorIs(t, err, want)
			assert.Equal(t, c.Outcome, result.Outcome)
			assert.Equal(t, c.PubSig, result.MasterSignature != "")
			assert.Equal(t, c.FinalNewline, strings.HasSuffix(result.MasterKey, "\n"))
			if c.Outcome == Accepted {
				r, err := decodeReply(data)
				require.NoError(t, err)
				session, err := a.openSession(r.load, *a.master.CachedKey)
				require.NoError(t, err)
				assert.Equal(t, c.AES, string(session))
			}
			if c.Signed {
				a.nonce = strings.Repeat("0", 32)
				_, err = a.verify(data)
				require.ErrorIs(t, err, errNonce, "replayed to another request")
			}
		})
	}
}

func TestCapturedRequests(t *testing.T) {
	for _, c := range captures(t) {
		t.Run(c.Name, func(t *testing.T) {
			a := c.attempt(t)
			data, err := a.request()
			require.NoError(t, err)
			var got, want request
			require.NoError(t, msgpack.Unmarshal(data, &got))
			require.NoError(t, msgpack.Unmarshal(fixture(t, c.Name+".request.bin"), &want))
			if c.Token != "" {
				token, err := rsa.DecryptOAEP(a.master.Hash.New(), nil, privateKey(t, c.MasterKey), got.Load.Token, nil)
				require.NoError(t, err)
				assert.Equal(t, c.Token, string(token))
				assert.NotEmpty(t, want.Load.Token)
				want.Load.Token = got.Load.Token // OAEP is random.
			}
			// We always name the version and the algorithms.
			want.Version = 3
			if want.Load.EncAlgo == "" {
				want.Load.EncAlgo, want.Load.SigAlgo = "OAEP-SHA1", "PKCS1v15-SHA1"
			}
			got.Load.Pub, want.Load.Pub = strings.TrimSpace(got.Load.Pub), strings.TrimSpace(want.Load.Pub)
			assert.Equal(t, want, got)
		})
	}
}

// FuzzReply checks that no reply passes unless its load is one that the master signed.
func FuzzReply(f *testing.F) {
	var attempts []attempt
	var signed []string
	for i, c := range captures(f) {
		data := fixture(f, c.Name+".reply.bin")
		r, err := decodeReply(data)
		require.NoError(f, err)
		attempts, signed = append(attempts, c.attempt(f)), append(signed, r.signed)
		f.Add(uint(i), data)
	}
	f.Add(uint(0), []byte("\x81\xa4load\xc6\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, i uint, data []byte) {
		i %= uint(len(attempts))
		_, err := attempts[i].verify(data)
		if err == nil {
			require.NotEmpty(t, signed[i])
			require.Contains(t, string(data), signed[i])
		}
	})
}

func TestAnnouncedLengthsMustBeThere(t *testing.T) {
	for _, data := range []string{"\x81\xa1k\xc9\x89\xc9\x89\xa80", "\x81\xa1k\xdb\xff\xff\xff\xff", "\xdd\xff\xff\xff\xff", "\x82\xa1k\x01", ""} {
		require.False(t, isWhole([]byte(data)), "%q", data)
	}
	require.True(t, isWhole([]byte("\x82\xa1k\x92\xcd\x01\x00\xc4\x01x\xa1l\xd4\x01\x02")))
}
