package admission

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
)

var errStrayToken = errors.New("the request holds a token outside its challengePassword; " +
	"in csr_attributes.yaml put it under custom_attributes, as 1.2.840.113549.1.9.7, then run `puppet ssl clean`")

// Request is a Puppet request from an unauthenticated client. It no longer holds any token.
type Request struct {
	*ca.Request
	// digest is of the request as it was sent.
	digest []byte
	// blanked means that it came with a whole token, as a stock agent sends it.
	blanked bool
	// token is nil if it showed neither a token nor the proof of one.
	token *Token
	// claim is its name and key, and jwt the identity that it showed for those, if any.
	claim token.Claim
	jwt   string
}

// ReadRequest reads the PEM that was submitted for a name.
func ReadRequest(name string, csr []byte) (Request, error) {
	request, err := ca.ParseRequest(name, csr)
	if err != nil {
		// The cause quotes the name at fault, and refusals are recorded.
		if token.Within(err.Error()) {
			err = errStrayToken
		}
		return Request{}, err
	}
	publicKey, err := x509.MarshalPKIXPublicKey(request.PublicKey)
	if err != nil {
		return Request{}, err
	}
	password, digest := request.ChallengePassword, sha256.Sum256(request.DER)
	claim, proof := token.PuppetClaim(name, publicKey), token.DecodeProof(password)
	r := Request{Request: request, digest: digest[:], blanked: token.Within(password), claim: claim}
	r.jwt, _ = token.DecodeIdentity(password)
	if r.blanked {
		if secret, err := token.Parse(password); err == nil {
			proof = secret.Prove(claim)
		}
		if r.Request, err = ca.DecodeRequest(token.BlankOut(request.DER, password)); err != nil {
			return Request{}, err
		}
	}
	// Anywhere else a token would be published, and in an extension it would enter the certificate.
	if token.Within(string(r.DER)) {
		return Request{}, errStrayToken
	}
	if r.blanked || proof != nil {
		r.token = new(VerifyToken(claim, proof))
	}
	return r, nil
}

// Submit takes a request through the decision: by its token, the policy's rules, or else autosign. One that is held
// is stored, and is decided afresh whenever its host sends it again. slot is the caller's, from the [Limiter].
func (g *Gate) Submit(ctx context.Context, caller commit.Caller, r Request, slot *Slot) error {
	c := Requester(r.Request, r.digest)
	var tokenRefusal error
	if r.token != nil {
		_, err := g.enrol(ctx, caller, c, *r.token)
		// Our own client shows a refusal to its user. A stock agent would hide it, so its request waits with the reason.
		if errkind.CodeOf(err) != rpc.TokenRefused || !r.blanked {
			return err
		}
		tokenRefusal = err
	}
	ruled, err := g.MatchRules(ctx, caller, c.kind, r.claim, r.jwt, slot)
	if err != nil {
		return err
	}
	if ruled.Fits() {
		d, err := g.enrol(ctx, caller, c, ruled)
		if d.Outcome == Hold {
			return g.hold(ctx, caller, r, "the rule "+ruled.fit.Name+" fits, but "+err.Error(), tokenRefusal)
		}
		g.NoteAttempt(ctx, ruled, err)
		return err
	}
	facts, err := g.askAutosign(ctx, caller, r, slot)
	if err != nil {
		return err
	}
	switch d, err := g.Certify(ctx, caller, c, facts); {
	case d.Outcome == Hold && tokenRefusal != nil:
		return g.hold(ctx, caller, r, tokenRefusal.Error(), tokenRefusal)
	case d.Outcome == Hold && r.jwt != "" && errkind.CodeOf(err) == NotGranted:
		return g.hold(ctx, caller, r, fmt.Sprintf("%v; `fleetpki policy explain %s` says why", errNoRule, r.Name), nil)
	case d.Outcome == Hold && g.config().autosign != nil:
		return g.hold(ctx, caller, r, "not autosigned: "+err.Error(), nil)
	case d.Outcome == Hold && slices.Contains([]errkind.Code{CompromisedKey, ReservedName, ProtectedExtension}, errkind.CodeOf(err)):
		return g.hold(ctx, caller, r, err.Error(), nil)
	case d.Outcome == Hold:
		return g.hold(ctx, caller, r, "", nil)
	default:
		return withTokenRefusal(err, tokenRefusal)
	}
}

// enrol is Certify for facts that can replace a host. When it returns, that one is on the CRL.
func (g *Gate) enrol(ctx context.Context, caller commit.Caller, c Candidate, facts Facts) (Decision, error) {
	d, err := g.Certify(ctx, caller, c, facts)
	// An earlier attempt may have failed between its commit and the CRL.
	if err == nil && d.grant.replaces || errkind.CodeOf(err) == rpc.Repeat {
		err = cmp.Or(g.signer.RefreshCRLs(ctx), err)
	}
	return d, err
}

