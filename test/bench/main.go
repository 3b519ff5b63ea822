//go:build linux

// Bench measures fleetpki against its speed targets: beside the bare signing rate,
// Debian's Puppet Server, Salt and any other CA that is running. A missed target is
// reported. A wrong answer or a failed request makes it exit 1.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

const usage = `Usage: make bench BENCHFLAGS='FLAGS'

Examples:
  make bench BENCHFLAGS='--targets 1,2 --puppetserver=false'
  make bench BENCHFLAGS='--targets growth --million'
  make bench BENCHFLAGS='--targets 5 --big-fleet 20000 --keep /var/tmp/fleets'
  make bench BENCHFLAGS='--peer name=other,url=https://localhost:9140,ca=ca.pem,cert=admin.pem,key=admin.key,key-type=rsa-4096,pid=1234'

A peer must be a new, throwaway CA with autosign on and no rate limit: hosts are
enrolled and revoked in it.

Targets:
`

type target struct{ name, what string }

var targets = []target{
	{"1", "enrolment under an RSA-4096 CA"},
	{"2", "enrolment under a P-256 CA"},
	{"3", "concurrent revocation"},
	{"4", "CRL fetches, status reads and lists"},
	{"5", "an imported big fleet against a small one"},
	{"6", "frontends with a short CRL, and at rest"},
	{"7", "salt-key"},
	{"8", "enrolment by identity"},
	{"9", "the console's pages"},
	{"churn", "one name that is enrolled and cleaned again and again"},
	{"revocation", "one more revocation beside a long CRL"},
	{"spread", "a revocation's way to many frontends, with a long CRL"},
	{"postgres", "PostgreSQL against bbolt"},
	{"front", "front mode against nginx"},
	{"audit", "the audit log's bytes"},
	{"growth", "an enrolled big fleet: cost, bytes, a first sync and memory"},
}

func targetNames() (names []string) {
	for _, t := range targets {
		names = append(names, t.name)
	}
	return names
}

type options struct {
	binary, dir, keep, store, targets, jsonFile                            string
	clients, fleet, bigFleet, frontends, revocations, minions              int
	runs, cycles, revoked, spreadFrontends, spreadRevoked, postgresRevoked int
	duration, idle                                                         time.Duration
	puppetServer, million                                                  bool
	peers                                                                  []*server
}

// bench is one call of this program.
type bench struct {
	options
	report
	// work holds all that the run writes, and is removed after it.
	work     string
	database *database
	agents   *agents
}

