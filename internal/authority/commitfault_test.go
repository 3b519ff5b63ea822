package authority_test

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

var errCommit = errors.New("the commit failed")

// commitFault fails one commit, counted from 1. The zero value fails none.
type commitFault struct {
	commit int
	stored bool
}

// faultyBackend is for one caller at a time.
type faultyBackend struct {
	store.Backend
	fault   commitFault
	commits int
}

func (b *faultyBackend) Update(ctx context.Context, fn func(store.Writer) error) error {
	switch b.commits++; {
	case b.commits != b.fault.commit:
		return b.Backend.Update(ctx, fn)
	case b.fault.stored:
		return errors.Join(b.Backend.Update(ctx, fn), errCommit)
	default:
		return b.Backend.Update(ctx, func(w store.Writer) error { return errors.Join(fn(w), errCommit) })
	}
}

// attempt is a call as its client repeats it. It returns the certificate that the client got, if any.
type attempt func() (*x509.Certificate, error)

// writeCase is a use case that writes, and what it must come to however it is interrupted.
type writeCase struct {
	name       string
	singleRoot bool
	prepare    func(*rig) attempt
	// events are all that it logs, or nil if that depends on the fault, and live is how many more certificates hold afterwards.
	events []string
	live   int
	// startsOver marks a call whose retry is a new request, so that the event of
	// a stored commit comes twice. Each of its commits logs one.
	startsOver bool
	// listeners is how many of its first commits each record a server certificate. On a shared
	// store, that of a failed attempt cannot be told from another authority's, and is left to end.
	listeners int
}

func TestEachCommitFailsBothWays(t *testing.T) {
	fleettest.Slow(t)
	failEachCommit(t, everyWrite(t), func(t *testing.T, pristine string) *rig { return newRig(t, pristine, nil) })
}

func everyWrite(t *testing.T) []writeCase {
	return slices.Concat(hostWrites(), saltWrites(), memberWrites(t), caWrites())
}

func failEachCommit(t *testing.T, cases []writeCase, newRig func(t *testing.T, pristine string) *rig) {
	pristine := map[bool]string{false: pristineCA(t, false), true: pristineCA(t, true)}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			commits := c.run(newRig(t, pristine[c.singleRoot]), commitFault{})
			require.Positive(t, commits)
			for commit := 1; commit <= commits; commit++ {
				for _, way := range []string{"lost", "stored"} {
					t.Run(fmt.Sprintf("commit %d %s", commit, way), func(t *testing.T) {
						c.run(newRig(t, pristine[c.singleRoot]), commitFault{commit, way == "stored"})
					})
				}
			}
		})
	}
}

// run returns how many commits the call and its retry made.
func (c writeCase) run(r *rig, fault commitFault) int {
	call := c.prepare(r)
	before, err := r.Feed().Revision(r.ctx)
	require.NoError(r.t, err)
	events, live := c.events, r.countLive()+c.live
	if c.startsOver && fault.stored {
		events, live = append(slices.Clip(events), events[fault.commit-1]), live+min(c.live, 1)
	}
	if r.db.Shared() != nil && fault.stored && fault.commit <= c.listeners {
		live++
	}

	r.backend.fault, r.backend.commits = fault, 0
	if fault.commit > 0 {
		cert, err := call()
		require.ErrorIs(r.t, err, errCommit, "a failed commit is never acknowledged")
		assert.Nil(r.t, cert, "a failed call gives out no certificate")
		r.checkSound()
	}
	cert, err := call()
	require.NoError(r.t, err)

	if events != nil {
		assert.ElementsMatch(r.t, events, r.eventsAfter(before))
	}
	assert.Equal(r.t, live, r.countLive(), "live certificates")
	if cert != nil {
		peer, err := r.db.Recognize(r.ctx, cert)
		require.NoError(r.t, err)
		assert.NotNil(r.t, peer.Issuance, "the client's certificate is on record")
	}
	r.checkServedCRLs()
	r.checkSound()
	return r.backend.commits
}

func (r *rig) eventsAfter(revision uint64) (events []string) {
	require.NoError(r.t, r.Trail(r.ctx, r.admin, &pb.TrailRequest{AfterRevision: revision}, func(page []*pb.HistoryItem) error {
		for _, item := range page {
			event := item.GetEvent()
			events = append(events, strings.TrimSpace(strings.TrimPrefix(event.GetAction().String(), "ACTION_")+" "+event.GetName()))
		}
		return nil
	}))
	return events
}

func (r *rig) countLive() (live int) {
	require.NoError(r.t, r.db.View(r.ctx, func(v *state.View) error {
		for role := range pb.Role_name {
			if pb.Role(role) == pb.Role_ROLE_VIEWER {
				continue // They are among the admins.
			}
			for _, name := range v.Holders(pb.Role(role)) {
				live += len(slices.DeleteFunc(v.IssuedTo(pb.Role(role), name), func(i *pb.Issuance) bool { return !state.IsLive(i, time.Now()) }))
			}
		}
		return nil
	}))
	return live
}

