package saltapi

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/eauth"
)

const (
	// reviewEvery is how soon an edit of the password file closes the event streams that it ends.
	reviewEvery = time.Second
	// reviewTimeout keeps an outage of the store from holding up a start or a reload.
	reviewTimeout = 10 * time.Second
)

// sessionReview is what the stored sessions were last compared with.
type sessionReview struct {
	mu        sync.Mutex
	settings  *settings
	passwords eauth.Passwords
}

// reviewSessions deletes the sessions of users who have a new password, or no password or rules
// any more. Each request checks that too, but only deleting keeps a session from coming back
// with an old copy of a file, or from working at an authority that has yet to get the new one.
// It does nothing unless the auth file was read again or the password file has changed.
func (s *Server) reviewSessions(ctx context.Context) error {
	s.review.mu.Lock()
	defer s.review.mu.Unlock()
	current := s.settings.Load()
	passwords, err := current.backends.Passwords()
	if err != nil || current == s.review.settings && maps.Equal(passwords, s.review.passwords) {
		return err
	}
	defer s.hub.Recheck()
	if err := s.authority.EndSessions(ctx, func(login *pb.Login) bool {
		return !current.backends.StillKnown(login, passwords) || !current.policy.For(login).Any()
	}); err != nil {
		return fmt.Errorf("end the salt-api sessions of changed users: %w", err)
	}
	s.review.settings, s.review.passwords = current, passwords
	return nil
}

// endSessionsLike deletes the sessions that began with the same account and password as login.
func (s *Server) endSessionsLike(ctx context.Context, login *pb.Login) error {
	return s.authority.EndSessions(ctx, func(other *pb.Login) bool {
		return other.GetEauth() == login.GetEauth() && other.GetName() == login.GetName() && other.GetPasswordStamp() == login.GetPasswordStamp()
	})
}

// watchSessions reviews the sessions until ctx ends, and so also repeats a review that failed.
func (s *Server) watchSessions(ctx context.Context) {
	ticker := time.NewTicker(reviewEvery)
	defer ticker.Stop()
	for failing := false; ; {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
		err := s.reviewSessions(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			s.authority.Logger().Error("salt-api cannot review its sessions, and keeps trying", "error", err)
		}
		failing = err != nil
	}
}