func main() {
	log.SetFlags(log.Ltime)
	o := parseFlags()
	if err := o.check(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(2)
	}
	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func parseFlags() options {
	var o options
	flag.StringVar(&o.binary, "binary", "bin/fleetpki", "the fleetpki `PROGRAM` to measure")
	flag.StringVar(&o.dir, "dir", os.TempDir(), "work below `DIR`, which should be on the disk to measure")
	flag.StringVar(&o.keep, "keep", "", "keep the fleets that the targets import in `DIR`, for later runs")
	flag.StringVar(&o.store, "store", "bbolt", "the `STORE`: bbolt, or postgres to start the machine's PostgreSQL")
	flag.StringVar(&o.targets, "targets", strings.Join(targetNames(), ","), "the `TARGETS` to measure")
	flag.StringVar(&o.jsonFile, "json", "", "also write the report to `FILE` as JSON")
	flag.IntVar(&o.runs, "runs", 3, "how often to measure each row; a goal is met only if it holds in every run")
	flag.BoolVar(&o.million, "million", false, "enrol a million hosts for the target growth, in place of --big-fleet; it needs 8 GB of disk")
	flag.IntVar(&o.clients, "clients", 32, "concurrent clients")
	flag.IntVar(&o.fleet, "fleet", 1000, "hosts in the small fleet")
	flag.IntVar(&o.bigFleet, "big-fleet", 100_000, "hosts in the big fleet, and Salt keys beside an idle frontend")
	flag.IntVar(&o.frontends, "frontends", 50, "frontends for target 6")
	flag.IntVar(&o.revocations, "revocations", 100, "revocations made one by one for targets 5, 6 and spread")
	flag.IntVar(&o.minions, "minions", 10_000, "Salt keys for target 7")
	flag.IntVar(&o.cycles, "cycles", 5000, "how often the target churn enrols and cleans its name")
	flag.IntVar(&o.revoked, "revoked", 98_000, "revoked hosts for the target revocation")
	flag.IntVar(&o.spreadFrontends, "spread-frontends", 200, "frontends for the target spread")
	flag.IntVar(&o.spreadRevoked, "spread-revoked", 20_000, "revoked hosts for the target spread")
	flag.IntVar(&o.postgresRevoked, "postgres-revoked", 50_000, "revoked hosts for the target postgres")
	flag.DurationVar(&o.duration, "duration", 3*time.Second, "how long to measure each read, and bare signing")
	flag.DurationVar(&o.idle, "idle", 15*time.Second, "how long to watch idle frontends")
	flag.BoolVar(&o.puppetServer, "puppetserver", true, "measure Debian's Puppet Server if it is installed")
	flag.Func("peer", "also measure the CA with these `SETTINGS`: name, url, ca, cert, key, key-type and optionally pid; repeatable", func(text string) error {
		peer, err := parsePeer(text)
		o.peers = append(o.peers, peer)
		return err
	})
	flag.Usage = func() {
		fmt.Fprint(os.Stderr, usage)
		for _, t := range targets {
			fmt.Fprintf(os.Stderr, "  %-11s %s\n", t.name, t.what)
		}
		fmt.Fprint(os.Stderr, "\nFlags:\n")
		flag.PrintDefaults()
	}
	flag.Parse()
	return o
}

func (o options) check() error {
	for target := range strings.SplitSeq(o.targets, ",") {
		if !slices.Contains(targetNames(), target) {
			return fmt.Errorf("--targets takes some of %s, not %q", strings.Join(targetNames(), ","), target)
		}
	}
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("%q is not a flag; see --help", flag.Arg(0))
	case o.store != "bbolt" && o.store != "postgres":
		return errors.New("--store takes bbolt or postgres")
	case min(o.clients, o.fleet, o.frontends, o.revocations, o.minions, o.runs, o.cycles, o.spreadFrontends) < 1 || min(o.duration, o.idle) <= 0:
		return errors.New("sizes and durations must be above zero")
	case min(o.revoked, o.spreadRevoked, o.postgresRevoked) < 2:
		return errors.New("the numbers of revoked hosts must be at least 2")
	case o.million && !o.wants("growth"):
		return errors.New("--million is for the target growth; add that to --targets")
	case o.wants("growth") && !o.million && o.bigFleet <= o.fleet:
		return errors.New("the target growth needs --big-fleet above --fleet")
	case o.fleet < turns:
		return fmt.Errorf("--fleet must be at least %d", turns)
	case o.wants("5") && (o.bigFleet <= o.fleet || o.fleet < 2*o.revocations):
		return errors.New("target 5 needs --big-fleet above --fleet, and --fleet at least twice --revocations")
	}
	return nil
}

// wants reports whether any of these targets is to be measured.
func (o options) wants(names ...string) bool {
	return slices.ContainsFunc(strings.Split(o.targets, ","), func(name string) bool { return slices.Contains(names, name) })
}

// eachRun measures something once for each run, and stops at an error.
func (o options) eachRun(measure func(run int) error) error {
	for run := range o.runs {
		if err := measure(run); err != nil {
			return err
		}
	}
	return nil
}

func run(o options) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	b := &bench{options: o}
	if b.agents, err = newAgents(); err != nil {
		return err
	}
	if b.work, err = os.MkdirTemp(o.dir, "bench"); err != nil {
		return err
	}
	defer os.RemoveAll(b.work)
	if b.work, err = filepath.Abs(b.work); err != nil {
		return err
	}
	if b.Setup, err = b.describeSetup(ctx); err != nil {
		return err
	}
	if o.store == "postgres" {
		b.database = startDatabase(ctx)
		defer b.database.stop()
	}
	// A section that is slow to set up, or that needs a peer, makes its runs itself.
	afresh := func(measure func(context.Context) error) func(context.Context) error {
		return func(ctx context.Context) error { return b.eachRun(func(int) error { return measure(ctx) }) }
	}
	for _, section := range []struct {
		targets string
		measure func(context.Context) error
	}{
		{"1 3 4", b.measureRSA},
		{"2 4", b.measureP256},
		{"5", afresh(b.measureScale)},
		{"6", afresh(b.measureFrontends)},
		{"6", b.measureIdleSalt},
		{"7", b.measureSaltKey},
		{"8", afresh(b.measureIdentity)},
		{"9", afresh(b.measureConsole)},
		{"churn", b.measureChurn},
		{"revocation", b.measureLongCRL},
		{"spread", b.measureSpread},
		{"postgres", b.measurePostgres},
		{"front", b.measureFront},
		{"audit", b.measureAudit},
		{"growth", b.measureGrowth},
	} {
		if o.wants(strings.Fields(section.targets)...) && ctx.Err() == nil {
			b.fail(section.measure(ctx))
		}
	}
	b.fail(ctx.Err())
	return b.publish(os.Stdout, o.jsonFile)
}
