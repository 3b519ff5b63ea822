package signing

import (
	"context"
	"crypto"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/fleetpki/fleetpki/proxy/internal/files"

	"github.com/fsnotify/fsnotify"
	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/salt/bus"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

const (
	callTimeout = 20 * time.Second
	// rescan bounds the time until a change that no event told of is noticed.
	rescan = time.Minute
	// writerGrace lets Salt, which writes its keys in place, finish.
	writerGrace = 200 * time.Millisecond
)

// What can be wrong with a master's own keys.
var (
	keyCheck         = finding.Check{Code: "salt-master-key", Level: finding.Fault, Fix: "see that master.pub holds the master's public key, and that the frontend's user may read and write the files there"}
	otherSignerCheck = finding.Check{Code: "salt-signing-key-differs", Level: finding.Fault}
	signingKeyCheck  = finding.Check{Code: "salt-signing-key-exposed", Level: finding.Fault, Fix: "if yours do, see that the authority has it (`fleetpki import salt`), then remove it"}
)

var errOtherSigner = errors.New("the Salt master's key is not signed, since its minions may trust another signing key than the authority's")

// Options say whose key to register, and where its files are.
type Options struct {
	worker.Env
	Files *Files
	// Settings are those that the frontend started with.
	Settings *saltconfig.Master
	// Hash is the one that the minions verify with.
	Hash   crypto.Hash
	Master *bus.Watcher
	// Grant returns the frontend's own, or nil while the replica cannot tell.
	Grant   func(context.Context) *pb.Grant
	Replica *replica.Replica
}

// Signer keeps one master's key registered, and signed if the grant or an admin allows.
type Signer struct {
	opts     Options
	problems *worker.Board
	wake     chan struct{}
	ready    atomic.Bool
	// outdated means that the authority may now give another answer than last.
	outdated atomic.Bool
	last     answer
	// verdict has only the fields that say whether the master sends its signature, and by which key.
	verdict atomic.Pointer[pb.SaltMasterStatus]
	// trustsStop is when a bus that is closed comes to mean that the master is not about to open it.
	trustsStop time.Time
}

// answer is the authority's last word on the key with an identity.
type answer struct {
	identity string
	order    pb.MasterOrder
	reply    *pb.RegisterMasterResponse
	refusal  error
}

// New returns a signer that does nothing until Run.
func New(opts Options) *Signer {
	return &Signer{opts: opts, problems: opts.NewBoard(pb.ProblemKind_PROBLEM_KIND_SALT_SIGNING), wake: make(chan struct{}, 1)}
}

// Observe notes a change to this master's record, or to the key that signs it.
func (s *Signer) Observe(update replica.Update) {
	if update.Touches(func(r *pb.Record) bool {
		return r.GetMasterSigning() != nil || r.GetMaster().GetFrontend() == s.opts.Name
	}) {
		s.outdated.Store(true)
		s.signal()
	}
}

func (s *Signer) signal() { flow.Wake(s.wake) }

// Ready reports whether it has tried once to give the master a signature, or is to give none.
func (s *Signer) Ready() bool { return s.ready.Load() }

// Amend says what is wrong with the master's key. It comes after the watcher's.
func (s *Signer) Amend(report *pb.Report) {
	proto.Merge(report.SaltMaster, s.verdict.Load())
	report.SaltMaster.TakesOrders, report.SaltMaster.RekeyObstacle = true, rekeyObstacle(s.opts.Master.State())
	report.Problems = append(report.Problems, s.problems.List()...)
}

// Run works until ctx ends.
func (s *Signer) Run(ctx context.Context) error {
	if !s.opts.Replica.AwaitFresh(ctx) {
		return nil
	}
	wakeSoon := files.Debounce(writerGrace, s.signal)
	watcher := files.Watch(s.opts.Logger, func(fsnotify.Event) { wakeSoon() })
	defer watcher.Close()
	if _, err := watcher.Add(filepath.Dir(s.opts.Files.Pair), filepath.Dir(s.opts.Files.Signatures[0])); err != nil {
		s.opts.Logger.Warn("cannot watch the Salt master's own key, so changes to it are noticed late; on Linux, raise the fs.inotify limits", "cause", err)
	}
	s.trustsStop = time.Now().Add(startTime)
	defer time.AfterFunc(startTime, s.signal).Stop()
	round := func(ctx context.Context) (time.Duration, bool) { return rescan, !s.round(ctx) }
	files.Loop(ctx, s.wake, rescan, round, s.opts.Replica.LinkChanged, s.opts.Master.Changed)
	return nil
}

// round reports false if it should be tried again soon.
func (s *Signer) round(ctx context.Context) bool {
	grant := s.opts.Grant(ctx)
	known := &pb.RegisterMasterResponse{}
	if err := s.opts.Replica.View(ctx, func(v *state.View) error {
		known.Master = v.Master(s.opts.Name)
		known.Signing = v.SigningOf(known.GetMaster())
		return nil
	}); err != nil {
		s.problems.Set(keyCheck, err)
		s.opts.SetReady(&s.ready)
		return false
	}
	signs := grant.GetSaltMaster() || known.GetMaster().GetSignatureSha1() != "" || known.GetMaster().GetOrder() == signOrder
	if grant != nil && !signs {
		s.opts.SetReady(&s.ready)
	}
	if signs {
		s.problems.Set(signingKeyCheck, s.opts.Files.checkNoSigningKey())
	}
	rekeyErr := s.rekey(ctx, known)
	err := s.update(ctx, known, signs)
	if ctx.Err() != nil {
		return true
	}
	if errors.Is(err, errOtherSigner) {
		s.problems.SetAmong([]finding.Check{keyCheck}, otherSignerCheck, err)
		s.opts.SetReady(&s.ready)
		return true
	}
	s.problems.Set(otherSignerCheck, nil)
	// The replica tells of an outage, and of a frontend that is no longer trusted.
	if kind := errkind.Of(err); kind != errkind.Unavailable && kind != errkind.Unauthenticated {
		s.problems.Set(keyCheck, err)
	}
	if grant != nil {
		s.checkServing(signs)
	}
	if grant != nil || !s.opts.Replica.Link().Up() {
		s.opts.SetReady(&s.ready)
	}
	return err == nil && rekeyErr == nil && grant != nil
}

// update registers the key that the master has, and writes its signature. known is what the replica says.
func (s *Signer) update(ctx context.Context, known *pb.RegisterMasterResponse, signs bool) error {
	own, order := s.opts.Files, known.GetMaster().GetOrder()
	if order != signOrder {
		order = noOrder
	}
	if signs {
		// This comes first, since no other key can be imported once the authority's has signed.
		if err := s.checkSigners(known.GetSigning()); err != nil {
			return err
		}
		if !own.hasPair() && known.GetMaster().GetSignatureSha1() != "" && order != signOrder {
			return errkind.WithFix("put it back, or have an admin run `"+s.command("rekey")+"`", "%s is gone, and only that key is signed", own.private())
		}
		if err := own.completePair(s.opts.Logger); err != nil {
			return err
		}
	}
	key, err := readKey(own.public())
	if errors.Is(err, fs.ErrNotExist) && !signs {
		return nil // The master makes it at its first start.
	}
	if err != nil {
		return err
	}
	if signs {
		if err := own.checkPair(key); err != nil {
			return err
		}
	}
	reply, err := s.register(ctx, key, order)
	for _, held := range []*pb.Master{known.GetMaster(), known.GetMaster().GetNext()} {
		if errkind.Of(err) == errkind.Unavailable && held.GetIdentity() == key.Identity && (held.GetSignatureSha1() != "" || !signs) {
			reply, err = &pb.RegisterMasterResponse{Master: held, Signing: known.GetSigning()}, nil
		}
	}
	if err != nil || !signs {
		return err
	}
	if err := s.checkSigners(reply.GetSigning()); err != nil {
		return err
	}
	changed, err := own.install(reply, s.opts.Hash, s.opts.Logger)
	if changed {
		s.opts.Logger.Warn("the Salt master's signature was written; if salt-master is running it must be restarted, as it reads the signature only at its start",
			"files", own.Signatures)
	}
	return err
}

// checkSigners fails if the master's minions may trust another signing key than the
// authority's. To replace that, or its signature, would lock them all out.
func (s *Signer) checkSigners(signing *pb.MasterSigning) error {
	// A rotation leaves one of the authority's other keys, or a signature by it, in the master's files.
	ours := slices.Concat([]string{signing.GetNextKey()}, signing.GetFormerKeys(), []string{signing.GetPublicKey()})
	var traces []saltconfig.Trace
	for _, own := range ours {
		traces = slices.DeleteFunc(s.opts.Settings.OtherSigners(own), func(trace saltconfig.Trace) bool {
			return trace.Key != nil && slices.ContainsFunc(ours, func(text string) bool {
				key, err := keystore.ParseKey([]byte(text))
				return err == nil && key.Public().Equal(trace.Key)
			})
		})
		if len(traces) == 0 && own != "" {
			return nil
		}
	}
	if len(traces) == 0 {
		return nil
	}
	var paths []string
	for _, trace := range traces {
		paths = append(paths, trace.Path)
	}
	fix := "give the authority that private key with `" + display.Shell("fleetpki", "import", "salt", s.opts.Settings.PKIDir, "--master-sign-key", "FILE") + "`; if no minion trusts it,"
	if signing.GetUsed() {
		fix = "give its minions the key that `fleetpki master signing-key` prints, since the authority has signed with that one; then"
	}
	return errkind.WithFix(fix+" move "+strings.Join(paths, " and ")+" away", "%w: %s", errOtherSigner, paths[0])
}

// register asks only if the answer may differ from the last.
func (s *Signer) register(ctx context.Context, key keystore.Key, order pb.MasterOrder) (*pb.RegisterMasterResponse, error) {
	if s.outdated.Swap(false) {
		s.last = answer{}
	}
	if s.last.identity == key.Identity && s.last.order == order {
		return s.last.reply, s.last.refusal
	}
	if !s.opts.Replica.Link().Up() {
		return nil, errkind.Unavailable.Errorf("the authority is unreachable")
	}
	limited, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	reply, err := s.opts.Authority.RegisterMaster(limited, &pb.RegisterMasterRequest{PublicKey: []byte(key.Text), Order: order})
	if err != nil {
		fix := "read the log of each authority; with several, each needs the master_sign key in its keys directory"
		if kind := errkind.Of(err); kind == errkind.Conflict || kind == errkind.Invalid {
			fix = "put the master's earlier key pair back and restart it, or if this key is meant, have an admin run `" + s.command("sign") + "`"
		}
		err = errkind.WithFix(fix, "the authority did not take the Salt master's key: %w", err)
	}
	if err == nil || errkind.Of(err) == errkind.Conflict {
		s.last = answer{key.Identity, order, reply, err}
	}
	return reply, err
}
