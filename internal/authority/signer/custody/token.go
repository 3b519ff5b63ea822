package custody

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.step.sm/crypto/kms/apiv1"
	"go.step.sm/crypto/kms/pkcs11"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const referenceFormat = "# This key is in the PKCS#11 token, as this object:\n%s\n"

// ErrWrongPIN means that a PKCS#11 token refused the PIN, which must not be tried again and again.
var ErrWrongPIN = errors.New("the PIN is wrong, and a token may lock after a few tries")

var errLockedPIN = errors.New("have the token's security officer unlock the PIN")

// reference finds the object in a key file that stands for a key in the PKCS#11 token.
var reference = regexp.MustCompile(`(?m)^pkcs11:id=[0-9a-f]+;object=[\w-]+$`)

var tokenKeyTypes = map[ca.KeyType]apiv1.CreateKeyRequest{
	ca.ECP256:  {SignatureAlgorithm: apiv1.ECDSAWithSHA256},
	ca.ECP384:  {SignatureAlgorithm: apiv1.ECDSAWithSHA384},
	ca.RSA2048: {SignatureAlgorithm: apiv1.SHA256WithRSA, Bits: 2048},
	ca.RSA3072: {SignatureAlgorithm: apiv1.SHA256WithRSA, Bits: 3072},
	ca.RSA4096: {SignatureAlgorithm: apiv1.SHA256WithRSA, Bits: 4096},
}

const (
	// defaultSessions is one that holds the login, and eight that sign. The library goes
	// round all that it may open, so with its own limit it would open a thousand.
	defaultSessions = 9
	// loginPause spares a PKCS#11 token that keeps failing a login for each request.
	loginPause = time.Second
	// proofLasts is how long a signature counts as proof that a key works.
	proofLasts = 5 * time.Second
)

// token is a PKCS#11 token. It is safe for concurrent use: each signature takes a session from a pool. It
// forgets its sessions when it restarts or fails over, so a call that fails logs in again.
type token struct {
	uri     *TokenURI
	connect func() (device, error)

	// mu is held for reading during each call, since a new login unloads the module.
	mu sync.RWMutex
	// login is nil if the last attempt failed, and failure then says why.
	login     *login
	failure   error
	attempted time.Time
}

// device is the part of the library that is used.
type device interface {
	CreateKey(*apiv1.CreateKeyRequest) (*apiv1.CreateKeyResponse, error)
	CreateSigner(*apiv1.CreateSignerRequest) (crypto.Signer, error)
	Close() error
}

// login holds what ends with the PKCS#11 token's sessions.
type login struct {
	device
	// signers maps objects to their keys, whose handles hold for this login only.
	signers sync.Map
	signed  atomic.Bool
}

func (l *login) hasSigned() bool { return l != nil && l.signed.Load() }

func (l *login) signer(object string) (crypto.Signer, error) {
	if key, ok := l.signers.Load(object); ok {
		return key.(crypto.Signer), nil
	}
	key, err := l.CreateSigner(&apiv1.CreateSignerRequest{SigningKey: object})
	if err == nil {
		l.signers.Store(object, key)
	}
	return key, err
}

func openToken(ctx context.Context, uri *TokenURI, secrets *Secrets) (*token, error) {
	pin, err := secrets.pin(uri)
	if err != nil {
		return nil, err
	}
	address := uri.address()
	if !strings.Contains(address, ";max-sessions=") {
		address += fmt.Sprint(";max-sessions=", defaultSessions)
	}
	return textfile.TrySecret(pin, func(pin string) (*token, error) {
		return newToken(uri, func() (device, error) {
			// The library quotes its URI in errors, so the PIN goes beside it.
			return pkcs11.New(context.WithoutCancel(ctx), apiv1.Options{URI: address, Pin: pin})
		})
	})
}

func newToken(uri *TokenURI, connect func() (device, error)) (*token, error) {
	t := &token{uri: uri, connect: connect}
	if t.logIn(); t.failure != nil {
		return nil, t.failure
	}
	return t, nil
}

func (t *token) logIn() {
	opened, err := t.connect()
	t.login, t.failure, t.attempted = &login{device: opened}, nil, time.Now()
	if err != nil {
		t.login, t.failure = nil, fmt.Errorf("cannot open the token %s: %w; %w", t.uri.address(), err, tokenAdvice(err))
	}
}

// use runs call, and once more after a new login if it fails. Tokens differ in how
// they report lost sessions, so any failure counts, unless a login that signs merely lacks an object.
func (t *token) use(call func(*login) error) error {
	failed, err := t.try(call)
	if err == nil || failed.hasSigned() && strings.HasSuffix(err.Error(), "not found") || !t.replace(failed) {
		return err
	}
	_, err = t.try(call)
	return err
}

