package cli

import (
	"context"
	"errors"
	"net"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/link/listener"
)

// ballastSize is heap that a server holds and never touches, so it takes no memory.
// The collector runs whenever the heap has doubled, which for the little that a
// server really keeps would be every few dozen requests. A higher GOGC would
// also multiply the peaks.
const ballastSize = 18 << 20

func daemonFlags() []cli.Flag {
	return []cli.Flag{
		cmdline.Flag("stop-delay", "", "when told to stop, fail the health check but go on serving for `DURATION`", cmdline.ParseDuration),
		cmdline.ChoiceFlag("log-level", "info", "the lowest `LEVEL` to log", "debug", "info", "warn", "error"),
		cmdline.ChoiceFlag("log-format", "text", "the log's `FORMAT`", "text", "json"),
	}
}

func listenFlag(name, fallback, usage string) cli.Flag {
	return cmdline.Flag(name, fallback, usage, func(address string) (string, error) {
		_, port, splitErr := net.SplitHostPort(address)
		if _, err := strconv.ParseUint(port, 10, 16); splitErr != nil || err != nil {
			return "", errors.New("write :PORT or HOST:PORT, such as " + fallback)
		}
		return address, nil
	})
}

// runDaemon is untilSignal for a server that outlives SIGHUP, and that leaves its load balancer before it stops.
func runDaemon(c *cli.Context, serve func(context.Context, hangups) error) error {
	if underSystemd() {
		if err := abortOnCrash(); err != nil {
			return err
		}
	}
	defer runtime.KeepAlive(make([]byte, ballastSize))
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
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop)
	err := serve(ctx)
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}
