package authority

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/catalog"
	"github.com/fleetpki/fleetpki/internal/authority/cluster"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/feed"
	"github.com/fleetpki/fleetpki/internal/authority/hierarchy"
	"github.com/fleetpki/fleetpki/internal/authority/owncert"
	"github.com/fleetpki/fleetpki/internal/authority/ownnames"
	"github.com/fleetpki/fleetpki/internal/authority/presence"
	"github.com/fleetpki/fleetpki/internal/authority/recovery"
	"github.com/fleetpki/fleetpki/internal/authority/saltmaster"
	"github.com/fleetpki/fleetpki/internal/authority/sessions"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/crlpoint"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
)

const (
	year = 365 * 24 * time.Hour
	// defaultCertTTL is how long a host's certificate lasts, as in Puppet.
	defaultCertTTL = 5 * year
	// memberTTL is for the certificates of frontends and admins, which renew themselves.
	memberTTL = year
)

// Options configure a running authority.
type Options struct {
	Dir string
	// Store, if set, is the database to use and remember in place of the directory's own.
	Store *postgres.URL
	// Secrets unlock the signing keys.
	Secrets *custody.Secrets
	// Names are added to those given at Init, for the authority's own certificate.
	Names                        []string
	AllowAltNames                bool
	AllowAuthorizationExtensions bool
	// CertTTL defaults to defaultCertTTL.
	CertTTL time.Duration
	// RenewalTTL, if set, takes the place of CertTTL for agents that renew their certificate.
	RenewalTTL time.Duration
	// RenewalGrace defaults to DefaultRenewalGrace.
	RenewalGrace time.Duration
	NoRenewal    bool
	// Autosign is true, false, or the path of a pattern file or a policy program.
	Autosign string
	// AutosignTimeout defaults to DefaultAutosignTimeout.
	AutosignTimeout time.Duration
	// SaltAutosign and SaltAutoreject are paths of lists of minion ids, in Salt's syntax. The first may be a policy program's.
	SaltAutosign, SaltAutoreject string
	// OCSPURL, if set, goes into the certificates of hosts.
	OCSPURL string
	// CRLURL, if set, goes there too, with the issuer's id.
	CRLURL string
	// CRLTTL, if set, is how long the CRLs last that this authority signs.
	CRLTTL time.Duration
	// PuppetAdmins are the certnames that may administer through the Puppet CA API.
	PuppetAdmins []string
	// RequestRate is how many requests one address may submit in a minute. Zero
	// lifts that limit, and the one on how many may wait.
	RequestRate int
	// TrustClock is a date, as 2006-01-02. On that day the clock is believed, however far it is from the log.
	TrustClock string
	// OnSigned and OnCommitted, if set, time each signature by a CA's key and each change.
	OnSigned, OnCommitted func(time.Duration)
	// RedialTime is how long, at the first start after a restore, nothing is said about the
	// fleet, so that frontends which the backup does not know can make themselves known.
	RedialTime time.Duration
	// Logger and Now default to silence and the system clock.
	Logger *slog.Logger
	Now    func() time.Time
}

func (o Options) normalized() (Options, error) {
	o.CertTTL = cmp.Or(o.CertTTL, defaultCertTTL)
	o.AutosignTimeout = cmp.Or(o.AutosignTimeout, DefaultAutosignTimeout)
	if u, err := url.Parse(o.OCSPURL); o.OCSPURL != "" && (err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" || u.String() != o.OCSPURL) {
		return o, errors.New("--ocsp-url must be a URL such as http://ca.example.com:8888/ocsp")
	}
	if err := crlpoint.Check(o.CRLURL); o.CRLURL != "" && err != nil {
		return o, fmt.Errorf("--crl-url: %w", err)
	}
	if err := CheckCRLTTL(o.CRLTTL); o.CRLTTL != 0 && err != nil {
		return o, fmt.Errorf("--crl-ttl: %w", err)
	}
	o.PuppetAdmins = slices.Clone(o.PuppetAdmins)
	for i, name := range o.PuppetAdmins {
		o.PuppetAdmins[i] = strings.ToLower(name)
		if err := ca.CheckName(o.PuppetAdmins[i]); err != nil {
			return o, fmt.Errorf("--puppet-admin: %w", err)
		}
	}
	return o, nil
}

