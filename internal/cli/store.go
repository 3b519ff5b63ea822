package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
)

const storeVariable = "FLEETPKI_STORE"

type storeMoveJSON struct {
	Store    string `json:"store"`
	Changed  bool   `json:"changed"`
	SetAside string `json:"set_aside,omitempty"`
}

type storeForgetJSON struct {
	Name    string `json:"name"`
	Changed bool   `json:"changed"`
}

func storeCommand() *cli.Command {
	const examples = `Examples:
  fleetpki store move 'postgres://fleetpki@db.example.com/fleetpki?sslmode=verify-full&passfile=/etc/fleetpki/pgpass'
  fleetpki store forget ca2.example.com:/var/lib/fleetpki`
	return &cli.Command{
		Name:        "store",
		Usage:       "move the store to PostgreSQL, for several authorities",
		Description: examples,
		Subcommands: []*cli.Command{{
			Name:      "move",
			Usage:     "move the embedded store into an empty PostgreSQL database",
			ArgsUsage: "URL",
			Description: `Stop the authority first. The store is verified, copied in one transaction and
compared. The old file is set aside, and can never serve again. The password
comes from PGPASSWORD or a passfile.

` + examples,
			Action: moveStore,
		}, {
			Name:      "forget",
			Usage:     "stop waiting for an authority that is gone for good",
			ArgsUsage: "HOST:DIR",
			Description: `Revokes the server certificates of an authority that "fleetpki doctor" lists as
away, so that no rotation waits for it. It counts again if it is started again.

` + examples,
			Action: forgetAuthority,
		}},
	}
}

// storeFlag is plain text, since the error for a parsed flag would quote a password.
func storeFlag() cli.Flag {
	return &cli.StringFlag{Name: "store", Usage: "keep the store in the PostgreSQL database at `URL`, which the data directory then remembers; its password is in PGPASSWORD or a passfile"}
}

func parseStore(c *cli.Context, text string) (*postgres.URL, error) {
	at, err := postgres.Parse(text)
	if err != nil {
		return nil, cmdline.Usagef("the store's URL: %w", err)
	}
	if at.HadPassword() {
		ui.Notef(c, "warning: a password in the store's URL shows in `ps` while the command starts, and is not remembered; use PGPASSWORD or passfile=FILE")
	}
	return at, nil
}

// storeLocation returns the database of --store or of the data directory, or nil for the embedded store.
func storeLocation(c *cli.Context) (given *postgres.URL, err error) {
	if text := strings.TrimSpace(cmp.Or(c.String("store"), os.Getenv(storeVariable))); text != "" {
		if given, err = parseStore(c, text); err != nil {
			return nil, err
		}
	}
	at, err := locate.Store(datadir.Dir(dataDir(c)), given)
	return at.Database, err
}

// serverStoreLocation is storeLocation for a server, whose policy program must not inherit the password.
func serverStoreLocation(c *cli.Context) (*postgres.URL, error) {
	at, err := storeLocation(c)
	return at, errors.Join(err, os.Unsetenv("PGPASSWORD"), os.Unsetenv("PGSSLPASSWORD"), os.Unsetenv(storeVariable))
}

// adoptInto runs a step that may make an embedded store of an existing CA, and then moves that to the database, if any.
func adoptInto(c *cli.Context, at *postgres.URL, step func() error) error {
	if at == nil {
		return step()
	}
	current, err := locate.Store(datadir.Dir(dataDir(c)), nil)
	switch held := current.Database; {
	case err != nil:
		return err
	case held != nil && held.String() != at.String():
		return fmt.Errorf("the store of %s is in %s; leave out --store", dataDir(c), held)
	case held != nil || c.Bool("dry-run"):
		return step()
	}
	if err := (locate.Location{Dir: current.Dir, Database: at}).CheckEmpty(c.Context); err != nil {
		return err
	}
	if err := step(); err != nil {
		return err
	}
	if _, err := offline.MoveStore(c.Context, dataDir(c), at); err != nil {
		return fmt.Errorf("the CA is in the embedded store, and `%s` will finish: %w", commandLine(c, "store", "move", at.String()), err)
	}
	return nil
}

func moveStore(c *cli.Context) error {
	if c.NArg() != 1 {
		return cmdline.Usagef("store move takes one URL, such as postgres://fleetpki@db.example.com/fleetpki")
	}
	at, err := parseStore(c, c.Args().First())
	if err != nil {
		return err
	}
	old, err := offline.MoveStore(c.Context, absolute(dataDir(c)), at)
	switch {
	case err != nil:
		return err
	case old == "":
		ui.Printf(c, "The store is in %s already.\n", display.Text(at.String()))
	default:
		ui.Printf(c, "Moved the store to %s.\nThe old file is %s, and can never serve again.\n\nNext, start the authority:\n  %s\n",
			display.Text(at.String()), display.Name(old), startLine(c))
	}
	return ui.JSON(c, storeMoveJSON{at.String(), old != "", old})
}

func forgetAuthority(c *cli.Context) error {
	if c.NArg() != 1 {
		return cmdline.Usagef("store forget takes one authority, as `fleetpki doctor` names it")
	}
	name := c.Args().First()
	return asCAAdmin(c, func(service pb.CAServiceClient) error {
		reply, err := service.ForgetAuthority(c.Context, &pb.ForgetAuthorityRequest{Name: name})
		switch {
		case err != nil:
			return err
		case reply.GetChanged():
			ui.Printf(c, "Forgot %s, and revoked its server certificates.\nIts directory still holds signing keys and an admin's key, so destroy it.\n", display.Name(name))
		default:
			ui.Printf(c, "%s is forgotten already.\n", display.Name(name))
		}
		return ui.JSON(c, storeForgetJSON{name, reply.GetChanged()})
	})
}
