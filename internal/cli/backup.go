package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state/backup"
)

const backupPassphraseVariable = "FLEETPKI_BACKUP_PASSPHRASE" //nolint:gosec // Only its name.

type backupJSON struct {
	File            string `json:"file"`
	Time            string `json:"time"`
	Revision        uint64 `json:"revision"`
	RootFingerprint string `json:"root_fingerprint"`
	// Keys is "encrypted", "token" or "none".
	Keys    string `json:"keys"`
	RootKey bool   `json:"root_key"`
}

func backupCommand() *cli.Command {
	return &cli.Command{
		Name:      "backup",
		Usage:     "copy the running authority into one file",
		ArgsUsage: "FILE",
		Description: `The whole file is encrypted under a passphrase. Only a backup with --no-keys can do
without one. Private keys never cross the network, so a backup with keys is made on
the authority's machine. FILE may be an earlier backup, which is replaced once the
new one is whole.

Examples:
  fleetpki backup /var/backups/fleetpki.backup --passphrase-file /root/backup.pass
  fleetpki backup --no-keys hourly.backup --passphrase-file /root/backup.pass`,
		Flags:  []cli.Flag{backupPassphraseFlag(), &cli.BoolFlag{Name: "no-keys", Usage: "leave the private keys out"}},
		Action: takeBackup,
	}
}

func backupPassphraseFlag() cli.Flag {
	return &cli.StringFlag{Name: "passphrase-file", Usage: "the `FILE` with the backup's passphrase; or set " + backupPassphraseVariable}
}

// hasBackupPassphrase reports whether one was given without being asked for.
func hasBackupPassphrase(c *cli.Context) bool {
	return c.IsSet("passphrase-file") || secretVariable(backupPassphraseVariable) != ""
}

// backupPassphrase returns the one that was given, or else calls ask. otherwise ends the error if nobody can be asked.
func backupPassphrase(c *cli.Context, ask func(*cli.Context, string) (string, error), otherwise string) (string, error) {
	switch passphrase := secretVariable(backupPassphraseVariable); {
	case c.IsSet("passphrase-file"):
		return secretFile("passphrase-file", c.String("passphrase-file"))
	case passphrase != "":
		return passphrase, nil
	case !ui.CanAsk():
		return "", cmdline.Usagef("a backup is encrypted; give the passphrase with --passphrase-file or %s%s", backupPassphraseVariable, otherwise)
	}
	return ask(c, "Backup passphrase")
}

func newBackupPassphrase(c *cli.Context) (string, error) {
	passphrase, err := backupPassphrase(c, ui.AskNewSecret, ", or leave the keys out with --no-keys")
	if err != nil {
		return "", err
	}
	if passphrase, err = textfile.NewSecret(passphrase); err != nil {
		return "", fmt.Errorf("the backup's passphrase: %w", err)
	}
	return passphrase, nil
}

func takeBackup(c *cli.Context) (err error) {
	path, dir := c.Args().First(), datadir.Dir(dataDir(c))
	if c.NArg() != 1 || path == "" || path == "-" {
		return cmdline.Usagef("backup takes the name of one file")
	}
	options := backup.Options{WorkFactor: backup.WorkFactor}
	if !c.Bool("no-keys") || hasBackupPassphrase(c) {
		if options.Passphrase, err = newBackupPassphrase(c); err != nil {
			return err
		}
	}
	if !c.Bool("no-keys") {
		if _, err := os.Stat(dir.SigningKeys()); errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%s holds no signing keys, and they never cross the network; run this on the authority's machine with its --dir, or pass --no-keys", string(dir))
		}
	}
	// An interrupted backup must still remove its partial file.
	ctx, stop := ui.Interruptible(c.Context)
	defer stop()
	return connectAsAdmin(c, func(conn grpc.ClientConnInterface) error {
		var keys custody.Archive
		options.Keys = func(header *pb.BackupHeader) (_ map[string][]byte, err error) {
			if c.Bool("no-keys") {
				return nil, nil
			}
			if keys, err = custody.ReadArchive(dir); err == nil {
				err = keys.Check(header.GetIssuerIds(), header.GetIssuerKeys())
			}
			for _, name := range header.GetMasterSigningKeys() {
				if err == nil && !keys.Holds(name) {
					err = fmt.Errorf("%s is missing; another authority may have it, and if it is lost, `fleetpki master rotate-signing-key` replaces it", custody.Path(dir, name))
				}
			}
			if err != nil {
				return nil, fmt.Errorf("cannot back up the keys of %s: %w; mend that, or pass --no-keys", string(dir), err)
			}
			return keys, nil
		}
		header, err := backup.Take(ctx, pb.NewBackupServiceClient(conn), path, options)
		if err != nil {
			return err
		}
		noteKeys(c, keys)
		return printBackup(c, "Wrote the backup "+display.Name(absolute(path))+".", header, keys)
	})
}

