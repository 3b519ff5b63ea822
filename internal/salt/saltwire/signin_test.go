package saltwire

import (
	"crypto"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/keystore"
	fake "github.com/fleetpki/fleetpki/test/support/saltwiretest"
)

func TestSignIn(t *testing.T) {
	key, minion := privateKey(t, "master-3006"), minionOf(t, "web1", "minion")
	own, other, signing := publicKey(t, "master-3006"), publicKey(t, "master-dev"), publicKey(t, "master_sign")
	sign := func(text string, hash crypto.Hash) fake.Config {
		line, err := keystore.SignMaster(privateKey(t, "master_sign"), text, hash)
		require.NoError(t, err)
		return fake.Config{KeyText: own.Text, Signature: line}
	}
	respell := func(old, replacement string) Master {
		key, err := keystore.ParseKey([]byte(strings.ReplaceAll(own.Text, old, replacement)))
		require.NoError(t, err)
		return Master{CachedKey: &key}
	}
	edit := func(change func(*fake.Load)) fake.Config { return fake.Config{Edit: change} }
	raw := func(reply string) fake.Config { return fake.Config{Raw: []byte(reply)} }
	cached, verifying, signed := Master{CachedKey: own}, Master{SigningKey: signing}, sign(own.Text, crypto.SHA1)

	tests := []struct {
		name    string
		config  fake.Config
		master  Master
		outcome Outcome
		err     error
	}{
		{"first contact", fake.Config{}, Master{}, Accepted, nil},
		{"known master", fake.Config{}, cached, Accepted, nil},
		{"cached key saved on Windows", fake.Config{}, respell("\n", "\r\n"), Accepted, nil},
		{"SHA-224", fake.Config{Hash: crypto.SHA224}, Master{CachedKey: own, Hash: crypto.SHA224}, Accepted, nil},
		{"signed master", signed, verifying, Accepted, nil},
		{"failover", signed, Master{CachedKey: other, SigningKey: signing}, Accepted, nil},
		{"pending at an unknown master", fake.Config{State: fake.Pending}, verifying, Pending, nil},
		{"pending", fake.Config{State: fake.Pending}, cached, Pending, nil},
		{"rejected", fake.Config{State: fake.Rejected}, cached, Refused, nil},
		{"full", fake.Config{State: fake.Full}, cached, Full, nil},

		{"broken master.pub", fake.Config{KeyText: "junk"}, cached, Accepted, errMasterKeyInvalid},
		{"only the minion verifies", fake.Config{}, verifying, Accepted, ErrMasterSignatureMissing},
		{"only the master signs", signed, cached, Accepted, ErrMasterSignatureUnexpected},
		{"other signing key", signed, Master{SigningKey: other}, Accepted, ErrMasterSignature},
		{"signed without the newline", sign(strings.TrimSpace(own.Text), crypto.SHA1), verifying, Accepted, ErrMasterSignature},
		{"signed with the other hash", sign(own.Text, crypto.SHA224), verifying, Accepted, ErrMasterSignature},
		{"master rebuilt", fake.Config{}, Master{CachedKey: other}, Accepted, ErrMasterKeyChanged},
		{"cached key relabelled", fake.Config{}, respell("PUBLIC", "RSA PUBLIC"), Accepted, ErrMasterKeyRespelled},
		{"master ignores SHA-224", fake.Config{}, Master{Hash: crypto.SHA224}, Accepted, ErrHash},
		{"stale key while pending", fake.Config{State: fake.Pending}, Master{CachedKey: other}, Pending, ErrReplySignature},
		{"master shows a key that it lacks", fake.Config{KeyText: other.Text}, Master{CachedKey: other}, Accepted, ErrReplySignature},

		// Each of these also breaks the later checks, which shows their order.
		{"nonce", edit(func(l *fake.Load) { l.Nonce, l.AES, l.Sig, l.Token = "", nil, nil, nil }), cached, Accepted, errNonce},
		{"session key", edit(func(l *fake.Load) { l.AES, l.Sig, l.Token = nil, nil, nil }), cached, Accepted, errSessionKey},
		{"session key swapped", edit(func(l *fake.Load) { l.AES, l.Token = l.Token, nil }), cached, Accepted, errSessionSignature},
		{"no token", edit(func(l *fake.Load) { l.Token = nil }), cached, Accepted, errTokenMissing},
		{"other token", edit(func(l *fake.Load) { l.Token = l.AES }), cached, Accepted, errToken},

		{"bare notice", raw("\xa8bad load"), cached, "", errDeclined},
		{"unsigned notice", raw("\x81\xa4load\x81\xa3ret\xacbad enc algo"), cached, "", errDeclined},
		{"unsigned decision", raw("\x81\xa4load\x81\xa3ret\xc3"), cached, Pending, errUnsigned},
		{"null decision", raw("\x81\xa4load\x81\xa3ret\xc0"), cached, "", errMalformed},
		{"empty map", raw("\x80"), cached, "", errMalformed},
		{"not msgpack", raw("\xc1"), cached, "", errMalformed},
		{"oversized", raw(strings.Repeat("x", maxReceived)), cached, "", errTooLarge},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			tt.config.Key = key
			tt.master.Address, tt.master.Timeout = fake.Start(t, tt.config).Address, patience
			result, err := SignIn(t.Context(), tt.master, minion)
			require.ErrorIs(t, err, tt.err)
			assert.Equal(t, tt.outcome, result.Outcome)
		})
	}
}

