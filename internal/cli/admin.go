package cli

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/internal/cli/saltkey"
	"github.com/fleetpki/fleetpki/internal/cli/ui"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

// asAdmin calls use with a connection to the authority that --dir leads to.
// Check the usage first, so that a mistake is reported as one even in an outage.
func asAdmin(c *cli.Context, use func(pb.AdminServiceClient) error) error {
	return connectAsAdmin(c, func(conn grpc.ClientConnInterface) error { return use(pb.NewAdminServiceClient(conn)) })
}

// adminAction is the action of a command that has no usage to check.
func adminAction(act func(*cli.Context, pb.AdminServiceClient) error) cli.ActionFunc {
	return func(c *cli.Context) error {
		return asAdmin(c, func(admin pb.AdminServiceClient) error { return act(c, admin) })
	}
}

func connectAsAdmin(c *cli.Context, use func(grpc.ClientConnInterface) error) error {
	conn, err := client.Open(dataDir(c), pb.Role_ROLE_ADMIN, nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.CheckLogin(time.Now()); err != nil {
		return err
	}
	renewAdmin(c.Context, c, conn)
	return use(conn)
}

// renewAdmin is silent about an unreachable authority, which the command itself is about to report.
func renewAdmin(ctx context.Context, c *cli.Context, conn *client.Client) {
	if _, err := conn.RenewIfDue(ctx, time.Now()); err != nil && errkind.Of(err) != errkind.Unavailable {
		ui.Notef(c, "warning: this admin certificate is due for renewal, which failed: %v", err)
	}
}

// eachEntry visits the entries of a listing as they arrive.
func eachEntry(ctx context.Context, admin pb.AdminServiceClient, request *pb.ListRequest, visit func(*pb.Entry) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := admin.List(ctx, request)
	if err != nil {
		return err
	}
	return rpc.EachPage(stream, func(page *pb.ListResponse) error {
		for _, entry := range page.GetEntries() {
			if err := visit(entry); err != nil {
				return err
			}
		}
		return nil
	})
}

func listEntries(ctx context.Context, admin pb.AdminServiceClient, request *pb.ListRequest) ([]*pb.Entry, error) {
	var entries []*pb.Entry
	err := eachEntry(ctx, admin, request, func(entry *pb.Entry) error {
		entries = append(entries, entry)
		return nil
	})
	return entries, err
}

// saltKeysOf returns the keys that claim one id, even if that looks like a glob.
func saltKeysOf(ctx context.Context, admin pb.AdminServiceClient, id string) ([]*pb.Entry, error) {
	entries, err := listEntries(ctx, admin, &pb.ListRequest{Pattern: id, Kind: pb.Kind_KIND_SALT})
	return slices.DeleteFunc(entries, func(e *pb.Entry) bool { return e.GetName() != id }), err
}

func kindFlag() cli.Flag {
	return cmdline.ChoiceFlag("kind", "", "only this `KIND`, where the default is both kinds of host", "puppet", "salt", "frontend", "admin")
}

func chosenKind(c *cli.Context) pb.Kind {
	return enumOf[pb.Kind](pb.Kind_value, "KIND_", cmdline.Value[string](c, "kind"))
}

func dataDir(c *cli.Context) string {
	return cmp.Or(c.String("dir"), os.Getenv("FLEETPKI_DIR"), defaultDir(c.Command))
}

// defaultDir gives a frontend a directory of its own, so that it can share a
// machine with the authority.
func defaultDir(command *cli.Command) string {
	name := "fleetpki"
	if slices.Contains([]string{"frontend", "block", "unblock"}, command.Name) {
		name = "fleetpki-frontend"
	}
	system := filepath.Join("/var/lib", name)
	if runtime.GOOS != "windows" && (os.Geteuid() == 0 || readable(system)) {
		return system
	}
	home, err := os.UserConfigDir()
	if err != nil {
		return system
	}
	return filepath.Join(home, name)
}

func readable(dir string) bool {
	_, err := os.ReadDir(dir)
	return err == nil
}

func absolute(path string) string {
	if abs, err := filepath.Abs(path); err == nil {
		return abs
	}
	return path
}

// commandLine returns a command to suggest, which works when pasted into
// another shell on this machine: one without our FLEETPKI_DIR.
func commandLine(c *cli.Context, words ...string) string {
	if dir := absolute(dataDir(c)); dir != defaultDir(c.Command) {
		end := slices.Index(words, "--")
		if end < 0 {
			end = len(words)
		}
		words = slices.Concat(words[:end], []string{"--dir", dir}, words[end:])
	}
	program := os.Args[0]
	if saltkey.IsProgram(program) {
		program = "fleetpki"
	}
	return display.Shell(append([]string{program}, words...)...)
}