func (t *token) try(call func(*login) error) (*login, error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if t.login == nil {
		return nil, t.failure
	}
	return t.login, call(t.login)
}

// replace ends a login that failed, and reports whether there has been a later attempt.
func (t *token) replace(failed *login) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.login != failed {
		return true
	}
	if !failed.hasSigned() && time.Since(t.attempted) < loginPause {
		return false
	}
	if pinRefused(t.failure) || errors.Is(t.failure, fs.ErrClosed) {
		return false
	}
	if failed != nil {
		_ = failed.Close() // Its sessions are most likely gone already.
	}
	t.logIn()
	return true
}

func (t *token) close() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	last := t.login
	if t.login, t.failure = nil, fs.ErrClosed; last == nil {
		return nil
	}
	return last.Close()
}

// tokenAdvice goes by the text, as the library's error types exist only with cgo.
func tokenAdvice(err error) error {
	switch text := err.Error(); {
	case strings.Contains(text, "without cgo"):
		return errors.New("use a fleetpki that was built with CGO_ENABLED=1")
	case strings.Contains(text, "CKR_PIN_LOCKED"):
		return errLockedPIN
	case strings.Contains(text, "CKR_PIN_"):
		return ErrWrongPIN
	default:
		return errors.New("check module-path and the token's name, and that this user may use the token")
	}
}

// generate makes a key that is sensitive and cannot be extracted.
func (t *token) generate(keyType ca.KeyType, label string) (crypto.Signer, error) {
	keyType, err := ca.ParseKeyType(string(keyType))
	if err != nil {
		return nil, err
	}
	request := tokenKeyTypes[keyType]
	if err := t.use(func(l *login) error {
		var id [16]byte
		_, _ = rand.Read(id[:]) // It never returns an error.
		request.Name = fmt.Sprintf("pkcs11:id=%x;object=fleetpki-%s-%x", id, label, id[:4])
		_, err := l.CreateKey(&request)
		return err
	}); err != nil {
		return nil, fmt.Errorf("the token %s made no %s key: %w; check that it has free space, and supports that type", t.uri.address(), keyType, err)
	}
	return t.find(request.Name)
}

func (t *token) find(object string) (crypto.Signer, error) {
	key := &tokenKey{token: t, object: object}
	if err := t.use(func(l *login) error {
		found, err := l.signer(object)
		if err == nil {
			key.public = found.Public()
		}
		return err
	}); err != nil {
		return nil, fmt.Errorf("the token %s does not yield %s: %w; check that it is the token that the key was made in, and that this user may read its objects", t.uri.address(), object, err)
	}
	return key, nil
}

// tokenKey is a key in the PKCS#11 token, which outlasts any one login.
type tokenKey struct {
	token  *token
	object string
	public crypto.PublicKey
	// proven is when it last signed, and nil once it has failed.
	proven atomic.Pointer[time.Time]
}

func (k *tokenKey) Public() crypto.PublicKey { return k.public }

func (k *tokenKey) Sign(random io.Reader, digest []byte, opts crypto.SignerOpts) (signature []byte, err error) {
	if err := k.token.use(func(l *login) error {
		key, err := l.signer(k.object)
		if err != nil {
			return err
		}
		if signature, err = key.Sign(random, digest, opts); err == nil {
			l.signed.Store(true)
		}
		return err
	}); err != nil {
		k.proven.Store(nil)
		return nil, fmt.Errorf("the token does not sign with %s: %w", k.object, err)
	}
	k.proven.Store(new(time.Now()))
	return signature, nil
}

// Check says why a key that was loaded cannot sign now. Only a signature shows that of
// a PKCS#11 token, so a key that has not made one lately signs a fixed text, which is no certificate.
func Check(key crypto.Signer) error {
	held, ok := key.(*tokenKey)
	if !ok {
		return nil
	}
	if last := held.proven.Load(); last != nil && time.Since(*last) < proofLasts {
		return nil
	}
	digest := sha256.Sum256([]byte("fleetpki checks that this key signs"))
	_, err := held.Sign(rand.Reader, digest[:], crypto.SHA256)
	if pinRefused(err) {
		return errkind.WithFix("restart that authority with the right PIN, since it does not try this one again", "%w", err)
	}
	return err
}

// pinRefused is true of a PIN that must not be tried again, since that would lock the PKCS#11 token.
func pinRefused(err error) bool { return errors.Is(err, ErrWrongPIN) || errors.Is(err, errLockedPIN) }