// Authority is a CA and a Salt key store. It is safe for concurrent use.
type Authority struct {
	dir  datadir.Dir
	lock io.Closer
	db   *state.DB
	log  *slog.Logger
	now  func() time.Time
	// names are those that clients dial.
	names []string

	commit   *commit.Committer
	clock    *commit.Clock
	disk     *commit.Disk
	keys     *signer.Keyring
	signer   *signer.Signer
	feed     *feed.Feed
	listener *owncert.Listener
	cluster  *cluster.Cluster
	ca       *hierarchy.Hierarchy
	recovery *recovery.Recovery
	masters  *saltmaster.Masters
	sessions *sessions.Store
	gate     *admission.Gate
	presence *presence.Presence
	catalog  *catalog.Catalog

	inForce   atomic.Pointer[settings]
	reloaded  flow.Signal
	lastPoint atomic.Pointer[pointResult]
	// news is broadcast when there is something to tell the other authorities of a database.
	news         flow.Signal
	outside      findingSources
	expiryCounts expiryCounts
	verifying    sync.Mutex // there is one scratch file
}

// Open starts on an existing CA, and never creates one. It brings the CRLs and
// the authority's own files up to date; Maintain keeps them so.
func Open(ctx context.Context, opts Options) (*Authority, error) {
	found, err := locate.Initialized(opts.Dir)
	if err != nil {
		return nil, err
	}
	if !found && opts.Store != nil && !durable.Exists(datadir.Dir(opts.Dir).SigningKeys()) {
		return nil, fmt.Errorf("%s has no signing keys; copy keys/ there from another authority of this database, or make a new CA with `fleetpki init --store URL`", opts.Dir)
	}
	if !found && opts.Store == nil {
		return nil, cmp.Or(custody.CheckNoRequest(datadir.Dir(opts.Dir)),
			fmt.Errorf("there is no CA in %s; check --dir, or make a new CA with `fleetpki init` or `fleetpki serve --init`", opts.Dir))
	}
	a, err := lockAndOpen(ctx, opts)
	if err != nil {
		return nil, err
	}
	// On a full disk, or without the database's standby, the fleet still needs its CRLs. Maintain catches up later.
	if err := a.maintainOnce(ctx); err != nil && (a.disk.Failure() == nil && !durable.IsFull(err) && !postgres.IsOutage(err) || !a.listener.Ready()) {
		return nil, errors.Join(err, a.Close())
	}
	return a, nil
}

// Prepare writes what the directory of a new CA lacks: the bundle, the server certificates and the
// first admin's. It returns the chain and the authority's names. The caller keeps the lock and the keys.
func Prepare(ctx context.Context, at locate.Location, keys *custody.Keys) (*state.Trust, []string, error) {
	a, err := open(ctx, Options{Dir: string(at.Dir), Store: at.Database}, nil, keys)
	if err != nil {
		return nil, nil, err
	}
	return a.Trust(), a.names, errors.Join(a.maintainOnce(ctx), a.db.Close())
}

// WhileStopped calls use with an authority that serves nobody, as the admin of
// its data directory. It is the way in once the CA has expired and TLS fails.
func WhileStopped(ctx context.Context, opts Options, use func(*Authority, Caller) error) error {
	a, err := lockAndOpen(ctx, opts)
	if err != nil {
		return err
	}
	if err = a.commit.LogStep(ctx, revokePostdatedTokens); err == nil {
		err = use(a, Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: localAdmin}})
	}
	return errors.Join(err, a.Close())
}

func lockAndOpen(ctx context.Context, opts Options) (*Authority, error) {
	lock, err := datadir.Dir(opts.Dir).Lock(ctx)
	if err != nil {
		return nil, err
	}
	keys, err := custody.Open(ctx, datadir.Dir(opts.Dir), opts.Secrets)
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	a, err := open(ctx, opts, lock, keys)
	if err != nil {
		return nil, errors.Join(err, keys.Close(), lock.Close())
	}
	return a, nil
}

