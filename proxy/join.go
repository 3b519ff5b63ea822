package proxy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/proxy/internal/retry"
)

const (
	// callTimeout bounds a call that has the authority sign or commit something.
	callTimeout   = 20 * time.Second
	maxRetryDelay = 2 * time.Second
)

// connect opens the frontend's credentials, and joins first if it has none.
func connect(ctx context.Context, config Config) (*client.Client, error) {
	conn, err := client.Open(config.Dir, pb.Role_ROLE_FRONTEND, config.Authorities)
	if !errors.Is(err, fs.ErrNotExist) {
		return conn, err
	}
	if config.TokenFile == "" {
		return nil, fmt.Errorf("the frontend in %s has not joined an authority yet; run `fleetpki token create --role frontend --name NAME` there, and pass the token with --token-file", config.Dir)
	}
	t, err := token.Read(config.TokenFile)
	if err != nil {
		return nil, err
	}
	if err := join(ctx, config, t); err != nil {
		return nil, fmt.Errorf("cannot join: %w", err)
	}
	return client.Open(config.Dir, pb.Role_ROLE_FRONTEND, config.Authorities)
}

func join(ctx context.Context, config Config, t token.Token) error {
	backoff := retry.Backoff{Max: maxRetryDelay}
	for first := true; ; first = false {
		attempt, cancel := context.WithTimeout(ctx, callTimeout)
		grant, err := client.Join(attempt, config.Dir, pb.Role_ROLE_FRONTEND, config.Authorities, t)
		cancel()
		if err == nil {
			config.Logger.Info("joined the authority", "name", grant.GetName())
			return nil
		}
		if kind := errkind.Of(err); kind != errkind.Unavailable && kind != errkind.Exhausted {
			return err
		}
		if first && ctx.Err() == nil {
			config.Logger.Warn("cannot join yet; trying again until the authority answers", "cause", err)
		}
		if !retry.Sleep(ctx, backoff.Next()) {
			return ctx.Err()
		}
	}
}
