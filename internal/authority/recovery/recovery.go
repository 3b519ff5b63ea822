package recovery

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/big"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/feed"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Recovery deals with what the latest restore lost. It is safe for concurrent use.
type Recovery struct {
	db          *state.DB
	clock       *commit.Clock
	commit      *commit.Committer
	signer      *signer.Signer
	feed        *feed.Feed
	revokeToken func(*state.Tx, *pb.Token)
	// epoch began with that restore, and is nil if there was none. None happens while an authority runs.
	epoch *pb.Epoch
	// handingOver holds the names of the frontends that are doing so.
	handingOver sync.Map
}

// New returns the recovery of the store that v shows and m commits to.
func New(v *state.View, m *commit.Committer, s *signer.Signer, f *feed.Feed, revokeToken func(*state.Tx, *pb.Token)) *Recovery {
	return &Recovery{db: m.DB, clock: m.Clock, commit: m, signer: s, feed: f, revokeToken: revokeToken, epoch: v.Epoch()}
}

// CRL numbers follow the clock, in milliseconds.
const (
	// crlLeap takes a restore past the numbers of the lost history, even if its clock is behind.
	crlLeap = 10 * 365 * 24 * time.Hour
	// maxCRLRaise keeps a frontend from using the numbers up.
	maxCRLRaise = 200 * 365 * 24 * time.Hour
)

func millis(t time.Time) uint64 { return uint64(max(t.UnixMilli(), 0)) }

// BeginEpoch records that the store was restored.
func BeginEpoch(tx *state.Tx, trust *state.Trust) {
	backedUp, previous := tx.HeadTime(), tx.Epoch()
	age := max(tx.Now().Sub(backedUp), 0)
	clock := millis(backedUp.Add(age).Add(crlLeap))
	floor := new(big.Int).SetUint64(clock)
	for _, issuer := range trust.Issuers {
		// A number that is ahead of the clock has grown by less than one a millisecond.
		last := state.AboveFloor(trust.Lists[ca.IssuerID(issuer)].RevocationList, previous).Number
		if last != nil {
			floor = larger(floor, new(big.Int).Add(last, big.NewInt(age.Milliseconds())))
		}
	}
	epoch := &pb.Epoch{Id: rand.Text(), Began: timestamppb.New(tx.Now()), BackupTime: timestamppb.New(backedUp), CrlFloor: floor.Bytes()}
	if previous != nil {
		epoch.EarlierIds = append(previous.GetEarlierIds(), previous.GetId())
	}
	tx.PutEpoch(epoch)
	tx.RaiseCRLGeneration(clock)
	tx.Log(&pb.Event{Action: pb.Action_ACTION_RESTORED, Detail: fmt.Sprintf("from a backup of %s; all tokens and sessions are void", backedUp.Format(time.RFC3339))})
}

func larger(a, b *big.Int) *big.Int {
	if a.Cmp(b) < 0 {
		return b
	}
	return a
}

// OutrunCRLs sees that a restored authority's CRLs are newer than those that a frontend has served.
func (rec *Recovery) OutrunCRLs(ctx context.Context, c commit.Caller, report *pb.Report) error {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return err
	}
	trust, limit := rec.db.Trust(), millis(rec.clock.Now().Add(maxCRLRaise))
	seen, generation := new(big.Int), report.GetCrlGenerationSeen()
	for _, issuer := range trust.Issuers {
		id := ca.IssuerID(issuer)
		own, theirs := trust.Lists[id].Number, new(big.Int).SetBytes(report.GetCrlNumbers()[id])
		if own != nil && theirs.Cmp(own) > 0 && new(big.Int).Sub(theirs, own).Cmp(big.NewInt(maxCRLRaise.Milliseconds())) < 0 {
			seen = larger(seen, theirs)
		}
	}
	if generation <= trust.Generation || generation > limit {
		generation = 0
	}
	if seen.Sign() == 0 && generation == 0 {
		return nil
	}
	return rec.signer.ChangeAndRefresh(ctx, c, func(tx *state.Tx) error {
		epoch := tx.Epoch()
		if epoch != nil && generation > 0 {
			tx.RaiseCRLGeneration(generation)
		}
		if epoch != nil && seen.Cmp(new(big.Int).SetBytes(epoch.GetCrlFloor())) > 0 {
			epoch.CrlFloor = seen.Bytes()
			tx.PutEpoch(epoch)
			tx.Log(&pb.Event{Action: pb.Action_ACTION_RESTORED, Detail: fmt.Sprintf("CRL numbers go on from %s, which a frontend has served", seen)})
		}
		return nil
	})
}

// A frontend that joined or renewed after the backup has no role, but goes on serving what it
// last heard. The authority learns of it when it calls, or from another frontend's hand-over,
// and counts it as a place that lacks revocations until it joins again or is revoked.

// HearingUndone lets a client finish its handshake if the restore undid the rotation to its CA.
// Identify refuses it all the same, but so both sides learn why.
func (rec *Recovery) HearingUndone(base *tls.Config) *tls.Config {
	if rec.epoch == nil {
		return base
	}
	outer := base.Clone()
	outer.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		config, err := base.GetConfigForClient(hello)
		if err != nil {
			return nil, err
		}
		trust, config := rec.db.Trust(), config.Clone()
		config.ClientCAs = x509.NewCertPool()
		for _, cert := range trust.Chain.Certificates() {
			config.ClientCAs.AddCert(state.Anchor(cert))
		}
		config.VerifyConnection = func(conn tls.ConnectionState) error {
			if len(conn.VerifiedChains) == 0 {
				return nil
			}
			// Only a CA of the chain may vouch for the date of an undone one. Others under a shared root could give any.
			path := conn.VerifiedChains[0]
			if len(path) > 1 && trust.IssuesLeaves(ca.IssuerID(path[1])) || len(path) == 3 && state.IsUndone(path[1], rec.epoch) {
				return nil
			}
			return errors.New("the client's certificate is not from a CA of this authority")
		}
		return config, nil
	}
	return outer
}

// NoteForgotten stores a frontend that has shown a certificate which the restore lost.
func (rec *Recovery) NoteForgotten(ctx context.Context, forgotten *state.ForgottenError) error {
	cert := forgotten.Certificate
	name := peerid.MemberName(cert)
	if !peerid.Has(cert, peerid.Member(datadir.RoleName(pb.Role_ROLE_FRONTEND), name)) || name == "" {
		return nil
	}
	loss := &pb.Loss{Issuance: state.NewIssuance(cert, forgotten.Issuer, &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: name}), Certificate: cert.Raw}
	noted, err := state.Read(ctx, rec.db, func(v *state.View) bool {
		return v.OpenLoss(loss).GetLoss().GetCertificate() != nil || forgotten.Undone && v.Waived(loss)
	})
	if err != nil || noted {
		return err
	}
	if _, err = rec.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		tx.PutOpenLoss(&pb.OpenLoss{Loss: loss, Frontends: []string{name}})
		tx.Log(&pb.Event{Action: pb.Action_ACTION_REFUSED, Kind: pb.Kind_KIND_FRONTEND, Name: name, Serial: state.FormatSerial(cert.SerialNumber.Bytes()), Detail: "a restore lost its certificate"})
		return nil
	}); err == nil {
		rec.feed.Wake()
	}
	return err
}

// rejoined reports whether a frontend has joined since the restore.
func rejoined(v *state.View, frontend string) bool {
	return slices.ContainsFunc(historySinceRestore(v, frontend, pb.Action_ACTION_JOINED), func(item *pb.HistoryItem) bool {
		return item.GetEvent().GetKind() == pb.Kind_KIND_FRONTEND
	})
}