// checkSound also sees that each host's certificate is on record.
func (r *rig) checkSound() {
	reply, err := r.Verify(r.ctx, r.admin, nil)
	require.NoError(r.t, err)
	assert.Empty(r.t, reply.GetFault())
}

func (r *rig) checkServedCRLs() {
	trust := r.Trust()
	crls, err := ca.ParseCRLs(trust.CRLs.PEM())
	require.NoError(r.t, err)
	require.NoError(r.t, r.db.View(r.ctx, func(v *state.View) error {
		assert.Equal(r.t, string(v.Chain().GetBundle()), string(trust.Bundle.PEM), "the served bundle is the stored one")
		for _, crl := range crls {
			if issuer := trust.Chain.IssuerOfCRL(crl); !slices.Contains(trust.Issuers, issuer) && durable.Exists(r.dir.RootKey()) {
				continue // An offline root signs its own list, which holds the retired CAs.
			}
			var stored, served [][]byte
			for revoked := range v.Revocations(ca.IssuerID(trust.Chain.IssuerOfCRL(crl))) {
				stored = append(stored, revoked.Serial.Bytes())
			}
			for _, entry := range crl.RevokedCertificateEntries {
				served = append(served, entry.SerialNumber.Bytes())
			}
			assert.ElementsMatch(r.t, stored, served, "the served CRL holds each stored revocation")
		}
		return nil
	}))
}

// rig is an authority whose commits can be failed. It runs no maintenance, which
// would mend in a minute what a retry must mend at once.
type rig struct {
	*authority.Authority
	t       *testing.T
	ctx     context.Context
	dir     datadir.Dir
	db      *state.DB
	backend faultyBackend
	admin   authority.Caller
	clock   clock
}

var anyone = commit.Anyone("192.0.2.1")

// pristineCA returns a directory to copy, which spares each run the making of RSA keys.
func pristineCA(t *testing.T, singleRoot bool) string {
	dir := filepath.Join(t.TempDir(), "authority")
	_, err := offline.Init(t.Context(), offline.InitOptions{Dir: dir, KeyType: ca.ECP256, SingleRoot: singleRoot})
	require.NoError(t, err)
	a, err := authority.Open(t.Context(), authority.Options{Dir: dir})
	require.NoError(t, err)
	require.NoError(t, a.Close())
	return dir
}

// newRig moves the store into a database, if one is given.
func newRig(t *testing.T, pristine string, database *postgres.URL) *rig {
	dir, autosign := filepath.Join(t.TempDir(), "authority"), filepath.Join(t.TempDir(), "autosign.conf")
	require.NoError(t, os.WriteFile(autosign, []byte("auto1\n"), 0o600))
	require.NoError(t, os.CopyFS(dir, os.DirFS(pristine)))
	require.NoError(t, fs.WalkDir(os.DirFS(pristine), ".", func(path string, entry fs.DirEntry, err error) error {
		require.NoError(t, err)
		info, err := entry.Info()
		require.NoError(t, err)
		return os.Chmod(filepath.Join(dir, path), info.Mode())
	}))
	if database != nil {
		_, err := offline.MoveStore(t.Context(), dir, database)
		require.NoError(t, err)
	}
	r, opts := &rig{t: t, ctx: t.Context(), dir: datadir.Dir(dir)}, authority.Options{Dir: dir, Autosign: autosign}
	r.clock.install(&opts)
	a, err := authority.Open(t.Context(), opts)
	require.NoError(t, err)
	r.Authority = a
	r.db, err = a.WrapStore(r.ctx, func(backend store.Backend) store.Backend {
		if shared, ok := backend.(store.Shared); ok {
			return faultyDatabase{shared, &r.backend}
		}
		r.backend.Backend = backend
		return &r.backend
	})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, a.Close()) })
	r.admin = r.callerWith(fleettest.Credentials(t, dir, pb.Role_ROLE_ADMIN).Leaf)
	return r
}

func (r *rig) callerWith(cert *x509.Certificate) authority.Caller {
	peer, err := r.db.Recognize(r.ctx, cert)
	require.NoError(r.t, err)
	return commit.CallerOf(peer, "")
}

func (r *rig) must(call attempt) *x509.Certificate {
	cert, err := call()
	require.NoError(r.t, err)
	return cert
}

// failure keeps the error of a call that gives no certificate.
func failure[T any](_ T, err error) (*x509.Certificate, error) { return nil, err }

func certificateOf(reply interface{ GetCertificate() []byte }, err error) (*x509.Certificate, error) {
	if reply.GetCertificate() == nil {
		return nil, err
	}
	cert, parseErr := x509.ParseCertificate(reply.GetCertificate())
	return cert, errors.Join(err, parseErr)
}

// submitting goes on as an agent does: told that its own key has asked before, it fetches.
func (r *rig) submitting(name string, csr []byte) attempt {
	return func() (*x509.Certificate, error) {
		if err := r.Submit(r.ctx, anyone, name, csr); err != nil && errkind.CodeOf(err) != rpc.Repeat {
			return nil, err
		}
		return certificateOf(r.Host(r.ctx, name))
	}
}