// noteKeys says what is needed besides the backup.
func noteKeys(c *cli.Context, keys custody.Archive) {
	switch {
	case len(keys) == 0:
		ui.Notef(c, "note: this backup has no private keys. To serve from it you also need the keys directory of the authority's --dir.")
		return
	case keys.InToken():
		ui.Notef(c, "note: the CA's keys stay in the PKCS#11 token, and this backup only names them. To serve from it you also need that PKCS#11 token, or its vendor's backup, and the PIN.")
	case keys.Encrypted():
		ui.Notef(c, "note: the key files keep their own passphrase inside this backup. To serve from it you need that one too.")
	}
	if !keys.HasRoot() {
		ui.Notef(c, "note: a root's key that is kept outside the data directory, or that this user cannot read, is not in this backup. Serving does not need it; keep a copy of its own.")
	}
}

func printBackup(c *cli.Context, headline string, header *pb.BackupHeader, keys custody.Archive) error {
	report := backupJSON{
		File: absolute(c.Args().First()), Time: timeText(header.GetTime()), Revision: header.GetRevision(),
		RootFingerprint: header.GetRootFingerprint(), Keys: "none", RootKey: keys.HasRoot(),
	}
	if keys.InToken() {
		report.Keys = "token"
	} else if len(keys) > 0 {
		report.Keys = "encrypted"
	}
	return ui.Resultf(c, report, "%s\n%s", headline, ui.Facts{
		{"Taken", report.Time}, {"Revision", fmt.Sprint(report.Revision)}, {"Root fingerprint", display.Name(report.RootFingerprint)}, {"Keys", report.Keys},
	})
}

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
	ctx, stop := ui.Interruptible(c.Context)
	defer stop()
	restored, err := offline.Restore(ctx, offline.RestoreOptions{
		File: c.Args().First(), Dir: dataDir(c), Store: database, DryRun: c.Bool("dry-run"), MustVouch: hasBackupPassphrase(c),
		Passphrase: func() (string, error) { return backupPassphrase(c, ui.AskSecret, "") },
	})
	if err != nil {
		return err
	}
	noteKeys(c, restored.Keys)
	age := backupAge(time.Since(restored.Header.GetTime().AsTime()))
	if c.Bool("dry-run") {
		return printBackup(c, "The backup is sound, and "+age+". Nothing was changed.", restored.Header, restored.Keys)
	}
	ui.Notef(c, "warning: the backup is %s, and all that was decided since is lost:", age)
	ui.Notef(c, "  - Hosts and admins that were revoked since are valid again at the authority, until a frontend reconnects and hands those revocations back.")
	ui.Notef(c, "  - Certificates issued since still work, but cannot be renewed, and Salt keys accepted since are unknown.")
	ui.Notef(c, "    Once the frontends have reconnected, `%s` mends those. Without a frontend, nothing remembers any of this.", commandLine(c, "settle", "--redo", "--all"))
	ui.Notef(c, "  - The policy is the backup's. If it has changed since, set it again before hosts can reach the authority.")
	ui.Notef(c, "  - All tokens and salt-api sessions are void. Frontends and admins that joined or renewed since must join again with a new token.")
	ui.Notef(c, "  - The old authority must never run again.")
	if len(restored.Keys) == 0 {
		ui.Notef(c, "Next, copy the keys to %s, and run `%s`.", datadir.Dir(absolute(dataDir(c))).SigningKeys(), startLine(c))
	} else {
		ui.Notef(c, "Next, run `%s`.", startLine(c))
	}
	return printBackup(c, "Restored the authority into "+display.Name(absolute(dataDir(c)))+".", restored.Header, restored.Keys)
}

func backupAge(age time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case age < -time.Minute:
		return fmt.Sprintf("dated %s ahead of this machine's clock", -age.Round(time.Second))
	case age >= 2*day:
		return ui.Plural(int(age/day), "day") + " old"
	default:
		return max(age, 0).Round(time.Second).String() + " old"
	}
}
