package signer

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Keyring holds the key of each CA that issues leaves.
type Keyring struct {
	dir   datadir.Dir
	Store *custody.Keys
	// OnSigned, if set, is told how long each signature by a CA's key took. It must not block.
	OnSigned func(time.Duration)
	// onFailure is told why a key did not sign, which callers are not.
	onFailure func(error)
	// hung is set while a PKCS#11 token does not answer, so that calls fail instead of waiting for it.
	hung atomic.Bool
	keys sync.Map
}

// NewKeyring returns the keyring of a data directory. It needs no running authority.
func NewKeyring(dir datadir.Dir, store *custody.Keys) *Keyring {
	return &Keyring{dir: dir, Store: store}
}

// Check fails unless it has the key of every issuer.
func (k *Keyring) Check(trust *state.Trust) error {
	for _, cert := range trust.Issuers {
		if _, err := k.KeyOf(cert); err != nil {
			return err
		}
	}
	return nil
}

// Generate makes the key of a future CA, and returns it once it is durable.
func (k *Keyring) Generate(keyType ca.KeyType) (crypto.Signer, error) {
	key, err := k.Store.Generate(keyType, "issuer")
	if err != nil {
		return nil, err
	}
	id, err := FutureIssuerID(key)
	if err != nil {
		return nil, err
	}
	return key, k.Store.Save(id, key)
}

// FutureIssuerID returns the issuer id that a CA with this key will have.
func FutureIssuerID(key crypto.Signer) (string, error) {
	spki, err := x509.MarshalPKIXPublicKey(key.Public())
	return ca.IssuerID(&x509.Certificate{RawSubjectPublicKeyInfo: spki}), err
}

// Key returns the key with an issuer id, which the caller has checked to be hex.
func (k *Keyring) Key(id string) (crypto.Signer, error) {
	if key, ok := k.keys.Load(id); ok {
		return key.(crypto.Signer), nil
	}
	key, err := k.Store.Load(id)
	if err == nil {
		k.keys.Store(id, key)
	}
	return key, err
}

// fixLostKey is for a key whose file is missing or wrong.
const fixLostKey = "copy that file from the keys/ of another authority, or from a backup"

// KeyOf returns the key of a CA, checked against its certificate.
func (k *Keyring) KeyOf(cert *x509.Certificate) (crypto.Signer, error) {
	id := ca.IssuerID(cert)
	key, err := k.Key(id)
	if err != nil {
		return nil, errkind.WithFix(fixLostKey, "the CA %q cannot sign without its key: %w", cert.Subject.CommonName, err)
	}
	if _, err := ca.NewIssuer(cert, key); err != nil {
		k.keys.Delete(id) // The right file may yet take its place.
		return nil, errkind.WithFix(fixLostKey, "%s: %w", custody.Path(k.dir, id), err)
	}
	return key, nil
}

// Issuer returns a CA that is ready to sign.
func (k *Keyring) Issuer(cert *x509.Certificate) (*ca.Issuer, error) {
	key, err := k.KeyOf(cert)
	if err != nil {
		return nil, k.failed(err)
	}
	return ca.NewIssuer(cert, watchedKey{key, k, k.OnSigned})
}

// failed returns an error that sends a client on to another authority. Anyone
// may be shown it, so it names no file and no PKCS#11 token.
func (k *Keyring) failed(cause error) error {
	if k.onFailure == nil {
		return cause
	}
	k.onFailure(cause)
	return errkind.Unavailable.Errorf("the authority cannot use its signing key; `fleetpki doctor` and its log say why")
}

type watchedKey struct {
	crypto.Signer
	keyring  *Keyring
	onSigned func(time.Duration)
}

func (w watchedKey) Sign(random io.Reader, digest []byte, opts crypto.SignerOpts) ([]byte, error) {
	if w.keyring.hung.Load() {
		return nil, w.keyring.failed(errHung)
	}
	if w.onSigned != nil {
		defer func(start time.Time) { w.onSigned(time.Since(start)) }(time.Now())
	}
	signature, err := w.Signer.Sign(random, digest, opts)
	if err != nil {
		return nil, w.keyring.failed(err)
	}
	return signature, nil
}

// MasterSigningName is that of the file of a master_sign key. It comes from the key, so that none is ever overwritten.
func MasterSigningName(publicText string) string {
	public, _ := keystore.ParseKey([]byte(publicText)) // A key that is unreadable has no file.
	return fmt.Sprintf("master_sign-%.32s", public.Identity)
}

// MasterSigningKeys returns the master_sign key if there is one, and then the next during a rotation.
func MasterSigningKeys(signing *pb.MasterSigning) []string {
	return slices.DeleteFunc([]string{signing.GetPublicKey(), signing.GetNextKey()}, func(text string) bool { return text == "" })
}

// MasterSigningKey returns the private half of a master_sign key.
func (k *Keyring) MasterSigningKey(publicText string) (crypto.Signer, error) {
	public, err := keystore.ParseKey([]byte(publicText))
	if err != nil {
		return nil, fmt.Errorf("the stored master_sign key: %w", err)
	}
	name := MasterSigningName(publicText)
	private, err := k.Store.Load(name)
	if err != nil {
		return nil, errkind.WithFix(fixLostKey, "no Salt master's key can be signed without the master_sign key: %w", err)
	}
	if !ca.SameKey(private.Public(), public.Public()) {
		return nil, errkind.WithFix(fixLostKey, "%s is not the master_sign key that minions trust", custody.Path(k.dir, name))
	}
	return private, nil
}