func open(ctx context.Context, opts Options, lock io.Closer, keys *custody.Keys) (_ *Authority, err error) {
	a := &Authority{dir: datadir.Dir(opts.Dir), lock: lock, now: opts.Now}
	a.keys = signer.NewKeyring(a.dir, keys)
	a.keys.OnSigned = opts.OnSigned
	a.log = cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	if a.now == nil {
		a.now = time.Now
	}
	if a.names, err = ownnames.Read(a.dir, opts.Names); err != nil {
		return nil, err
	}
	enforce, err := a.PrepareReload(opts)
	if err != nil {
		return nil, err
	}
	enforce()
	at, err := locate.Store(a.dir, opts.Store)
	if err != nil {
		return nil, err
	}
	if err := cluster.AwaitEarlierRelease(ctx, at, a.log); err != nil {
		return nil, err
	}
	if a.db, err = at.Open(ctx, a.now); err != nil {
		return nil, err
	}
	if err := a.assemble(ctx, at, opts); err != nil {
		return nil, errors.Join(err, a.db.Close())
	}
	return a, nil
}

// assemble makes the parts that work on the store. It checks that the
// store is that of these keys before the directory remembers it.
func (a *Authority) assemble(ctx context.Context, at locate.Location, opts Options) error {
	if a.db.Trust() == nil {
		return locate.ErrNoCA(a.dir)
	}
	if err := a.keys.Check(a.db.Trust()); err != nil {
		return err
	}
	name := ""
	if a.db.Shared() != nil {
		name = cluster.NameOf(a.dir)
		if err := at.Remember(); err != nil {
			return err
		}
	}
	if err := a.db.View(ctx, func(v *state.View) (err error) {
		if a.clock, err = commit.StartClock(v, a.Trust(), a.now, opts.TrustClock, a.log); err != nil {
			return err
		}
		a.disk = &commit.Disk{Dir: a.dir, DB: a.db}
		a.commit = &commit.Committer{DB: a.db, Log: a.log, Clock: a.clock, Disk: a.disk, OnCommitted: opts.OnCommitted}
		a.signer = signer.New(a.keys, a.commit, a.signerSettings, &a.news)
		a.feed = feed.New(v, a.commit, a.signer, &a.news, opts.RedialTime)
		a.recovery = recovery.New(v, a.commit, a.signer, a.feed, revokeToken)
		return nil
	}); err != nil {
		return err
	}
	a.listener = owncert.Open(a.dir, name, a.names, a.commit, a.signer)
	a.cluster = cluster.New(name, a.commit, a.signer, a.feed, a.listener)
	a.cluster.CRLTTL = func() time.Duration { return a.settings().signing.CRLTTL }
	a.ca = hierarchy.New(a.dir, a.commit, a.keys, a.signer, a.feed, a.listener, a.cluster, a.renewalGrace)
	a.masters = saltmaster.New(a.commit, a.keys, a.signer, a.feed, a.cluster)
	a.sessions = sessions.New(a.commit)
	a.gate = admission.NewGate(a.commit, a.signer, a.now, func() *admission.Config { return a.settings().Config })
	a.presence = presence.New(a.commit, a.signer, a.feed, a.cluster, a.gate)
	a.catalog = a.newCatalog()
	return a.cluster.Fetch(ctx)
}

// Admission is the part that decides who gets in, and keeps the policy.
func (a *Authority) Admission() *admission.Gate { return a.gate }

// Close releases the store, the keys and the directory.
func (a *Authority) Close() error {
	if a.gate != nil {
		a.gate.Close()
	}
	return errors.Join(a.db.Close(), a.keys.Store.Close(), a.lock.Close())
}

// Trust returns the chain and its CRLs.
func (a *Authority) Trust() *state.Trust { return a.db.Trust() }

// CurrentTrust is Trust with all that any authority acknowledged before the call.
func (a *Authority) CurrentTrust(ctx context.Context) (*state.Trust, error) {
	return a.db.CurrentTrust(ctx)
}

