//go:build faults && linux

package faults

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

// caloadWrongResult is the exit status for a wrong answer. The others also come of an outage.
const caloadWrongResult = 1

// startCaload has caload enrol and revoke, with a ledger of its own, until verify is called.
func (f *fleet) startCaload() (verify func()) {
	if caload == "" {
		return func() { f.t.Log("caload did not run, since FLEETPKI_CHECKS is not set") }
	}
	dir, ledger := datadir.Dir(f.authority.dir), filepath.Join(f.t.TempDir(), "ledger")
	run := func(args ...string) (string, error) {
		return output(f.t.Context(), caload, append([]string{
			"--url", "https://" + f.authority.address, "--ca", dir.Bundle(), "--ledger", ledger, "--csr-key", "ec", "-c", "2",
			"--cert", dir.Certificate(pb.Role_ROLE_ADMIN), "--key", dir.Key(pb.Role_ROLE_ADMIN),
		}, args...)...)
	}
	ctx, cancel := context.WithCancel(f.t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		for ctx.Err() == nil {
			for _, args := range [][]string{{"-n", "12", "enroll"}, {"-n", "3", "revoke"}} {
				_, err := run(args...)
				if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == caloadWrongResult {
					f.t.Error(err)
				}
			}
			time.Sleep(100 * time.Millisecond)
		}
	})
	f.t.Cleanup(running.Wait)
	return func() {
		eventually(f.t, func() error {
			if text, err := os.ReadFile(ledger); err != nil || !strings.Contains(string(text), "revoked ") {
				return errors.Join(errors.New("caload has revoked nothing"), err)
			}
			return nil
		})
		cancel()
		running.Wait()
		verdict, err := run("verify")
		require.NoError(f.t, err)
		f.t.Log("caload:", strings.TrimSpace(verdict))
	}
}
