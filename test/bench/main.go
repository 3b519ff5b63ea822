//go:build linux

// Bench measures fleetpki against its speed targets: beside the bare signing rate,
// Debian's Puppet Server, Salt and any other CA that is running. A missed target is
// reported. A wrong answer or a failed request makes it exit 1.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

const usage = `Usage: make bench BENCHFLAGS='FLAGS'

Examples:
  make bench BENCHFLAGS='--targets 1,2 --puppetserver=false'
  make bench BENCHFLAGS='--targets 5 --big-fleet 20000 --keep /var/tmp/fleets'
  make bench BENCHFLAGS='--peer name=other,url=https://localhost:9140,ca=ca.pem,cert=admin.pem,key=admin.key,key-type=rsa-4096,pid=1234'

A peer must be a new, throwaway CA with autosign on and no rate limit: hosts are
enrolled and revoked in it.

`

type options struct {
	binary, dir, keep, store, targets, jsonFile               string
	clients, fleet, bigFleet, frontends, revocations, minions int
	duration, idle                                            time.Duration
	puppetServer                                              bool
	peers                                                     []*server
}

// bench is one run.
type bench struct {
	options
	report
	// work holds all that the run writes, and is removed after it.
	work     string
	database *database
	// prefix keeps this run's hosts apart from those that a peer already has.
	prefix string
	hosts  []host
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
	flag.StringVar(&o.keep, "keep", "", "keep the fleets that targets 5 and 9 import in `DIR`, for later runs")
	flag.StringVar(&o.store, "store", "bbolt", "the `STORE`: bbolt, or postgres to start the machine's PostgreSQL")
	flag.StringVar(&o.targets, "targets", "1,2,3,4,5,6,7,8,9", "the `NUMBERS` of the targets to measure")
	flag.StringVar(&o.jsonFile, "json", "", "also write the report to `FILE` as JSON")
	flag.IntVar(&o.clients, "clients", 32, "concurrent clients")
	flag.IntVar(&o.fleet, "fleet", 1000, "hosts in the small fleet")
	flag.IntVar(&o.bigFleet, "big-fleet", 100_000, "hosts in the big fleet, and Salt keys beside an idle frontend")
	flag.IntVar(&o.frontends, "frontends", 50, "frontends for target 6")
	flag.IntVar(&o.revocations, "revocations", 100, "revocations made one by one for targets 5 and 6")
	flag.IntVar(&o.minions, "minions", 10_000, "Salt keys for target 7")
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
		flag.PrintDefaults()
	}
	flag.Parse()
	return o
}

func (o options) check() error {
	for target := range strings.SplitSeq(o.targets, ",") {
		if len(target) != 1 || target < "1" || target > "9" {
			return fmt.Errorf("--targets takes numbers from 1 to 9 with commas, not %q", o.targets)
		}
	}
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("%q is not a flag; see --help", flag.Arg(0))
	case o.store != "bbolt" && o.store != "postgres":
		return errors.New("--store takes bbolt or postgres")
	case min(o.clients, o.fleet, o.frontends, o.revocations, o.minions) < 1 || min(o.duration, o.idle) <= 0:
		return errors.New("sizes and durations must be above zero")
	case o.fleet < turns:
		return fmt.Errorf("--fleet must be at least %d", turns)
	case o.wants("5") && (o.bigFleet <= o.fleet || o.fleet < 2*o.revocations):
		return errors.New("target 5 needs --big-fleet above --fleet, and --fleet at least twice --revocations")
	}
	return nil
}

// wants reports whether any of these targets, a digit each, is to be measured.
func (o options) wants(targets string) bool { return strings.ContainsAny(o.targets, targets) }

func run(o options) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	b := &bench{options: o, prefix: strings.ToLower(rand.Text()[:6])}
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
	for _, section := range []struct {
		targets string
		measure func(context.Context) error
	}{{"134", b.measureRSA}, {"24", b.measureP256}, {"5", b.measureScale}, {"6", b.measureFrontends}, {"6", b.measureIdleSalt}, {"7", b.measureSaltKey}, {"8", b.measureIdentity}, {"9", b.measureConsole}} {
		if o.wants(section.targets) && ctx.Err() == nil {
			b.fail(section.measure(ctx))
		}
	}
	b.fail(ctx.Err())
	return b.publish(os.Stdout, o.jsonFile)
}