// TLSConfig returns the configuration for the authority's listeners.
func (a *Authority) TLSConfig() *tls.Config { return a.listener.TLSConfig() }

// GRPCTLSConfig is TLSConfig for the port whose clients check a pin in the handshake.
func (a *Authority) GRPCTLSConfig() *tls.Config {
	return a.recovery.HearingUndone(a.listener.TLSConfigWithSuccession())
}

// Feed returns what frontends are sent, and what they report.
func (a *Authority) Feed() *feed.Feed { return a.feed }

// CA returns what extends and rotates the CAs.
func (a *Authority) CA() *hierarchy.Hierarchy { return a.ca }

// Listener returns the authority's server certificates.
func (a *Authority) Listener() *owncert.Listener { return a.listener }

// Cluster returns the other authorities of the database.
func (a *Authority) Cluster() *cluster.Cluster { return a.cluster }

// Recovery returns what gets back the decisions that a restore lost.
func (a *Authority) Recovery() *recovery.Recovery { return a.recovery }

// SaltMasters returns the keys of the Salt masters.
func (a *Authority) SaltMasters() *saltmaster.Masters { return a.masters }

// Presence returns what knows when hosts were last seen.
func (a *Authority) Presence() *presence.Presence { return a.presence }

// Sessions returns the logins to the salt-api.
func (a *Authority) Sessions() *sessions.Store { return a.sessions }

// Logger returns the authority's log.
func (a *Authority) Logger() *slog.Logger { return a.log }

// Caller is whoever calls a use case.
type Caller = commit.Caller

// Identify returns the peer of a connection, unless its certificate no longer holds. For a host, that is a sighting.
func (a *Authority) Identify(ctx context.Context, conn *tls.ConnectionState) (state.Peer, error) {
	peer, err := a.db.Identify(ctx, conn)
	a.presence.Note(peer)
	if forgotten, ok := errors.AsType[*state.ForgottenError](err); ok {
		// Unless that is on disk, the frontend must soon call again.
		err = cmp.Or(a.recovery.NoteForgotten(ctx, forgotten), err)
	}
	// A frontend that is told that its certificate has expired acts as if revoked. So if
	// only a clock that is not believed says so, the error is that the clock is wrong.
	if errkind.Of(err) == errkind.Unauthenticated && conn != nil && len(conn.PeerCertificates) > 0 && a.now().After(conn.PeerCertificates[0].NotAfter) {
		err = cmp.Or(a.clock.Failure(), err)
	}
	return peer, err
}

// AwaitDistrust returns, with the reason, as soon as Identify would fail for a connection,
// or when ctx ends. A connection without a certificate has no trust to lose.
func (a *Authority) AwaitDistrust(ctx context.Context, conn *tls.ConnectionState) error {
	for {
		revoked := a.db.Revoked()
		peer, err := a.Identify(ctx, conn)
		if err != nil {
			return err
		}
		var expired <-chan time.Time
		if peer.Certificate != nil {
			expired = time.After(peer.Certificate.NotAfter.Sub(a.now()) + time.Second)
		}
		select {
		case <-revoked:
		case <-expired:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// AnswerOCSP answers anyone's request about a leaf certificate, within the rate limit of its address.
func (a *Authority) AnswerOCSP(ctx context.Context, c Caller, der []byte) ([]byte, error) {
	return a.signer.AnswerOCSP(ctx, der, func() (func(), error) {
		slot, err := a.settings().OCSPLimiter.Enter(ctx, c, a.now())
		return slot.Release, err
	})
}

// Leave takes anyone's request that a host be cleaned, within the rate limit of its address.
func (a *Authority) Leave(ctx context.Context, c Caller, r *pb.LeaveRequest) (*pb.LeaveResponse, error) {
	slot, err := a.settings().Limiter.Enter(ctx, c, a.now())
	if err != nil {
		return nil, err
	}
	defer slot.Release()
	return a.presence.Leave(ctx, c, r)
}