// withTokenRefusal adds why the token did not help to the refusal of a name that is taken.
func withTokenRefusal(err, tokenRefusal error) error {
	if tokenRefusal != nil && errkind.Of(err) == errkind.Conflict {
		return fmt.Errorf("%w; %s", err, tokenRefusal.Error())
	}
	return err
}

// hold stores a request for an admin to decide. One that waits already stays as the admin may have reviewed it.
func (g *Gate) hold(ctx context.Context, caller commit.Caller, r Request, because string, tokenRefusal error) error {
	c, because := Requester(r.Request, r.digest), commit.Clip(because, maxReason)
	checkFree := func(v *state.View) error {
		return withTokenRefusal(c.checkFree(v, g.commit.Clock.Earliest()), tokenRefusal)
	}
	// Waiting agents ask every two minutes, and need not queue for the write lock to hear the same.
	if err := g.commit.DB.View(ctx, checkFree); err != nil {
		return err
	}
	_, err := g.commit.Change(ctx, caller, func(tx *state.Tx) error {
		if err := cmp.Or(checkFree(&tx.View), g.config().Limiter.CheckQuota(tx, pb.State_STATE_REQUESTED, len(r.DER) > bulkyRequestSize)); err != nil {
			return err
		}
		host := &pb.Host{
			Name:    r.Name,
			Request: &pb.Request{Der: r.DER, Frontend: caller.Frontend, Source: caller.Source, HeldBecause: because},
			Since:   timestamppb.New(tx.Now()),
		}
		if r.blanked {
			host.RequestDigest = r.digest
		}
		tx.PutHost(host)
		tx.Log(state.HostEvent(pb.Action_ACTION_REQUESTED, host, because))
		return nil
	})
	return err
}

// replyTime is kept back from a caller's deadline, so that its request is held before it gives up.
const replyTime = 2 * time.Second

// askAutosign returns what the autosign setting makes of a request. A policy program may take seconds,
// so the request gives up its slot meanwhile, and tokens and joins go ahead.
func (g *Gate) askAutosign(ctx context.Context, caller commit.Caller, r Request, slot *Slot) (Autosign, error) {
	autosign := g.config().autosign
	if autosign == nil || autosign.SignsAll() {
		verdict := autosign.Decide(ctx, r.Request)
		return Autosign{verdict.Sign, verdict.Reason}, nil
	}
	var admissible, waits bool
	if err := g.commit.DB.View(ctx, func(v *state.View) error {
		admissible, waits = g.decide(v, Requester(r.Request, r.digest), Autosign{Sign: true}).Outcome == Admit, v.Host(r.Name) != nil
		return nil
	}); err != nil || !admissible {
		// No answer of the program's could admit it, and Decide will say why.
		return Autosign{Reason: "the name was not free when it asked"}, err
	}
	leave, ok := g.queue.enter(caller.Frontend, maxAskingPerFrontend, waits)
	if !ok && waits {
		return Autosign{Reason: "the policy program was busy with other requests"}, nil
	} else if !ok {
		return Autosign{}, errBusy
	}
	asking, cancel := beforeReply(ctx)
	defer cancel()
	slot.Release()
	verdict := autosign.Decide(asking, r.Request)
	leave()
	g.logOutput(r.Name, verdict)
	return Autosign{verdict.Sign, verdict.Reason}, slot.acquire(ctx)
}

func beforeReply(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		return context.WithDeadline(ctx, deadline.Add(-replyTime))
	}
	return context.WithCancel(ctx)
}

func (g *Gate) logOutput(name string, verdict ca.Verdict) {
	if verdict.Output != "" {
		g.commit.QuotaLog().Info("the policy program printed", "name", name, "output", verdict.Output)
	}
}

// These bound the requests that run a policy program or wait to.
const (
	maxAsking = 1024
	// A frontend forwards 64 plain requests at once, and 64 with a token. Those whose token
	// is refused come here too, and must leave half of their share to the tokens that hold.
	maxAskingPerFrontend = 96
	// maxAskingForRepeats is the length beyond which requests that already wait leave the queue to new ones.
	maxAskingForRepeats = 32
)

// policyQueue counts the requests that are with the policy program.
type policyQueue struct {
	mu         sync.Mutex
	total      int
	byFrontend map[string]int
}

func (q *policyQueue) enter(frontend string, share int, repeat bool) (leave func(), ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.total >= maxAsking || repeat && q.total >= maxAskingForRepeats || frontend != "" && q.byFrontend[frontend] >= share {
		return nil, false
	}
	if q.byFrontend == nil {
		q.byFrontend = map[string]int{}
	}
	q.total++
	q.byFrontend[frontend]++
	return func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.total--
		q.byFrontend[frontend]--
	}, true
}