// SaveMasterSigningKey stores a master_sign key durably.
func (k *Keyring) SaveMasterSigningKey(public keystore.Key, private crypto.Signer) error {
	return k.Store.Save(MasterSigningName(public.Text), private)
}

// MasterSigner is MasterSigningKey for signing: its failures are handled as those of a CA's key are.
func (k *Keyring) MasterSigner(publicText string) (crypto.Signer, error) {
	key, err := k.MasterSigningKey(publicText)
	if err != nil {
		return nil, k.failed(err)
	}
	return watchedKey{key, k, nil}, nil
}

// checkInterval is the longest time between two checks of the keys.
const checkInterval = 2 * time.Second

// tokenPatience is how long a PKCS#11 token may take over a check before it counts as hung.
const tokenPatience = 10 * time.Second

// errHung is why nothing is signed meanwhile.
var errHung = fmt.Errorf("the token has not answered for %s", tokenPatience)

var (
	keyCheck   = finding.Check{Code: "authority-key", Level: finding.Fault, Fix: fixLostKey}
	tokenCheck = finding.Check{
		Code: "authority-token", Level: finding.Fault,
		Fix: "see that the token runs, and that this machine reaches it; the authority then logs in again by itself",
	}
)

// keyHealth is what is known of the signing keys. They are checked in the
// background, so that no health check waits for a PKCS#11 token or can keep one busy.
type keyHealth struct {
	latest   atomic.Pointer[keyReport]
	checking singleflight.Group
	lines    flow.LogQuota
	// failed is for a signature that failed, and mended for a key that works again.
	failed, mended flow.Signal
}

type keyReport struct {
	// signsFor holds the ids of the CAs whose keys work, and the names of the master_sign keys that do.
	signsFor []string
	findings []*pb.HealthFinding
}

func (h *keyHealth) report() keyReport {
	if latest := h.latest.Load(); latest != nil {
		return *latest
	}
	return keyReport{}
}

func (s *Signer) keyFailed(cause error) {
	s.health.lines.Spend(s.commit.Log).Error("a signature failed", "error", cause)
	s.health.failed.Broadcast()
}

// WatchKeys checks the keys until ctx ends, and at once after a signature has failed.
func (s *Signer) WatchKeys(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case <-s.health.failed.Next():
		case <-time.After(checkInterval):
		case <-ctx.Done():
			return
		}
		s.CheckKeys(ctx)
	}
}

// CheckKeys brings keyHealth up to date. A call into a PKCS#11 token cannot be
// cancelled, so one that hangs is left to run, and no second is begun.
func (s *Signer) CheckKeys(ctx context.Context) {
	// If the store cannot be read, the authority is not ready anyway.
	signing, _ := state.Read(ctx, s.db, (*state.View).MasterSigning)
	select {
	case <-s.health.checking.DoChan("", func() (any, error) {
		report := s.tryKeys(signing)
		s.keys.hung.Store(false)
		s.takeKeyReport(report)
		return struct{}{}, nil
	}):
	case <-time.After(tokenPatience):
		s.keys.hung.Store(true)
		s.takeKeyReport(keyReport{findings: []*pb.HealthFinding{tokenCheck.Found(commit.OwnSubject, errHung)}})
	case <-ctx.Done():
	}
}

func (s *Signer) tryKeys(signing *pb.MasterSigning) (report keyReport) {
	works := func(key crypto.Signer, err error) bool {
		check := keyCheck
		if err == nil {
			check, err = tokenCheck, custody.Check(key)
		}
		if err != nil {
			report.findings = append(report.findings, check.Found(commit.OwnSubject, err))
		}
		return err == nil
	}
	for _, issuer := range s.db.Trust().Issuers {
		if works(s.keys.KeyOf(issuer)) {
			report.signsFor = append(report.signsFor, ca.IssuerID(issuer))
		}
	}
	for _, public := range MasterSigningKeys(signing) {
		if works(s.keys.MasterSigningKey(public)) {
			report.signsFor = append(report.signsFor, MasterSigningName(public))
		}
	}
	return report
}

func (s *Signer) takeKeyReport(report keyReport) {
	before := s.health.report()
	s.health.latest.Store(&report)
	switch faults := len(report.findings); {
	case faults > len(before.findings):
		for _, found := range report.findings {
			s.commit.Log.Error("a signing key cannot be used", "cause", found.GetCause(), "fix", found.GetFix())
		}
	case faults < len(before.findings):
		s.commit.Log.Info("a signing key that could not be used works now")
		s.health.mended.Broadcast()
	default:
		return
	}
	s.news.Broadcast()
}

// SignsFor returns the ids of the CAs, and the names of the master_sign keys, that worked at the last check.
func (s *Signer) SignsFor() []string { return s.health.report().signsFor }

// Findings names the keys that failed the last check.
func (s *Signer) Findings() []*pb.HealthFinding { return s.health.report().findings }

// Mended is closed when a key that failed next works again.
func (s *Signer) Mended() <-chan struct{} { return s.health.mended.Next() }
