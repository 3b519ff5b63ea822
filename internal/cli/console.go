package cli

import (
	"context"
	"log/slog"
	"time"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/console"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/listener"
)

type consoleJSON struct {
	Link string `json:"link"`
}

func consoleCommand() *cli.Command {
	return &cli.Command{
		Name:  "console",
		Usage: "review and decide in a browser, with your own credentials",
		Description: `It listens on loopback, and prints a link that logs in one browser, once. Paste
the link into the browser: as an argument to a program, other users could read it.
The session ends with the command.

Examples:
  fleetpki console
  fleetpki console --listen 127.0.0.1:8180`,
		Flags: []cli.Flag{
			cmdline.Flag("listen", "127.0.0.1:0", "the loopback `ADDRESS` to listen on; port 0 is any free one", console.ParseAddress),
		},
		Action: func(c *cli.Context) error {
			return untilSignal(c.Context, func(ctx context.Context) error { return serveConsole(ctx, c) })
		},
	}
}

func serveConsole(ctx context.Context, c *cli.Context) error {
	conn, err := client.Open(dataDir(c), pb.Role_ROLE_ADMIN, nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.CheckLogin(time.Now()); err != nil {
		return err
	}
	l, err := listener.Listen(ctx, cmdline.Value[string](c, "listen"), "--listen")
	if err != nil {
		return err
	}
	defer l.Close()
	pages, err := console.New(conn, l)
	if err != nil {
		return err
	}
	ui.Notef(c, "Paste this link into a browser within %.0f minutes. It works once. Ctrl-C ends the session.", console.LinkLifetime.Minutes())
	if err := ui.Resultf(c, consoleJSON{pages.Link()}, "%s\n", pages.Link()); err != nil {
		return err
	}
	go keepAdminRenewed(ctx, c, conn)
	return pages.Serve(ctx, slog.New(slog.NewTextHandler(c.App.ErrWriter, nil)))
}

// keepAdminRenewed does for a long session what each short command does as it starts.
func keepAdminRenewed(ctx context.Context, c *cli.Context, conn *client.Client) {
	for running := true; running; running = flow.Sleep(ctx, 10*time.Minute) {
		renewAdmin(ctx, c, conn)
	}
}
