package cli

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/urfave/cli/v2"
)

func metricsListenFlag() cli.Flag {
	return &cli.StringFlag{Name: "metrics-listen", Usage: "serve /metrics, /healthz and /readyz over plain HTTP at `ADDRESS`"}
}

func underSystemd() bool { return os.Getenv("NOTIFY_SOCKET") != "" }

// announceReady ends the start of a systemd service of Type=notify.
func announceReady(c *cli.Context) { tellSystemd(c, daemon.SdNotifyReady) }

// announceStop tells systemd at the signal to stop, which is before --stop-delay
// has run, or else when the returned function is called.
func announceStop(c *cli.Context) (stopped func()) {
	stopping, release := signal.NotifyContext(context.WithoutCancel(c.Context), os.Interrupt, syscall.SIGTERM)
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
