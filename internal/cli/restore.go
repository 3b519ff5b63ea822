package cli

import (
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

func restoreCommand() *cli.Command {
	return &cli.Command{
		Name:      "restore",
		Usage:     "make a new data directory from a backup",
		ArgsUsage: "FILE",
		Description: `Checks the whole file and its log first, and overwrites nothing. What was decided
after the backup is lost, but frontends hand back the revocations that they had,
and "fleetpki settle" mends the rest. With a passphrase, it refuses a file that
was not made with that passphrase.

Examples:
  fleetpki restore --dry-run fleetpki.backup
  fleetpki restore fleetpki.backup --passphrase-file /root/backup.pass
  fleetpki restore fleetpki.backup --store postgres://fleetpki@db.example.com/fleetpki`,
		Flags:  []cli.Flag{backupPassphraseFlag(), storeFlag(), &cli.BoolFlag{Name: "dry-run", Usage: "only check the backup, in a temporary directory"}},
		Action: restoreBackup,
	}
}

func restoreBackup(c *cli.Context) error {
	if c.NArg() != 1 || c.Args().First() == "" {
		return cmdline.Usagef("restore takes the name of one file")
	}
	database, err := storeLocation(c)
	if err != nil && !c.Bool("dry-run") {
		return err
	}
	ctx, stop := signal.NotifyContext(c.Context, os.Interrupt, syscall.SIGTERM)
	defer stop()
	restored, err := authority.Restore(ctx, authority.RestoreOptions{
		File: c.Args().First(), Dir: dataDir(c), Store: database, DryRun: c.Bool("dry-run"), MustVouch: hasBackupPassphrase(c),
		Passphrase: func() (string, error) {
			passphrase, _, err := backupPassphrase(c, "")
			return passphrase, err
		},
	})
	if err != nil {
		return err
	}
	noteKeys(c, restored.Keys)
	age := backupAge(time.Since(restored.Header.GetTime().AsTime()))
	if c.Bool("dry-run") {
		return printBackup(c, "The backup is sound, and "+age+". Nothing was changed.", restored.Header, restored.Keys)
	}
	notef(c, "warning: the backup is %s, and all that was decided since is lost:", age)
	notef(c, "  - Hosts and admins that were revoked since are valid again at the authority, until a frontend reconnects and hands those revocations back.")
	notef(c, "  - Certificates issued since still work, but cannot be renewed, and Salt keys accepted since are unknown.")
	notef(c, "    Once the frontends have reconnected, `%s` mends those. Without a frontend, nothing remembers any of this.", commandLine(c, "settle", "--redo", "--all"))
	notef(c, "  - All tokens and salt-api sessions are void. Frontends and admins that joined or renewed since must join again with a new token.")
	notef(c, "  - The old authority must never run again.")
	if len(restored.Keys) == 0 {
		notef(c, "Next, copy the keys to %s, and run `%s`.", datadir.Dir(absolute(dataDir(c))).SigningKeys(), startLine(c))
	} else {
		notef(c, "Next, run `%s`.", startLine(c))
	}
	return printBackup(c, "Restored the authority into "+display.Name(absolute(dataDir(c)))+".", restored.Header, restored.Keys)
}

func backupAge(age time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case age < -time.Minute:
		return fmt.Sprintf("dated %s ahead of this machine's clock", -age.Round(time.Second))
	case age >= 2*day:
		return plural(int(age/day), "day") + " old"
	default:
		return max(age, 0).Round(time.Second).String() + " old"
	}
}
