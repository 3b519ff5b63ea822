package cli

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
	"github.com/fleetpki/fleetpki/internal/cli/doctor/puppetdoctor"
	"github.com/fleetpki/fleetpki/internal/cli/doctor/saltdoctor"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:  "doctor",
		Usage: "find out what is wrong with the fleet, or with one host",
		Description: `Alone, it shows the findings of the authority, its frontends and the masters beside
them. With a frontend's --dir it asks that frontend, and needs no authority. Its
commands run on a host, and work without fleetpki too. It changes nothing, and
exits 1 if it finds a fault, or if a check could not run.

After a start, --wait asks again until all is well. With a frontend's --dir, its Salt
master must then also have answered a request, and run the extension if it has that.

Examples:
  fleetpki doctor
  fleetpki doctor --dir /var/lib/fleetpki-frontend --wait 5m
  fleetpki doctor puppet --server puppet.example.com:8140
  fleetpki doctor salt --master salt.example.com:4506 --pki-dir /etc/salt/pki/minion --name web1`,
		Subcommands: []*cli.Command{doctorPuppetCommand(), doctorSaltCommand()},
		Flags:       []cli.Flag{cmdline.Flag("wait", "", "ask again for up to `DURATION`, until all is well", display.ParseDuration)},
		Action:      doctorFleet,
	}
}

// printDiagnosis fails if any finding is a fault or an unknown.
func printDiagnosis(c *cli.Context, findings []doctor.Finding) error {
	counts := map[doctor.Level]int{}
	for _, f := range findings {
		counts[f.Level]++
		printDiagnosed(c, f)
	}
	if err := ui.JSON(c, ui.OrEmpty(findings)); err != nil {
		return err
	}
	var failures []string
	if n := counts[doctor.LevelFault]; n > 0 {
		failures = append(failures, "found "+ui.Plural(n, "fault"))
	}
	if n := counts[doctor.LevelUnknown]; n > 0 {
		failures = append(failures, "could not run "+ui.Plural(n, "check"))
	}
	if len(failures) > 0 {
		return errors.New(strings.Join(failures, ", and "))
	}
	return nil
}

var verdictWords = map[doctor.Level]string{doctor.LevelOK: "ok", doctor.LevelWarning: "WARN", doctor.LevelFault: "FAULT", doctor.LevelUnknown: "UNKNOWN"}

func printDiagnosed(c *cli.Context, f doctor.Finding) {
	parts := nonEmpty(f.Check, f.Subject, f.Cause)
	ui.Printf(c, "%-5s  %s\n", cmp.Or(verdictWords[f.Level], string(f.Level)), display.Text(strings.Join(parts, ": ")))
	label := "fix:"
	for line := range strings.Lines(f.Fix) {
		ui.Printf(c, "       %-4s %s\n", label, display.Text(strings.TrimSuffix(line, "\n")))
		label = ""
	}
}

// propagationTime outlasts the seconds for which the authority takes a change to be on its way to the frontends.
const propagationTime = 4 * time.Second

// whilePropagating asks again while a change may still be on its way, so that doctor does not call that a fault.
func whilePropagating(ask func() (done bool)) {
	for deadline := time.Now().Add(propagationTime); !ask() && time.Now().Before(deadline); {
		time.Sleep(50 * time.Millisecond)
	}
}

func doctorFleet(c *cli.Context) error {
	deadline := time.Now().Add(cmdline.Value[time.Duration](c, "wait"))
	for {
		findings := diagnoseFleet(c)
		well := !slices.ContainsFunc(findings, func(f doctor.Finding) bool { return !f.OK })
		if well || !time.Now().Before(deadline) || !flow.Sleep(c.Context, min(time.Second, time.Until(deadline))) {
			return printDiagnosis(c, findings)
		}
	}
}

func diagnoseFleet(c *cli.Context) []doctor.Finding {
	if dir, ok := frontendDir(c); ok {
		return diagnoseFrontend(c, dir)
	}
	var status *pb.StatusResponse
	if err := asAdmin(c, func(admin pb.AdminServiceClient) (err error) {
		whilePropagating(func() bool {
			status, err = admin.Status(c.Context, &pb.StatusRequest{})
			return err != nil || doctor.CaughtUp(status)
		})
		return err
	}); err != nil {
		cause, fix := errkind.CauseAndFix(err)
		fix = cmp.Or(fix, "see that `fleetpki serve` runs, and its database if it has one, and that --dir is an admin's")
		return []doctor.Finding{
			doctor.LevelFault.Found("authority", cause, fix+"; to examine a host instead, run `fleetpki doctor puppet` or `fleetpki doctor salt`"),
		}
	}
	return doctor.Fleet(status, time.Now())
}

