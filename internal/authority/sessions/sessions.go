package sessions

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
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

// Store holds the sessions and the owners of jobs. It is safe for concurrent use.
type Store struct{ commit *commit.Committer }

// New returns the sessions in the store that m commits to.
func New(m *commit.Committer) *Store { return &Store{m} }

func digestOf(secret string) []byte {
	digest := sha256.Sum256([]byte(secret))
	return digest[:]
}

// Start returns a new session token for a login that has been verified. Only its hash is stored.
func (s *Store) Start(ctx context.Context, login *pb.Login) (string, *pb.Session, error) {
	raw := make([]byte, sessionTokenSize)
	_, _ = rand.Read(raw) // It never returns an error.
	secret, now := hex.EncodeToString(raw), s.commit.Clock.Now()
	session := &pb.Session{Login: login, Start: timestamppb.New(now), Expires: timestamppb.New(now.Add(sessionTTL))}
	if end := login.GetNotAfter(); end != nil && end.AsTime().Before(session.GetExpires().AsTime()) {
		session.Expires = end
	}
	if _, err := s.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		tx.PutSession(digestOf(secret), session)
		return nil
	}); err != nil {
		return "", nil, err
	}
	return secret, session, nil
}

// Get returns the session of a session token, or Unauthenticated.
func (s *Store) Get(ctx context.Context, secret string) (*pb.Session, error) {
	session, err := state.Read(ctx, s.commit.DB, func(v *state.View) *pb.Session { return v.Session(digestOf(secret)) })
	if err == nil && (session == nil || s.commit.Clock.Now().After(session.GetExpires().AsTime())) {
		return nil, errkind.Unauthenticated.Errorf("the token is unknown or has expired; log in again")
	}
	return session, err
}

// End makes a session token worthless.
func (s *Store) End(ctx context.Context, secret string) error {
	_, err := s.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		tx.DeleteSession(digestOf(secret))
		return nil
	})
	return err
}

// EndLapsed ends every salt-api session whose login has lapsed.
func (s *Store) EndLapsed(ctx context.Context, lapsed func(*pb.Login) bool) error {
	digests, err := state.Read(ctx, s.commit.DB, func(v *state.View) [][]byte { return v.Sessions(lapsed) })
	if err != nil || len(digests) == 0 {
		return err
	}
	_, err = s.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		for _, digest := range digests {
			tx.DeleteSession(digest)
		}
		return nil
	})
	return err
}

// RecordJob notes who started a job, since the master knows only our service account.
func (s *Store) RecordJob(ctx context.Context, jid string, owner *pb.Login) error {
	if jid == "" || len(jid) > maxJIDSize {
		return errkind.Invalid.Errorf("%.70q is not a jid", jid)
	}
	_, err := s.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		if tx.JobOwner(jid) == nil {
			tx.PutJobOwner(jid, &pb.Login{Eauth: owner.GetEauth(), Name: owner.GetName()}, tx.Now().Add(jobOwnerTTL))
		}
		return nil
	})
	return err
}

// JobOwner returns who started a job through the salt-api, or nil.
func (s *Store) JobOwner(ctx context.Context, jid string) (*pb.Login, error) {
	return state.Read(ctx, s.commit.DB, func(v *state.View) *pb.Login { return v.JobOwner(commit.Clip(jid, maxJIDSize+1)) })
}
