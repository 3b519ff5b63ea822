package signing

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestAKeyThatCameWhileAnotherWasBeingSignedStays(t *testing.T) {
	signer, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	signing, err := keystore.PublicText(&signer.PublicKey)
	require.NoError(t, err)
	signed, later := strings.TrimSpace(fleettest.SaltKey(t, 1)), fleettest.SaltKey(t, 2)
	line, err := keystore.SignMaster(signer, signed, crypto.SHA1)
	require.NoError(t, err)
	reply := &pb.RegisterMasterResponse{Master: &pb.Master{Text: signed, SignatureSha1: line}, Signing: &pb.MasterSigning{PublicKey: signing}}
	dir := t.TempDir()
	own := &Files{Pair: filepath.Join(dir, "master"), SigningPair: filepath.Join(dir, "master_sign"), Signatures: []string{filepath.Join(dir, "signature")}}
	require.NoError(t, os.WriteFile(own.public(), []byte(later), 0o644))

	_, err = own.install(reply, crypto.SHA1, slog.New(slog.DiscardHandler))

	require.ErrorContains(t, err, "master.pub changed")
	held, err := os.ReadFile(own.public())
	require.NoError(t, err)
	assert.Equal(t, later, string(held))
	assert.NoFileExists(t, own.Signatures[0])
}
