package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/urfave/cli/v2"
	"google.golang.org/grpc/grpclog"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/listener"
)

func daemonFlags() []cli.Flag {
	return []cli.Flag{
		cmdline.Flag("stop-delay", "", "when told to stop, fail the health check but go on serving for `DURATION`", display.ParseDuration),
		cmdline.ChoiceFlag("log-level", "info", "the lowest `LEVEL` to log", "debug", "info", "warn", "error"),
		cmdline.ChoiceFlag("log-format", "text", "the log's `FORMAT`", "text", "json"),
	}
}

func listenFlag(name, fallback, usage string) cli.Flag {
	return cmdline.Flag(name, fallback, usage, func(address string) (string, error) { return address, checkListen(address, fallback) })
}

func puppetListenFlag() cli.Flag {
	return cmdline.Flag("listen", ":8140", "the `ADDRESS` of the Puppet CA API and of bootstrap, or off", func(address string) (string, error) {
		if address == listener.Off {
			return address, nil
		}
		return address, checkListen(address, ":8140, or off")
	})
}

func checkListen(address, example string) error {
	_, port, splitErr := net.SplitHostPort(address)
	if _, err := strconv.ParseUint(port, 10, 16); splitErr != nil || err != nil {
		return errors.New("write :PORT or HOST:PORT, such as " + example)
	}
	return nil
}

// runDaemon is untilSignal for a server that outlives SIGHUP, and that leaves its load balancer before it stops.
func runDaemon(c *cli.Context, serve func(context.Context, hangups) error) error {
	if underSystemd() {
		if err := abortOnCrash(); err != nil {
			return err
		}
	}
	defer runtime.KeepAlive(make([]byte, ballastSize))
	if os.Getenv("GOGC") == "" {
		paceCollector()
	}
	hangup := make(chan os.Signal, 1)
	signal.Notify(hangup, syscall.SIGHUP)
	return untilSignal(c.Context, func(ctx context.Context) error {
		ctx, cancel := listener.DelayStop(ctx, cmdline.Value[time.Duration](c, "stop-delay"))
		defer cancel()
		return serve(ctx, hangup)
	})
}

// untilSignal runs a server until SIGINT or SIGTERM asks it to stop, which is a
// success. A second signal ends the process at once.
func untilSignal(ctx context.Context, serve func(context.Context) error) error {
	ctx, stop := ui.Interruptible(ctx)
	defer stop()
	context.AfterFunc(ctx, stop)
	err := serve(ctx)
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

func metricsListenFlag() cli.Flag {
	return &cli.StringFlag{Name: "metrics-listen", Usage: "serve /metrics, /healthz and /readyz over plain HTTP at `ADDRESS`"}
}

func underSystemd() bool { return os.Getenv("NOTIFY_SOCKET") != "" }

// announceReady ends the start of a systemd service of Type=notify.
func announceReady(c *cli.Context) { tellSystemd(c, daemon.SdNotifyReady) }

// announceStop tells systemd at the signal to stop, which is before --stop-delay
// has run, or else when the returned function is called.
func announceStop(c *cli.Context) (stopped func()) {
	stopping, release := ui.Interruptible(context.WithoutCancel(c.Context))
	told := make(chan struct{})
	context.AfterFunc(stopping, func() {
		defer close(told)
		release() // A second signal must end the process.
		tellSystemd(c, daemon.SdNotifyStopping)
	})
	return func() {
		release()
		<-told
	}
}

// tellSystemd does nothing unless NOTIFY_SOCKET is set.
func tellSystemd(c *cli.Context, state string) {
	if _, err := daemon.SdNotify(false, state); err != nil {
		newLogger(c).Warn("systemd could not be notified; check NOTIFY_SOCKET", "state", state, "error", err)
	}
}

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

// hangups delivers SIGHUP.
type hangups <-chan os.Signal

// each reads the settings again at every signal until ctx ends, and hands them
// to apply. It logs the changes that are not reloadable.
func (h hangups) each(ctx context.Context, started *cli.Context, reloadable []string, apply func(*cli.Context) error) {
	logger, inForce := newLogger(started), started
	for {
		select {
		case <-ctx.Done():
			return
		case <-h:
		}
		fresh, err := cmdline.Reread(started, rootCommand().Command(started.Command.Name))
		if err == nil {
			err = apply(fresh)
		}
		if err != nil {
			logger.Error("nothing was reloaded, and the old settings stay in force", "error", err)
			// `systemctl reload` only sends the signal, so it has reported success by now.
			tellSystemd(started, "STATUS=The last reload failed; see the log")
			continue
		}
		tellSystemd(started, "STATUS=")
		var changed, stale []string
		for _, flag := range started.Command.Flags {
			switch name := flag.Names()[0]; {
			case slices.Contains(reloadable, name):
				if fresh.String(name) != inForce.String(name) {
					changed = append(changed, name)
				}
			case fresh.String(name) != started.String(name):
				stale = append(stale, name)
			}
		}
		if len(stale) > 0 {
			logger.Warn("some changes need a restart", "keys", strings.Join(stale, ","))
		}
		logger.Info("reloaded", "changed", cmp.Or(strings.Join(changed, ","), "none"))
		inForce = fresh
	}
}
