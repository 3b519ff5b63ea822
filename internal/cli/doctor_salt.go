package cli

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/doctor/saltdoctor"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
)

const maxSaltWorkers = 1000

func doctorSaltCommand() *cli.Command {
	return &cli.Command{
		Name:  "salt",
		Usage: "find out why this Salt minion cannot sign in",
		Description: `It checks the minion's files, probes the master, and if all is well signs in with
the minion's id and key. It changes nothing on this host. On the master, the
sign-in leaves what the minion's own would: an unknown id becomes pending.

Without --config it reads the file "minion" two levels above --pki-dir, if that
names this directory, and otherwise infers the settings. With an admin's
credentials in --dir, it tells a rejected key from a denied one.

Examples:
  fleetpki doctor salt --master salt.example.com:4506 --pki-dir /etc/salt/pki/minion --name web1
  fleetpki doctor salt --master salt.example.com --config /etc/salt/minion --json`,
		Flags: []cli.Flag{
			cmdline.Flag("master", "", "the master's `HOST:PORT`; the port is 4506 unless given", parseSaltMaster),
			&cli.StringFlag{Name: "pki-dir", Usage: "the minion's pki_dir, `DIR`"},
			&cli.StringFlag{Name: "name", Usage: "the minion's `ID`"},
			&cli.StringFlag{Name: "config", Usage: "the minion's configuration `FILE`, which can stand in for --pki-dir and --name"},
			&cli.IntFlag{Name: "workers", Value: 5, Usage: "the master's worker_threads: send `N` probes, to meet a stuck one"},
			cmdline.Flag("timeout", "10s", "wait `DURATION` for each reply", cmdline.ParseDuration),
		},
		Action: func(c *cli.Context) error {
			options, err := saltDoctorOptions(c)
			if err != nil {
				return err
			}
			// Not asAdmin, which may renew the certificate, and so write a file.
			if conn, err := client.Open(dataDir(c), pb.Role_ROLE_ADMIN, nil); err == nil {
				defer conn.Close()
				options.Authority = saltAuthority{c, pb.NewAdminServiceClient(conn), options.Timeout}
			}
			findings, err := saltdoctor.Diagnose(c.Context, options)
			if err != nil {
				return err
			}
			return printDiagnosis(c, findings)
		},
	}
}

func parseSaltMaster(text string) (string, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = strings.Trim(text, "[]"), "4506"
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 || host == "" || strings.ContainsAny(host, "/ ") {
		return "", errors.New("use HOST or HOST:PORT, such as salt.example.com:4506")
	}
	return net.JoinHostPort(host, port), nil
}

func saltDoctorOptions(c *cli.Context) (o saltdoctor.Options, err error) {
	o = saltdoctor.Options{
		Master: cmdline.Value[string](c, "master"), PKIDir: c.String("pki-dir"), ID: c.String("name"),
		Workers: c.Int("workers"), Timeout: cmdline.Value[time.Duration](c, "timeout"),
	}
	switch {
	case c.NArg() > 0:
		return o, cmdline.Usagef("doctor salt takes no arguments; give the minion's id with --name")
	case o.Master == "":
		return o, cmdline.Usagef("name the master with --master HOST:PORT")
	case o.Workers < 1 || o.Workers > maxSaltWorkers:
		return o, cmdline.Usagef("--workers must be from 1 to %d", maxSaltWorkers)
	case o.Timeout <= 0:
		return o, cmdline.Usagef("--timeout must be more than zero")
	case c.String("config") != "":
		if o.Config, err = saltconfig.ReadMinion(c.String("config")); err != nil {
			return o, err
		}
	case o.PKIDir == "":
		return o, cmdline.Usagef("name the minion's keys with --pki-dir DIR, or its configuration with --config FILE")
	default:
		o.Config, o.ConfigError = minionConfigAbove(absolute(o.PKIDir))
	}
	if o.Config != nil {
		o.PKIDir, o.ID = cmp.Or(o.PKIDir, o.Config.PKIDir), cmp.Or(o.ID, o.Config.ID)
	}
	if o.ID == "" {
		return o, cmdline.Usagef("give the minion's id with --name; `salt-call --local grains.get id` prints it")
	}
	o.PKIDir = absolute(o.PKIDir)
	return o, nil
}

// minionConfigAbove finds /etc/salt/minion from /etc/salt/pki/minion, or returns nil.
// It fails if there is a configuration that cannot be read.
func minionConfigAbove(pkiDir string) (*saltconfig.Minion, error) {
	path := filepath.Join(pkiDir, "..", "..", "minion")
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil, nil
	}
	config, err := saltconfig.ReadMinion(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	if !isSameDir(pkiDir, config.PKIDir) {
		return nil, nil
	}
	return config, nil
}

func isSameDir(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

type saltAuthority struct {
	c       *cli.Context
	admin   pb.AdminServiceClient
	timeout time.Duration
}

func (a saltAuthority) Claims(ctx context.Context, id string) (claims []saltdoctor.Claim, err error) {
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	err = eachEntry(ctx, a.admin, &pb.ListRequest{Pattern: id, Kind: pb.Kind_KIND_SALT}, func(e *pb.Entry) error {
		if e.GetName() == id {
			claims = append(claims, saltdoctor.Claim{State: display.Word(e.GetState()), Identity: e.GetIdentity(), Fingerprint: e.GetFingerprint()})
		}
		return nil
	})
	return claims, err
}

func (a saltAuthority) Command(words ...string) string { return commandLine(a.c, words...) }
