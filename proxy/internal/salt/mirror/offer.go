package mirror

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

const (
	offerTimeout  = 20 * time.Second
	maxOfferDelay = 2 * time.Second
	// maxOfferBytes keeps a batch of large files within gRPC's limit on a message.
	maxOfferBytes = 1 << 20
	maxRefusals   = 50_000
)

// offer is a key on its way to the authority. One in the accepted state comes
// from the ledger: the master accepted it on its own, and its file is gone.
type offer struct {
	*keyFile
	// sum covers the file and the id's claims, so it changes when the answer might.
	sum [sha256.Size]byte
}

// offerer hands the authority the keys that minions presented to the master.
type offerer struct {
	*Mirror
	// refused remembers the files not to offer again. They stay where they are,
	// so that a minion which keeps sending one causes no further writes.
	refused   *lru.Cache[[sha256.Size]byte, struct{}]
	reminders reminders
	// What the current round left undone, and whether the last met a limit.
	result              outcome
	limited, wasLimited bool
	strangers           strangers
}

func newOfferer(m *Mirror) *offerer {
	refused, _ := lru.New[[sha256.Size]byte, struct{}](maxRefusals) // It fails only for a size below one.
	return &offerer{Mirror: m, refused: refused, reminders: newReminders(m.opts.Authority)}
}

func (o *offerer) run(ctx context.Context) {
	backoff := worker.Backoff{Max: maxOfferDelay}
	rescan := time.NewTicker(o.timing.rescan)
	defer rescan.Stop()
	o.offered.keepAll()
	for {
		due := o.offersDue.Load()
		w := o.offered.take()
		w.all = w.all || due > o.offersDone.get()
		err := o.round(ctx, w)
		o.offersDone.set(due)
		if err != nil {
			o.offered.keepAll()
			if !flow.Sleep(ctx, backoff.Next()) {
				return
			}
			continue
		}
		backoff.Reset()
		var again <-chan time.Time
		if o.result.unfinished {
			again = time.After(o.timing.writing / 2)
		}
		select {
		case <-o.offered.wake:
		case <-again:
		case <-rescan.C:
			o.offered.keepAll()
		case <-ctx.Done():
			return
		}
	}
}

// round fails if it had to stop early, as it does in an outage.
func (o *offerer) round(ctx context.Context, w work) error {
	o.result = outcome{}
	visit := func(ids []string) error { return o.submit(ctx, o.readOffered(ids)) }
	var err error
	if w.all {
		o.wasLimited, o.limited, o.strangers = o.limited, false, strangers{}
		if err = o.submitLocal(ctx); err == nil {
			err = o.opts.Master.eachFile(offeredStates, visit)
		}
	} else {
		for batch := range slices.Chunk(w.ids, batchSize) {
			if err = visit(batch); err != nil {
				break
			}
		}
	}
	if err == nil {
		o.problems.Set(strangersCheck, o.strangers.describe(o.opts.Master))
	}
	switch kind, failure := errkind.Of(err), cmp.Or(err, o.result.failure); {
	case kind == errkind.Unavailable || kind == errkind.Unauthenticated:
		// The replica tells of these.
	case failure != nil:
		o.problems.Set(offersCheck, fmt.Errorf("cannot offer the Salt master's new keys: %w", failure))
	case w.all:
		o.problems.Set(offersCheck, nil)
	}
	return err
}

func (o *offerer) readOffered(ids []string) (files []*keyFile) {
	for _, id := range ids {
		for _, state := range offeredStates {
			f, err := o.opts.Master.read(state, id)
			switch {
			case err != nil:
				o.result.fail(err)
			case f == nil:
			case o.unfinished(f):
				o.result.unfinished = true
				o.offered.keep(id)
			case !o.opts.Scope.Has(id):
				o.strangers.add(id)
			default:
				files = append(files, f)
			}
		}
	}
	return files
}

func (o *offerer) submitLocal(ctx context.Context) error {
	return o.ledger.eachPage(ctx, localTable, func(ids []string) error {
		var files []*keyFile
		if err := o.ledger.view(ctx, func(r store.Reader) {
			for _, id := range ids {
				files = append(files, &keyFile{state: keystore.Accepted, id: id, text: string(r.Get(localTable + id))})
			}
		}); err != nil {
			return err
		}
		if err := o.requestLate(ctx, files); err != nil {
			return err
		}
		return o.submit(ctx, files)
	})
}

// requestLate asks for keys that were accepted locally and had to be undone, as during an outage. A rule may yet admit them.
func (o *offerer) requestLate(ctx context.Context, files []*keyFile) error {
	var requests []*pb.KeyRequest
	err := o.opts.Replica.View(ctx, func(v *state.View) error {
		for _, f := range files {
			if _, decided := state.Claims(v.Minion(f.id)).Mirror(); !decided {
				requests = append(requests, &pb.KeyRequest{Action: pb.KeyAction_KEY_ACTION_ACCEPT, Id: f.id, PublicKey: f.text, Unannounced: true})
			}
		}
		return nil
	})
	if err == nil && requests != nil {
		_, _, err = o.ask(ctx, requests, offerTimeout)
	}
	return err
}

