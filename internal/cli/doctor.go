package cli

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:  "doctor",
		Usage: "find out what is wrong with the fleet, or with one host",
		Description: `Alone, it shows the findings of the authority, its frontends and the masters beside
them. With a frontend's --dir it asks that frontend, and needs no authority. Its
commands run on a host, and work without fleetpki too. It changes nothing, and
exits 1 if it finds a fault, or if a check could not run.

Examples:
  fleetpki doctor
  fleetpki doctor puppet --server puppet.example.com:8140
  fleetpki doctor salt --master salt.example.com:4506 --pki-dir /etc/salt/pki/minion --name web1`,
		Subcommands: []*cli.Command{doctorPuppetCommand(), doctorSaltCommand()},
		Action:      doctorFleet,
	}
}

// printDiagnosis fails if any finding is a fault or an unknown.
func printDiagnosis(c *cli.Context, findings []doctor.Finding) error {
	counts := map[doctor.Level]int{}
	for _, f := range findings {
		counts[f.Verdict()]++
		if !c.Bool("json") {
			printDiagnosed(c, f)
		}
	}
	if c.Bool("json") {
		if err := printJSON(c, append([]doctor.Finding{}, findings...)); err != nil {
			return err
		}
	}
	var failures []string
	if n := counts[doctor.LevelFault]; n > 0 {
		failures = append(failures, "found "+plural(n, "fault"))
	}
	if n := counts[doctor.LevelUnknown]; n > 0 {
		failures = append(failures, "could not run "+plural(n, "check"))
	}
	if len(failures) > 0 {
		return errors.New(strings.Join(failures, ", and "))
	}
	return nil
}

var verdictWords = map[doctor.Level]string{doctor.LevelOK: "ok", doctor.LevelWarning: "WARN", doctor.LevelFault: "FAULT", doctor.LevelUnknown: "UNKNOWN"}

func printDiagnosed(c *cli.Context, f doctor.Finding) {
	parts := slices.DeleteFunc([]string{f.Check, f.Subject, f.Cause}, func(part string) bool { return part == "" })
	printf(c, "%-5s  %s\n", cmp.Or(verdictWords[f.Verdict()], string(f.Verdict())), display.Text(strings.Join(parts, ": ")))
	label := "fix:"
	for line := range strings.Lines(f.Fix) {
		printf(c, "       %-4s %s\n", label, display.Text(strings.TrimSuffix(line, "\n")))
		label = ""
	}
}