func TestAFailedSignInStillTellsWhatItSaw(t *testing.T) {
	text := publicKey(t, "master-3006").Text
	m := fake.Start(t, fake.Config{Key: privateKey(t, "master-3006"), KeyText: text, Signature: "c2ln"})
	master := Master{Address: m.Address, CachedKey: publicKey(t, "master-dev"), SigningKey: publicKey(t, "master_sign"), Timeout: patience}
	result, err := SignIn(t.Context(), master, minionOf(t, "web1", "minion"))
	require.ErrorIs(t, err, ErrMasterSignature)
	assert.Equal(t, Result{Outcome: Accepted, MasterKey: text, MasterSignature: "c2ln"}, result)
}

func TestBadRequestsAreNeverSent(t *testing.T) {
	m := fake.Start(t, fake.Config{Key: privateKey(t, "master-3006")})
	good := minionOf(t, "web1", "minion")
	tests := []struct {
		name   string
		minion Minion
		err    error
	}{
		{"id of 256 bytes", minionOf(t, strings.Repeat("a", 256), "minion"), keystore.ErrInvalidID},
		{"id that is not UTF-8", minionOf(t, "\xff", "minion"), keystore.ErrInvalidID},
		{"empty minion.pub", Minion{"web1", "", good.Key}, keystore.ErrInvalidKey},
		{"no minion.pem", Minion{"web1", good.PublicText, nil}, errKeyPair},
		{"other minion.pem", Minion{"web1", good.PublicText, privateKey(t, "minion-other")}, errKeyPair},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			_, err := SignIn(t.Context(), Master{Address: m.Address}, tt.minion)
			require.ErrorIs(t, err, tt.err)
			assert.Empty(t, m.Requests())
		})
	}
}

func TestProbe(t *testing.T) {
	key := privateKey(t, "master-3006")
	m := fake.Start(t, fake.Config{Key: key})
	master := Master{Address: m.Address, CachedKey: publicKey(t, "master-3006"), Timeout: patience}
	result, err := Probe(t.Context(), master)
	require.NoError(t, err)
	assert.Equal(t, Result{Outcome: Refused}, result)

	master.CachedKey = publicKey(t, "master-dev")
	_, err = Probe(t.Context(), master)
	require.ErrorIs(t, err, ErrReplySignature)

	requests := m.Requests()
	require.Len(t, requests, 2)
	assert.Equal(t, "probe/", requests[0].ID)
	assert.Regexp(t, "^[0-9a-f]{32}$", requests[0].Nonce)
	assert.NotEqual(t, requests[0].Nonce, requests[1].Nonce)
	_, err = keystore.ParseKey([]byte(requests[0].Pub))
	require.NoError(t, err)

	master.Address = fake.Start(t, fake.Config{Key: key, Raw: fixture(t, "dev-accepted-token.reply.bin")}).Address
	_, err = Probe(t.Context(), master)
	require.ErrorIs(t, err, errMalformed, "a probe cannot be accepted")
}