func (o *offerer) submit(ctx context.Context, files []*keyFile) error {
	news, known, waiting, err := o.sort(ctx, files)
	if err != nil {
		return err
	}
	o.reminders.send(ctx, waiting)
	o.discard(ctx, known)
	for len(news) > 0 {
		batch, request := firstBatch(news, func(next offer) int { return len(o.textOf(next.keyFile)) }), &pb.OfferRequest{}
		for _, next := range batch {
			request.Keys = append(request.Keys, &pb.OfferedKey{Id: []byte(next.id), Text: []byte(o.textOf(next.keyFile))})
		}
		if err := o.send(ctx, request, batch); err != nil {
			return err
		}
		news = news[len(batch):]
	}
	return nil
}

// sort finds the files that the authority has to hear of, and those that it has. Of these, it is to be reminded of waiting.
func (o *offerer) sort(ctx context.Context, files []*keyFile) (news []offer, known []*keyFile, waiting []*pb.OfferedKey, err error) {
	if len(files) == 0 {
		return nil, nil, nil, nil
	}
	err = o.opts.Replica.View(ctx, func(v *state.View) error {
		for _, f := range files {
			minion := v.Minion(f.id)
			key, keyErr := f.key()
			var claims keystore.Claims
			if keyErr == nil {
				claims = state.Claims(minion)
			}
			sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q", f.id, f.text, claims))
			_, refused := o.refused.Get(sum)
			// A master does not ask about a key that it was given, so then the replica may be behind.
			mirrored, _ := claims.Mirror()
			switch {
			case keyErr == nil && mirrored.Identity != key.Identity && holds(claims, key) &&
				slices.Contains(state.FindKey(minion, key.Identity).GetSeenBy(), o.opts.Name):
				known = append(known, f)
				if f.state != keystore.Accepted && o.reminders.due(minion, time.Now()) {
					waiting = append(waiting, &pb.OfferedKey{Id: []byte(f.id), Text: []byte(claims[0].Text)})
				}
			case !refused:
				news = append(news, offer{f, sum})
			}
		}
		return nil
	})
	return news, known, waiting, err
}

// textOf stands in for a file that was too large to read, so that the authority can record that cause.
func (o *offerer) textOf(f *keyFile) string {
	if f.unreadable != nil {
		if info, err := os.Lstat(o.opts.Master.path(f)); err == nil && info.Mode().IsRegular() && info.Size() > keystore.MaxKeySize {
			return strings.Repeat("?", keystore.MaxKeySize+1)
		}
	}
	return f.text
}

func (o *offerer) send(ctx context.Context, request *pb.OfferRequest, offers []offer) error {
	limited, cancel := context.WithTimeout(ctx, offerTimeout)
	defer cancel()
	reply, err := o.opts.Authority.Offer(limited, request)
	if err != nil {
		return err
	}
	if len(reply.GetResults()) != len(offers) {
		return fmt.Errorf("the authority answered for %d keys of %d", len(reply.GetResults()), len(offers))
	}
	var done []*keyFile
	for i, result := range reply.GetResults() {
		switch f := offers[i]; {
		case result.GetRefusal() == "":
			done = append(done, f.keyFile)
		case result.GetRetry():
			if !o.limited && !o.wasLimited {
				o.opts.Logger.Warn("the authority takes no more Salt keys for now; they wait on this master", "cause", result.GetRefusal())
			}
			o.limited = true
		default:
			o.refuse(f, result.GetRefusal())
			if f.state == keystore.Accepted {
				done = append(done, f.keyFile)
			}
		}
	}
	o.discard(ctx, done)
	return nil
}

func (o *offerer) refuse(f offer, cause string) {
	if f.state != keystore.Accepted {
		o.refused.Add(f.sum, struct{}{})
	}
	if f.unreadable != nil {
		cause = f.unreadable.Error()
	}
	o.opts.Logger.Warn("the authority refused a Salt key; once the minion is mended, remove this file", "id", f.id, "file", o.opts.Master.path(f.keyFile), "cause", cause)
}

// discard drops offers that need not be made again.
func (o *offerer) discard(ctx context.Context, files []*keyFile) {
	var local []*keyFile
	for _, f := range files {
		if f.state == keystore.Accepted {
			local = append(local, f)
		} else {
			o.result.fail(o.opts.Master.removeIfUnchanged(f))
		}
	}
	if len(local) == 0 {
		return
	}
	o.result.fail(o.ledger.update(ctx, func(w store.Writer) {
		for _, f := range local {
			if string(w.Get(localTable+f.id)) == f.text {
				w.Delete(localTable + f.id)
			}
		}
	}))
}
