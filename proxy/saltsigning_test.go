package proxy_test

import (
	"crypto"
	"crypto/rsa"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const signatureFile = "master_pubkey_signature"

func newSigningFrontend(t *testing.T, a *fleettest.Authority) *frontend {
	t.Helper()
	f := newFrontend(t, a, "salt1")
	f.name = "signed1"
	token := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: f.name, AltNames: []string{"127.0.0.1"}, SaltMaster: true}})
	writeFile(t, f.config.TokenFile, token.Reveal())
	return f
}

// requireSigned checks the files as a minion would.
func (f *frontend) requireSigned(signature string, hash crypto.Hash) {
	f.t.Helper()
	signing, err := keystore.ParseKey([]byte(readFile(f.t, f.pki("master_sign.pub"))))
	require.NoError(f.t, err)
	text := readFile(f.t, f.pki("master.pub"))
	require.Equal(f.t, strings.TrimSpace(text), text)
	require.NoError(f.t, keystore.VerifyMaster(signing.Public(), text, readFile(f.t, f.pki(signature)), hash))
}

func TestASigningFrontendGoesFirstOnAnEmptyPKIDir(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := newSigningFrontend(t, a)
	f.start()
	f.requireSigned(signatureFile, crypto.SHA1)
	private, err := keyfile.Read(f.pki("master.pem"))
	require.NoError(t, err)
	public, err := keystore.ParseKey([]byte(readFile(t, f.pki("master.pub"))))
	require.NoError(t, err)
	assert.True(t, public.Public().Equal(private.Public().(*rsa.PublicKey)))
	if info, err := os.Stat(f.pki("master.pem")); assert.NoError(t, err) && runtime.GOOS != "windows" {
		assert.Equal(t, os.FileMode(0o400), info.Mode())
	}

	f.awaitReplica()
	f.stop()
	a.Stop()
	f.start()
	assert.Equal(t, 1, f.log.count("must be restarted"))

	f.stop()
	f.config.SaltSigningHash = crypto.SHA224
	f.start()
	f.requireSigned(signatureFile, crypto.SHA224)
	assert.Equal(t, 2, f.log.count("must be restarted"))
	assert.NoDirExists(t, f.pki("fleetpki-set-aside"))
}

func TestAMastersOwnFilesAreSetAsideAndItsLinkIsKept(t *testing.T) {
	t.Parallel()
	f, key := newSigningFrontend(t, fleettest.StartAuthority(t)), fleettest.SaltKey(t, 1)
	writeFile(t, f.pki("salt1.pub"), key)
	if err := os.Symlink("salt1.pub", f.pki("master.pub")); err != nil {
		t.Skip("no symbolic links here:", err)
	}
	writeFile(t, f.pki(signatureFile), "older")
	writeFile(t, f.pki("master_sign.pem"), "left behind")
	f.start()
	f.requireSigned(signatureFile, crypto.SHA1)
	assert.Equal(t, strings.TrimSpace(key), readFile(t, f.pki("salt1.pub")))
	assert.Equal(t, []string{key}, f.setAside("salt1.pub"))
	assert.Equal(t, []string{"older"}, f.setAside(signatureFile))
	f.awaitProblem("master_sign.pem is still on the Salt master")

	line := readFile(t, f.pki(signatureFile))
	require.NoError(t, os.Remove(f.pki(signatureFile)))
	f.awaitKey(signatureFile, line)

	writeFile(t, f.pki("salt1.pub"), fleettest.SaltKey(t, 2))
	f.awaitProblem("fleetpki master sign signed1")
	assert.Equal(t, line, readFile(t, f.pki(signatureFile)))
}

func TestTheTokenIsNotSpentOnAStaleMasterPub(t *testing.T) {
	t.Parallel()
	f := newSigningFrontend(t, fleettest.StartAuthority(t))
	_, err := keyfile.ReadOrCreate(f.pki("master.pem"), "rsa-2048")
	require.NoError(t, err)
	writeFile(t, f.pki("master.pub"), fleettest.SaltKey(t, 1))
	f.start()
	f.awaitProblem("is not the public half")

	require.NoError(t, os.Remove(f.pki("master.pub")))
	eventually(t, "the key is signed", func() bool { return exists(f.pki(signatureFile)) })
	f.requireSigned(signatureFile, crypto.SHA1)
}

func TestWithoutTheGrantAMastersKeyIsOnlyRegistered(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	for n := range 2 {
		key := fleettest.SaltKey(t, n)
		writeFile(t, f.pki("master.pub"), key)
		eventually(t, "the key is registered", func() bool {
			reply, err := a.Admin.ListMasters(t.Context(), &pb.ListMastersRequest{})
			require.NoError(t, err)
			return len(reply.GetMasters()) == 1 && reply.GetMasters()[0].GetText()+"\n" == key
		})
	}
	f.stop()
	written, err := filepath.Glob(f.pki("master*"))
	require.NoError(t, err)
	assert.Equal(t, []string{f.pki("master.pub")}, written)
	assert.Equal(t, fleettest.SaltKey(t, 1), readFile(t, f.pki("master.pub")))
}

func TestASigningKeyThatMinionsMayTrustIsNeverReplaced(t *testing.T) {
	t.Parallel()
	for name, files := range map[string][]string{
		"its public half and a signature": {"master_sign.pub", signatureFile},
		"only a signature":                {"", signatureFile},
		"under the config's names":        {"acme.pub", "proof", "master_sign_key_name: acme\nmaster_pubkey_signature: proof"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, offline := fleettest.StartAuthority(t), filepath.Join(t.TempDir(), "offline.pem")
			f := newSigningFrontend(t, a)
			signer, err := keyfile.ReadOrCreate(offline, "rsa-2048")
			require.NoError(t, err)
			trusted, err := keystore.PublicText(signer.Public().(*rsa.PublicKey))
			require.NoError(t, err)
			line, err := keystore.SignMaster(signer, fleettest.SaltKey(t, 1), crypto.SHA1)
			require.NoError(t, err)
			writeFile(t, f.pki("master.pub"), fleettest.SaltKey(t, 1))
			writeFile(t, f.pki(files[1]), line)
			if files[0] != "" {
				writeFile(t, f.pki(files[0]), trusted)
			}
			writeFile(t, f.pki("../master.d/names.conf"), strings.Join(files[2:], ""))
			f.start()
			f.awaitProblem("--master-sign-key FILE")
			assert.Equal(t, line, readFile(t, f.pki(files[1])))
			assert.Equal(t, fleettest.SaltKey(t, 1), readFile(t, f.pki("master.pub")))

			_, err = a.Admin.ImportMasterSigning(t.Context(), &pb.ImportMasterSigningRequest{PrivateKey: []byte(readFile(t, offline))})
			require.NoError(t, err)
			eventually(t, "the key is signed anew", func() bool {
				text, _ := os.ReadFile(f.pki(files[1]))
				return keystore.VerifyMaster(signer.Public().(*rsa.PublicKey), strings.TrimSpace(fleettest.SaltKey(t, 1)), string(text), crypto.SHA1) == nil
			})
		})
	}
}
