package cli

import (
	"bytes"
	"io"
	"log/slog"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc/grpclog"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
)

var logLevels = map[string]slog.Level{"debug": slog.LevelDebug, "info": slog.LevelInfo, "warn": slog.LevelWarn, "error": slog.LevelError}

func newLogger(c *cli.Context) *slog.Logger {
	options := &slog.HandlerOptions{Level: logLevels[cmdline.Value[string](c, "log-level")]}
	if cmdline.Value[string](c, "log-format") == "json" {
		return slog.New(slog.NewJSONHandler(jsonLog{c.App.ErrWriter}, options))
	}
	return slog.New(slog.NewTextHandler(c.App.ErrWriter, options))
}

// jsonLog escapes what the JSON handler does not. Each write is a whole record.
type jsonLog struct{ to io.Writer }

func (l jsonLog) Write(record []byte) (int, error) {
	if _, err := l.to.Write(display.JSON(record)); err != nil {
		return 0, err
	}
	return len(record), nil
}

// withOneLog has a server's libraries write to its log. If that is JSON, so do its notes and the error that ends it.
func withOneLog(serve cli.ActionFunc) cli.ActionFunc {
	return func(c *cli.Context) error {
		logger := newLogger(c)
		slog.SetDefault(logger)
		logGRPC(c, logger.With("library", "grpc").Handler())
		if cmdline.Value[string](c, "log-format") != "json" {
			return serve(c)
		}
		c.App.ErrWriter = notesAsRecords{c.App.ErrWriter, logger}
		if err := serve(c); err != nil {
			logger.Error("cannot go on", "error", err)
			return loggedError{err}
		}
		return nil
	}
}

// loggedError is in the log already, and sets only the exit status.
type loggedError struct{ error }

func (e loggedError) Unwrap() error { return e.error }

func logGRPC(c *cli.Context, handler slog.Handler) {
	details := io.Discard
	if handler.Enabled(c.Context, slog.LevelDebug) {
		details = slog.NewLogLogger(handler, slog.LevelDebug).Writer()
	}
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(details, io.Discard, slog.NewLogLogger(handler, slog.LevelError).Writer()))
}

// notesAsRecords passes the log's own records on, and makes a warning of any other text.
type notesAsRecords struct {
	to     io.Writer
	logger *slog.Logger
}

func (n notesAsRecords) Write(text []byte) (int, error) {
	if bytes.HasPrefix(text, []byte(`{"`+slog.TimeKey+`":`)) {
		return n.to.Write(text)
	}
	if note := bytes.TrimSpace(bytes.TrimPrefix(text, []byte("warning:"))); len(note) > 0 {
		n.logger.Warn(string(note))
	}
	return len(text), nil
}