func diagnoseFrontend(c *cli.Context, dir datadir.Dir) []doctor.Finding {
	var own *pb.OwnStatus
	var failure *pb.HealthFinding
	whilePropagating(func() bool {
		own, failure = askFrontend(c, dir)
		// A frontend cannot tell for how long a change has been on its way.
		return len(own.GetFindings()) == 0 || own.GetFindings()[0].GetCode() != finding.NotInForce
	})
	if failure != nil {
		return doctor.Verdicts(failure)
	}
	if unproven := doctor.Unproven(own); c.IsSet("wait") && len(unproven) > 0 {
		return append(doctor.Verdicts(own.GetFindings()...), unproven...)
	}
	return doctor.Frontend(own)
}

func doctorPuppetCommand() *cli.Command {
	return &cli.Command{
		Name:  "puppet",
		Usage: "find out why a Puppet agent and its server do not trust each other",
		Description: `Run it as root on an agent or a compiler, with the ssldir that "puppet config
print ssldir" shows. Without --ssldir it sees what a new agent would. Any Puppet CA
will do. It changes nothing, and exits 1 if it finds a fault.

Examples:
  fleetpki doctor puppet --server puppet.example.com:8140 --ssldir /etc/puppetlabs/puppet/ssl
  fleetpki doctor puppet --server c1.example.com --ca-server ca.example.com --alt-name puppet`,
		Flags: []cli.Flag{
			cmdline.Flag("server", "", "the `HOST:PORT` that agents dial; the port is 8140 if left out", parseDoctorAddress),
			cmdline.Flag("ca-server", "", "the `HOST:PORT` of the CA, if agents set ca_server or ca_port", parseDoctorAddress),
			&cli.StringFlag{Name: "ssldir", Usage: "this host's ssldir, `DIR`"},
			cmdline.Flag("name", "", "the host's certname, `NAME`; by default the one in the ssldir", func(text string) (string, error) {
				name := strings.ToLower(text)
				return name, ca.CheckName(name)
			}),
			&cli.StringSliceFlag{Name: "alt-name", Usage: "another `NAME` by which agents dial the server, such as a load balancer's"},
			cmdline.ChoiceFlag("certificate-revocation", puppetdoctor.RevocationChain, "the agent's `SETTING` of this name",
				puppetdoctor.RevocationChain, puppetdoctor.RevocationLeaf, puppetdoctor.RevocationOff),
			cmdline.Flag("timeout", "10s", "how long to wait for each answer, a `DURATION`", display.ParseDuration),
		},
		Action: doctorPuppet,
	}
}

func doctorPuppet(c *cli.Context) error {
	opts := puppetdoctor.Options{
		Server:     cmdline.Value[string](c, "server"),
		CAServer:   cmdline.Value[string](c, "ca-server"),
		AltNames:   cmdline.List(c, "alt-name"),
		Name:       cmdline.Value[string](c, "name"),
		Revocation: cmdline.Value[string](c, "certificate-revocation"),
		Timeout:    cmdline.Value[time.Duration](c, "timeout"),
	}
	if opts.Server == "" {
		return cmdline.Usagef("doctor puppet needs --server HOST:PORT, as agents dial it")
	}
	if c.IsSet("ssldir") {
		opts.SSLDir = absolute(c.String("ssldir"))
	}
	return printDiagnosis(c, puppetdoctor.Diagnose(c.Context, opts))
}

func parseDoctorAddress(text string) (string, error) {
	host, port, ok := netaddr.Split(strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(text), "https://"), "/"), "8140")
	if !ok || ca.CheckAltName(strings.TrimSuffix(host, ".")) != nil {
		return "", errors.New("want HOST or HOST:PORT, such as puppet.example.com:8140")
	}
	return net.JoinHostPort(host, port), nil
}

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
			cmdline.Flag("timeout", "10s", "wait `DURATION` for each reply", display.ParseDuration),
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
	host, port, ok := netaddr.Split(text, "4506")
	if !ok || host == "" || strings.ContainsAny(host, "/ ") {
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
	case o.Master == "":
		return o, cmdline.Usagef("name the master with --master HOST:PORT")
	case o.Workers < 1 || o.Workers > maxSaltWorkers:
		return o, cmdline.Usagef("--workers must be from 1 to %d", maxSaltWorkers)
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
	if !durable.Same(pkiDir, config.PKIDir) {
		return nil, nil
	}
	return config, nil
}

type saltAuthority struct {
	c       *cli.Context
	admin   pb.AdminServiceClient
	timeout time.Duration
}

func (a saltAuthority) Claims(ctx context.Context, id string) ([]saltdoctor.Claim, error) {
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	keys, err := saltKeysOf(ctx, a.admin, id)
	return ui.Map(keys, func(e *pb.Entry) saltdoctor.Claim {
		return saltdoctor.Claim{State: display.Word(e.GetState()), Identity: e.GetIdentity(), Fingerprint: e.GetFingerprint()}
	}), err
}

func (a saltAuthority) Command(words ...string) string { return commandLine(a.c, words...) }
