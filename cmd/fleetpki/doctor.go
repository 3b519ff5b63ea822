package main

import (
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/display"
	"github.com/fleetpki/fleetpki/internal/doctor"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:  "doctor",
		Usage: "find out what is wrong with the fleet, or with one host",
		Description: `Alone, it checks the authority and compares every frontend with it. Its commands
run on a host, and work without fleetpki too. It changes nothing, and exits 1 if
it finds a fault.

Examples:
  fleetpki doctor
  fleetpki doctor puppet --server puppet.example.com:8140
  fleetpki doctor salt --master salt.example.com:4506 --pki-dir /etc/salt/pki/minion --name web1`,
		Subcommands: []*cli.Command{doctorPuppetCommand(), doctorSaltCommand()},
		Action:      doctorFleet,
	}
}

// printDiagnosis fails if any finding is a fault.
func printDiagnosis(c *cli.Context, findings []doctor.Finding) error {
	faults := 0
	for _, f := range findings {
		if !f.OK {
			faults++
		}
		if !c.Bool("json") {
			printDiagnosed(c, f)
		}
	}
	if c.Bool("json") {
		if err := printJSON(c, append([]doctor.Finding{}, findings...)); err != nil {
			return err
		}
	}
	if faults > 0 {
		return fmt.Errorf("found %s", plural(faults, "fault"))
	}
	return nil
}

func printDiagnosed(c *cli.Context, f doctor.Finding) {
	verdict := "FAULT"
	if f.OK {
		verdict = "ok"
	}
	printf(c, "%-5s  %s\n", verdict, display.Text(strings.TrimSuffix(f.Check+": "+f.Cause, ": ")))
	label := "fix:"
	for line := range strings.Lines(f.Fix) {
		printf(c, "       %-4s %s\n", label, display.Text(strings.TrimSuffix(line, "\n")))
		label = ""
	}
}
