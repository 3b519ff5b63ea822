package custody

import (
	"crypto"
	"crypto/rand"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.step.sm/crypto/kms/apiv1"

	"github.com/fleetpki/fleetpki/ca"
)

// mockToken has one key, and sessions that end when it restarts.
type mockToken struct {
	crypto.Signer
	logins, restarts atomic.Int32
	refusal          error
}

type mockLogin struct {
	device
	*mockToken
	restartsBefore int32
}

func (m *mockToken) connect() (device, error) {
	m.logins.Add(1)
	return mockLogin{mockToken: m, restartsBefore: m.restarts.Load()}, m.refusal
}

func (mockLogin) Close() error { return nil }

func (l mockLogin) CreateSigner(r *apiv1.CreateSignerRequest) (crypto.Signer, error) {
	if r.SigningKey != "held" {
		return nil, errors.New("key with uri absent not found")
	}
	return l, nil
}

func (l mockLogin) Sign(random io.Reader, digest []byte, opts crypto.SignerOpts) ([]byte, error) {
	if l.restarts.Load() != l.restartsBefore {
		return nil, errors.New("pkcs11: 0xB3: CKR_SESSION_HANDLE_INVALID")
	}
	return l.Signer.Sign(random, digest, opts)
}

func keyInMock(t *testing.T) (*mockToken, *token, crypto.Signer) {
	t.Helper()
	private, err := ca.ECP256.Generate()
	require.NoError(t, err)
	mock := &mockToken{Signer: private}
	opened, err := newToken(&TokenURI{}, mock.connect)
	require.NoError(t, err)
	key, err := opened.find("held")
	require.NoError(t, err)
	require.NoError(t, Check(key))
	return mock, opened, key
}

func signOnce(key crypto.Signer) error {
	_, err := key.Sign(rand.Reader, make([]byte, 32), crypto.SHA256)
	return err
}

func TestLostSessionsCostOneLoginAndNoSignature(t *testing.T) {
	mock, opened, key := keyInMock(t)
	mock.restarts.Add(1)
	var signers sync.WaitGroup
	for range 20 {
		signers.Go(func() { assert.NoError(t, signOnce(key)) })
	}
	signers.Wait()
	_, err := opened.find("absent")
	require.Error(t, err)
	assert.EqualValues(t, 2, mock.logins.Load())
}

func TestATokenThatIsAwayIsNoticedAndTriedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mock, _, key := keyInMock(t)
		mock.restarts.Add(1)
		mock.refusal = errors.New("could not find PKCS#11 token")
		time.Sleep(proofLasts)
		for range 20 {
			require.ErrorContains(t, Check(key), "could not find")
		}
		assert.EqualValues(t, 2, mock.logins.Load())
		mock.refusal = nil
		time.Sleep(loginPause)
		require.NoError(t, Check(key))
	})
}

func TestAPINThatWasChangedIsTriedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mock, _, key := keyInMock(t)
		mock.restarts.Add(1)
		mock.refusal = errors.New("pkcs11: 0xA0: CKR_PIN_INCORRECT")
		for range 5 {
			time.Sleep(time.Minute)
			require.ErrorContains(t, Check(key), "restart that authority with the right PIN")
		}
		assert.EqualValues(t, 2, mock.logins.Load())
	})
}
