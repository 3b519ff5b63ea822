package authority

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// sessionTTL and sessionTokenSize are Salt's.
	sessionTTL       = 12 * time.Hour
	sessionTokenSize = 20
	// jobOwnerTTL is well past the day for which Salt keeps a job by default.
	jobOwnerTTL = 30 * 24 * time.Hour
	maxJIDSize  = 64
)

// StartSession returns a new salt-api token for a login that has been verified. Only its hash is stored.
func (a *Authority) StartSession(ctx context.Context, login *pb.Login) (string, *pb.Session, error) {
	raw := make([]byte, sessionTokenSize)
	_, _ = rand.Read(raw) // It never returns an error.
	secret, now := hex.EncodeToString(raw), a.now()
	session := &pb.Session{Login: login, Start: timestamppb.New(now), Expires: timestamppb.New(now.Add(sessionTTL))}
	if _, err := a.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		tx.PutSession(digestOf([]byte(secret)), session)
		return nil
	}); err != nil {
		return "", nil, err
	}
	return secret, session, nil
}

// Session returns the session of a salt-api token, or Unauthenticated.
func (a *Authority) Session(ctx context.Context, secret string) (*pb.Session, error) {
	session, err := state.Read(ctx, a.db, func(v *state.View) *pb.Session { return v.Session(digestOf([]byte(secret))) })
	if err == nil && (session == nil || a.now().After(session.GetExpires().AsTime())) {
		return nil, errkind.Unauthenticated.Errorf("the token is unknown or has expired; log in again")
	}
	return session, err
}

// EndSession makes a salt-api token worthless.
func (a *Authority) EndSession(ctx context.Context, secret string) error {
	_, err := a.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		tx.DeleteSession(digestOf([]byte(secret)))
		return nil
	})
	return err
}

// EndSessions ends every salt-api session whose login has lapsed.
func (a *Authority) EndSessions(ctx context.Context, lapsed func(*pb.Login) bool) error {
	digests, err := state.Read(ctx, a.db, func(v *state.View) [][]byte { return v.Sessions(lapsed) })
	if err != nil || len(digests) == 0 {
		return err
	}
	_, err = a.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		for _, digest := range digests {
			tx.DeleteSession(digest)
		}
		return nil
	})
	return err
}

// RecordJob notes who started a job, since the master knows only our service account.
func (a *Authority) RecordJob(ctx context.Context, jid string, owner *pb.Login) error {
	if jid == "" || len(jid) > maxJIDSize {
		return errkind.Invalid.Errorf("%.70q is not a jid", jid)
	}
	_, err := a.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		if tx.JobOwner(jid) == nil {
			tx.PutJobOwner(jid, &pb.Login{Eauth: owner.GetEauth(), Name: owner.GetName()}, tx.Now().Add(jobOwnerTTL))
		}
		return nil
	})
	return err
}

// JobOwner returns who started a job through the salt-api, or nil.
func (a *Authority) JobOwner(ctx context.Context, jid string) (*pb.Login, error) {
	return state.Read(ctx, a.db, func(v *state.View) *pb.Login { return v.JobOwner(commit.Clip(jid, maxJIDSize+1)) })
}

// AcceptedIDs returns the ids that have an accepted Salt key, in order.
func (a *Authority) AcceptedIDs(ctx context.Context) ([]string, error) {
	return state.Read(ctx, a.db, func(v *state.View) []string { return v.NamesIn(pb.State_STATE_ACCEPTED) })
}
