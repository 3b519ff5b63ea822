//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"runtime"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const saltKeyRuns = 5

// withMinions makes a Salt master's directory with so many accepted keys, and runs an
// authority that has imported them for as long as use takes.
func (b *bench) withMinions(ctx context.Context, count int, use func(authority *node, root string) error) error {
	log.Printf("importing %d Salt keys", count)
	root, err := os.MkdirTemp(b.work, "salt")
	if err != nil {
		return err
	}
	me, err := user.Current()
	if err != nil {
		return err
	}
	config := fmt.Sprintf("{id: master, user: %q, root_dir: %q, pki_dir: /pki, cachedir: /cache}", me.Username, root)
	if err := errors.Join(writeFiles(root, map[string]string{"master": config}), os.Mkdir(filepath.Join(root, "cache"), 0o700)); err != nil {
		return err
	}
	t := &testContext{ctx: ctx}
	err = each(runtime.GOMAXPROCS(0), count, func(_, n int) error {
		return writeFiles(root, map[string]string{"pki/minions/" + fleetName(n): fleettest.SaltKey(t, n)})
	})
	if err != nil {
		return err
	}
	authority, err := b.newAuthority(ctx, ca.ECP256)
	if err != nil {
		return err
	}
	defer authority.stop()
	if _, err := b.cli(ctx, authority, "import", "salt", filepath.Join(root, "pki")); err != nil {
		return err
	}
	return use(authority, root)
}

// measureIdleSalt covers the rest of target 6.
func (b *bench) measureIdleSalt(ctx context.Context) error {
	return b.withMinions(ctx, b.bigFleet, func(authority *node, root string) error {
		frontend, err := b.newFrontend(ctx, authority, nil, "--salt-config", filepath.Join(root, "master"))
		if err != nil {
			return err
		}
		defer frontend.stop()
		keys, err := os.ReadDir(filepath.Join(root, "pki/minions"))
		if err != nil {
			return err
		}
		if len(keys) != b.bigFleet {
			return frontend.wrong("Salt mirror", fmt.Errorf("%d of %d keys are left", len(keys), b.bigFleet))
		}
		label := fmt.Sprintf("beside %d Salt keys", b.bigFleet)
		if err := b.eachRun(func(int) error { return b.watchIdle(ctx, label, frontend) }); err != nil {
			return err
		}
		return checkWatched(ctx, filepath.Join(root, "pki/minions", keys[0].Name()))
	})
}

// checkWatched fails unless a frontend puts a deleted key back. One that mirrors nothing is idle too.
func checkWatched(ctx context.Context, key string) error {
	if err := os.Remove(key); err != nil {
		return err
	}
	for start := time.Now(); time.Since(start) < time.Minute && ctx.Err() == nil; sleep(ctx, pollInterval) {
		if _, err := os.Stat(key); err == nil {
			return nil
		}
	}
	return errors.New("the idle frontend did not put a deleted Salt key back")
}

// measureSaltKey covers target 7.
func (b *bench) measureSaltKey(ctx context.Context) error {
	return b.withMinions(ctx, b.minions, func(authority *node, root string) error {
		return b.eachRun(func(int) error { return b.compareSaltKey(ctx, authority, root) })
	})
}

func (b *bench) compareSaltKey(ctx context.Context, authority *node, root string) error {
	what, tenTimesFaster := fmt.Sprintf("salt-key -L on %d keys", b.minions), goal{AtMost: 0.1}
	ours, ourList, err := timeCommand(ctx, "fleetpki", authority.pids, b.binary, "salt-key", "-L", "--dir", authority.dir)
	if err != nil {
		return err
	}
	if n := bytes.Count(ourList, []byte(".test\n")); n != b.minions {
		return authority.wrong(what, fmt.Errorf("it lists %d", n))
	}
	if _, missing := exec.LookPath("salt-key"); missing != nil {
		log.Print("SKIPPED Salt: salt-key is not on PATH")
		b.compare("7", what, tenTimesFaster, ours)
		return nil //nolint:nilerr // Salt is optional.
	}
	theirs, theirList, err := timeCommand(ctx, "Salt", nil, "salt-key", "-L", "-c", root)
	if err != nil {
		return err
	}
	if !bytes.Equal(ourList, theirList) {
		return authority.wrong(what, errors.New("its list is not Salt's"))
	}
	b.compare("7", what, tenTimesFaster, ours, theirs)
	return nil
}

// timeCommand returns the median time of a command and what it prints. The CPU is
// the command's and its server's.
func timeCommand(ctx context.Context, of string, pids []int, program string, args ...string) (figure, []byte, error) {
	var first []byte
	times, cpu := make([]time.Duration, saltKeyRuns), -cpuTime(pids)
	for n := range times {
		cmd, start := command(ctx, nil, program, args...), time.Now()
		stdout, _, err := output(cmd)
		if err != nil {
			return figure{}, nil, err
		}
		times[n] = time.Since(start)
		cpu += cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
		if n == 0 {
			first = stdout
		} else if !bytes.Equal(stdout, first) {
			return figure{}, nil, fmt.Errorf("%s: wrong answer: it changes from run to run", cmd)
		}
	}
	cpu += cpuTime(pids)
	return figure{Of: of, Value: milliseconds(percentile(times, 50)), Unit: "ms", ServerCPU: milliseconds(cpu) / saltKeyRuns}, first, nil
}
