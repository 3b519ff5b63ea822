package proxy

import (
	"context"
	"errors"
)

// Run runs a frontend until ctx ends, and then returns nil.
func Run(_ context.Context, config Config) error {
	config.withDefaults().Logger.Debug("starting the frontend")
	return errors.New("this build has no frontend")
}
