package rsax931

import (
	"crypto/rsa"
	"crypto/x509"
	"encoding/hex"
	"encoding/json"
	"encoding/pem"
	"math/big"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type hexBytes []byte

func (h *hexBytes) UnmarshalText(text []byte) (err error) {
	*h, err = hex.DecodeString(string(text))
	return err
}

type vector struct {
	Name, Key string
	Message   hexBytes `json:"message_hex"`
	Signature hexBytes `json:"signature_hex"`
}

// vectors are results of Salt over OpenSSL.
type vectors struct {
	Keys map[string]struct {
		PEM string `json:"private_pem"`
	}
	Sign, Recover, Invalid, Lenient []vector
	SignErrors                      []vector `json:"sign_errors"`
}

func loadVectors(t testing.TB) (all vectors) {
	t.Helper()
	data, err := os.ReadFile("testdata/x931-vectors.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &all))
	return all
}

func (v vectors) key(t testing.TB, name string) *rsa.PrivateKey {
	t.Helper()
	block, _ := pem.Decode([]byte(v.Keys[name].PEM))
	require.NotNil(t, block)
	key, err := x509.ParsePKCS1PrivateKey(block.Bytes)
	require.NoError(t, err)
	return key
}

func requireRecovers(t *testing.T, key *rsa.PrivateKey, sig, want []byte) {
	t.Helper()
	msg, err := Recover(&key.PublicKey, sig)
	require.NoError(t, err)
	require.Equal(t, want, msg)
}

func TestVectors(t *testing.T) {
	all := loadVectors(t)
	each := func(name string, list []vector, check func(*testing.T, *rsa.PrivateKey, vector)) {
		require.NotEmpty(t, list, name)
		for _, v := range list {
			t.Run(name+"/"+v.Name, func(t *testing.T) { check(t, all.key(t, v.Key), v) })
		}
	}
	refused := func(t *testing.T, key *rsa.PrivateKey, v vector) {
		_, err := Recover(&key.PublicKey, v.Signature)
		require.ErrorIs(t, err, ErrVerification)
	}
	each("sign", all.Sign, func(t *testing.T, key *rsa.PrivateKey, v vector) {
		sig, err := Sign(key, v.Message)
		require.NoError(t, err)
		assert.Equal(t, []byte(v.Signature), sig)
		requireRecovers(t, key, v.Signature, v.Message)
	})
	each("recover", all.Recover, func(t *testing.T, key *rsa.PrivateKey, v vector) {
		requireRecovers(t, key, v.Signature, v.Message)
	})
	each("invalid", all.Invalid, refused)
	each("malformed but taken by OpenSSL", all.Lenient, refused)
	each("too long", all.SignErrors, func(t *testing.T, key *rsa.PrivateKey, v vector) {
		_, err := Sign(key, v.Message)
		require.ErrorIs(t, err, ErrMessageTooLong)
	})
}

func TestEveryLengthRoundTripsAndNoFlippedBitDoes(t *testing.T) {
	key := loadVectors(t).key(t, "rsa2048")
	random := rand.New(rand.NewPCG(9, 31))
	// Bytes that look like padding are the ones that could confuse it.
	alphabet := []byte{0, 1, headerFull, headerPadded, filler, fillerEnd, trailer, 0xFF}
	for length := range key.Size() - 1 {
		msg := make([]byte, length)
		for i := range msg {
			msg[i] = alphabet[random.IntN(len(alphabet))]
		}
		block, err := pad(msg, key.Size())
		require.NoError(t, err)
		unpadded, err := unpad(block)
		require.NoError(t, err)
		require.Equal(t, msg, unpadded)
		if length%11 != 0 { // Signing is slow, so it gets a sample.
			continue
		}

		sig, err := Sign(key, msg)
		require.NoError(t, err)
		s := new(big.Int).SetBytes(sig)
		other := new(big.Int).Sub(key.N, s)
		require.Negative(t, s.Cmp(other))
		requireRecovers(t, key, sig, msg)
		requireRecovers(t, key, other.FillBytes(make([]byte, key.Size())), msg)

		sig[random.IntN(len(sig))] ^= 1 << random.IntN(8)
		_, err = Recover(&key.PublicKey, sig)
		require.ErrorIs(t, err, ErrVerification)
	}
}

func TestBrokenKeysSignNothing(t *testing.T) {
	good := loadVectors(t).key(t, "rsa2048")
	with := func(n *big.Int, e int, d *big.Int) *rsa.PrivateKey {
		return &rsa.PrivateKey{PublicKey: rsa.PublicKey{N: n, E: e}, D: d}
	}
	flip := func(x *big.Int, bit int) *big.Int { return new(big.Int).SetBit(x, bit, x.Bit(bit)^1) }
	for name, key := range map[string]*rsa.PrivateKey{
		"nil":                 nil,
		"empty":               {},
		"short":               with(big.NewInt(3233), 17, big.NewInt(413)),
		"even modulus":        with(flip(good.N, 0), good.E, good.D),
		"no room for padding": with(flip(good.N, 2048), good.E, good.D),
		"exponent of one":     with(good.N, 1, big.NewInt(1)),
		"public half only":    with(good.N, good.E, nil),
		"oversized exponent":  with(good.N, good.E, flip(good.D, 4000)),
		"one bit flipped":     with(good.N, good.E, flip(good.D, 700)),
	} {
		t.Run(name, func(t *testing.T) {
			sig, err := Sign(key, []byte("salt"))
			require.ErrorIs(t, err, ErrInvalidKey)
			assert.Nil(t, sig)
		})
	}
	_, err := Recover(nil, nil)
	require.ErrorIs(t, err, ErrInvalidKey)
}

// FuzzRecover checks that only what Sign makes, or its negation, is recovered.
func FuzzRecover(f *testing.F) {
	all := loadVectors(f)
	key := all.key(f, "rsa2048")
	for _, list := range [][]vector{all.Sign, all.Recover, all.Invalid, all.Lenient} {
		for _, v := range list {
			if v.Key == "rsa2048" {
				f.Add([]byte(v.Signature))
			}
		}
	}
	f.Fuzz(func(t *testing.T, sig []byte) {
		msg, err := Recover(&key.PublicKey, sig)
		if err != nil {
			require.ErrorIs(t, err, ErrVerification)
			return
		}
		made, err := Sign(key, msg)
		require.NoError(t, err)
		other := new(big.Int).Sub(key.N, new(big.Int).SetBytes(made))
		require.Contains(t, [][]byte{made, other.FillBytes(make([]byte, key.Size()))}, sig)
	})
}
