//go:build interop && linux

package interop

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/keystore"
)

func newWirePair(t *testing.T) (*rsa.PrivateKey, *keystore.Key) {
	t.Helper()
	private, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	text, err := keystore.PublicText(&private.PublicKey)
	require.NoError(t, err)
	public, err := keystore.ParseKey([]byte(text))
	require.NoError(t, err)
	return private, &public
}

// wireMaster allows for workers that start well after the port opens.
func wireMaster(m *master, cached, signing *keystore.Key) saltwire.Master {
	return saltwire.Master{Address: loopback(m.port), CachedKey: cached, SigningKey: signing, Timeout: 3 * time.Minute}
}

func TestSaltwireSignsInToARealMaster(t *testing.T) {
	need(t, "salt")
	m := startMaster(t, "master-a", nil)
	masterKey, err := keystore.ParseKey([]byte(readFile(t, m.pki("master.pub"))))
	require.NoError(t, err)
	private, public := newWirePair(t)
	_, stale := newWirePair(t)
	signIn := func(cached *keystore.Key, outcome saltwire.Outcome, want error) saltwire.Result {
		t.Helper()
		got, err := saltwire.SignIn(t.Context(), wireMaster(m, cached, nil), saltwire.Minion{ID: "web1", PublicText: public.Text, Key: private})
		require.ErrorIs(t, err, want)
		require.Equal(t, outcome, got.Outcome)
		return got
	}

	signIn(nil, saltwire.Pending, nil)
	signIn(&masterKey, saltwire.Pending, nil)
	assert.Equal(t, strings.TrimSpace(public.Text), strings.TrimSpace(readFile(t, m.pki("minions_pre", "web1"))))

	before := digests(t, m.pki())
	probed, err := saltwire.Probe(t.Context(), wireMaster(m, &masterKey, nil))
	require.NoError(t, err)
	assert.Equal(t, saltwire.Result{Outcome: saltwire.Refused}, probed)
	_, err = saltwire.Probe(t.Context(), wireMaster(m, stale, nil))
	require.ErrorIs(t, err, saltwire.ErrReplySignature)
	assert.Equal(t, before, digests(t, m.pki()), "a probe changes nothing")

	require.NoError(t, os.Rename(m.pki("minions_pre", "web1"), m.pki("minions", "web1")))
	assert.Equal(t, keystore.FileText(masterKey.Text), keystore.FileText(signIn(nil, saltwire.Accepted, nil).MasterKey))
	signIn(&masterKey, saltwire.Accepted, nil)
	signIn(stale, saltwire.Accepted, saltwire.ErrMasterKeyChanged)

	require.NoError(t, os.Rename(m.pki("minions", "web1"), m.pki("minions_rejected", "web1")))
	signIn(&masterKey, saltwire.Refused, nil)
}

func TestSaltwireVerifiesARealSignedMaster(t *testing.T) {
	need(t, "salt")
	signer, signing := newWirePair(t)
	masterPrivate, masterPublic := newWirePair(t)
	private, public := newWirePair(t)
	text, err := keystore.MasterText(*masterPublic)
	require.NoError(t, err)
	signature, err := keystore.SignMaster(signer, text, crypto.SHA1)
	require.NoError(t, err)
	root := shortTempDir(t)
	pki := filepath.Join(root, "pki")
	require.NoError(t, os.Mkdir(pki, 0o700))
	writeFile(t, pki, "master.pem", string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(masterPrivate)})))
	writeFile(t, pki, "master.pub", text)
	writeFile(t, pki, "master_pubkey_signature", signature)
	writeFile(t, pki, "master-a_pubkey_signature", signature) // Salt 3008 names it after the master.
	m := startMaster(t, "master-a", settings{
		"root_dir": root, "pki_dir": pki, // Salt moves a pki_dir that is not below root_dir.
		"auto_accept": true, "master_sign_pubkey": true, "master_use_pubkey_signature": true,
	})

	_, other := newWirePair(t)
	tests := []struct {
		name            string
		cached, signing *keystore.Key
		err             error
	}{
		{"first contact", nil, signing, nil},
		{"known master", masterPublic, signing, nil},
		{"failover", other, signing, nil},
		{"other signing key", nil, other, saltwire.ErrMasterSignature},
		{"minion does not verify", masterPublic, nil, saltwire.ErrMasterSignatureUnexpected},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			got, err := saltwire.SignIn(t.Context(), wireMaster(m, tt.cached, tt.signing), saltwire.Minion{ID: "web1", PublicText: public.Text, Key: private})
			require.ErrorIs(t, err, tt.err)
			assert.Equal(t, saltwire.Accepted, got.Outcome)
			assert.Equal(t, text, got.MasterKey)
			assert.Equal(t, signature, got.MasterSignature)
		})
	}
}