func (r *rig) requesting(name string) attempt {
	return r.submitting(name, fleettest.CSR(r.t, name, fleettest.NewKey(r.t)))
}

type decision func(context.Context, authority.Caller, *pb.Selection) (*pb.Decision, error)

func (r *rig) sign(ctx context.Context, c authority.Caller, s *pb.Selection) (*pb.Decision, error) {
	return r.Sign(ctx, c, &pb.SignRequest{Selection: s})
}

func (r *rig) revoke(ctx context.Context, c authority.Caller, s *pb.Selection) (*pb.Decision, error) {
	return r.Revoke(ctx, c, s, 0)
}

// deciding takes repeated for the answer that a decision gets once it has been made.
func (r *rig) deciding(decide decision, s *pb.Selection, repeated pb.Result) attempt {
	return func() (*x509.Certificate, error) {
		reply, err := decide(r.ctx, r.admin, s)
		for _, outcome := range reply.GetOutcomes() {
			if !slices.Contains([]pb.Result{changed, repeated}, outcome.GetResult()) {
				return nil, fmt.Errorf("unexpected outcome %v", outcome)
			}
		}
		return nil, err
	}
}

func (r *rig) token(role pb.Role, name string, replace bool) token.Token {
	return r.tokenFor(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: role, Name: name}, Replace: replace})
}

func (r *rig) tokenFor(request *pb.CreateTokenRequest) token.Token {
	reply, err := r.CreateToken(r.ctx, r.admin, request)
	require.NoError(r.t, err)
	secret, err := token.Parse(reply.GetToken())
	require.NoError(r.t, err)
	return secret
}

func (r *rig) keyRequest(key crypto.Signer) []byte {
	csr, err := keyfile.Request(key)
	require.NoError(r.t, err)
	return csr
}

func (r *rig) spki(key crypto.PublicKey) []byte {
	der, err := x509.MarshalPKIXPublicKey(key)
	require.NoError(r.t, err)
	return der
}

func (r *rig) joining(role pb.Role, secret token.Token) attempt {
	key := fleettest.NewKey(r.t)
	request := &pb.JoinRequest{Role: role, Csr: r.keyRequest(key), Proof: secret.Prove(token.JoinClaim(role, r.spki(key.Public())))}
	return func() (*x509.Certificate, error) { return certificateOf(r.Join(r.ctx, anyone, request)) }
}

func (r *rig) member(role pb.Role, name string) authority.Caller {
	return r.callerWith(r.must(r.joining(role, r.token(role, name, false))))
}

func (r *rig) frontend() authority.Caller { return r.member(pb.Role_ROLE_FRONTEND, "fe1") }

var long = flag.Bool("long", false, "fail the commits of every use case on PostgreSQL, and not only of a few")

// failCommits has the server itself fail the COMMIT of a transaction that wrote the key "fault".
// With a warning the commit is stored, just as when its wait for a standby is cancelled.
const failCommits = `CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
IF NEW.value = 'false' THEN RAISE EXCEPTION 'lost'; END IF;
DELETE FROM fleetpki_data WHERE key = 'fault';
RAISE WARNING 'stored';
RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER fail AFTER INSERT ON fleetpki_data INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.key = 'fault') EXECUTE FUNCTION fail()`

// faultyDatabase is a faultyBackend whose faults come from PostgreSQL.
type faultyDatabase struct {
	store.Shared
	plan *faultyBackend
}

func (d faultyDatabase) Update(ctx context.Context, fn func(store.Writer) error) error {
	if d.plan.commits++; d.plan.commits != d.plan.fault.commit {
		return d.Shared.Update(ctx, fn)
	}
	err := d.Shared.Update(ctx, func(w store.Writer) error {
		w.Put("fault", fmt.Append(nil, d.plan.fault.stored))
		return fn(w)
	})
	if err != nil {
		return errors.Join(err, errCommit)
	}
	return nil
}

func TestEachCommitFailsBothWaysOnPostgreSQL(t *testing.T) {
	t.Parallel()
	database := pgtest.Start(t).NewDatabase()
	conn, err := pgx.Connect(t.Context(), database)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	cases, runs := everyWrite(t), 0
	if !*long {
		cases = slices.DeleteFunc(cases, func(c writeCase) bool {
			return !slices.Contains([]string{"enrol by token", "revoke", "revoke a minion", "activate"}, c.name)
		})
	}
	require.NotEmpty(t, cases)
	failEachCommit(t, cases, func(t *testing.T, pristine string) *rig {
		// A schema for each run is much cheaper than a database.
		runs++
		schema := fmt.Sprint("run", runs)
		_, err := conn.Exec(t.Context(), "CREATE SCHEMA "+schema+"; SET search_path = "+schema)
		require.NoError(t, err)
		r := newRig(t, pristine, location(t, database+"&search_path="+schema))
		_, err = conn.Exec(t.Context(), failCommits)
		require.NoError(t, err)
		return r
	})
}
