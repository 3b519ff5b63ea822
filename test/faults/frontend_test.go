//go:build faults && linux

package faults

import (
	"bytes"
	"encoding/pem"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAFrontendThatFallsBehind(t *testing.T) {
	t.Parallel()
	f := startFleet(t, t.TempDir())
	network := startRelay(t, f.authority.grpc)
	front := f.addFrontend(network.address)
	stopLoad := f.startLoad()
	meanwhile := func() { f.awaitMore(5, directEnrolment, revocation, cleaning) }
	rounds := times(1, 5)
	for round := range rounds {
		f.awaitMore(1, everyChange...)
		network.cut()
		meanwhile()
		network.mend()

		f.awaitMore(1, everyChange...)
		front.signal(syscall.SIGSTOP)
		meanwhile()
		if *long && round == 0 {
			time.Sleep(45 * time.Second) // Long enough for the authority to hang up.
		}
		front.signal(syscall.SIGCONT)

		f.awaitMore(1, everyChange...)
		lift := front.limitFiles(0)
		meanwhile()
		lift()
	}
	f.awaitMore(1, everyChange...)
	stopLoad()
	f.verify()
	t.Logf("the frontend was cut off, stalled and out of disk %d times each", rounds)
}

// replicaFile is a frontend's file, an older copy of it, and things that it holds.
type replicaFile struct {
	now, older                []byte
	crl, certificate, saltKey []byte
}

// flipIn changes the end of every copy of part, since the file also holds pages that are no longer in use.
func flipIn(t *testing.T, file, part []byte) []byte {
	t.Helper()
	require.True(t, bytes.Contains(file, part), "the replica holds what is to be damaged")
	flipped := slices.Clone(part)
	flipped[len(part)-40] ^= 1
	return bytes.ReplaceAll(file, part, flipped)
}

func TestACorruptReplica(t *testing.T) {
	t.Parallel()
	damages := []struct {
		name   string
		rounds int
		apply  func(*testing.T, replicaFile) []byte
	}{
		{"an older copy", 1, func(_ *testing.T, r replicaFile) []byte { return r.older }},
		{"emptied", 1, func(*testing.T, replicaFile) []byte { return nil }},
		{"truncated", times(1, 10), func(_ *testing.T, r replicaFile) []byte { return r.now[:rand.N(len(bytes.TrimRight(r.now, "\x00")))] }},
		{"a bit of the CRL", 1, func(t *testing.T, r replicaFile) []byte { return flipIn(t, r.now, r.crl) }},
		{"a bit of a certificate", 1, func(t *testing.T, r replicaFile) []byte { return flipIn(t, r.now, r.certificate) }},
		{"a bit of a Salt key", 1, func(t *testing.T, r replicaFile) []byte { return flipIn(t, r.now, r.saltKey) }},
		{"random bits", times(1, 20), func(_ *testing.T, r replicaFile) []byte {
			for range 1 << rand.N(10) {
				r.now[rand.N(len(r.now))] ^= 1 << rand.N(8)
			}
			return r.now
		}},
	}
	for _, damage := range damages {
		t.Run(damage.name, func(t *testing.T) {
			t.Parallel()
			f := startFleet(t, t.TempDir())
			network := startRelay(t, f.authority.grpc)
			f.addFrontend(network.address)
			for range damage.rounds {
				survivesDamage(f, network, func(r replicaFile) []byte { return damage.apply(t, r) })
			}
			f.verify()
			t.Logf("%d times", damage.rounds)
		})
	}
}

func survivesDamage(f *fleet, network *relay, damage func(replicaFile) []byte) {
	t, front := f.t, f.frontends[0]
	path := filepath.Join(front.dir, "replica.db")
	host, minion, withdrawn := f.host(), f.minion(front), f.minion(front)
	f.awaitEqualFrontends()
	file := replicaFile{older: readFile(t, path), saltKey: []byte(f.ledger.snapshot()[minion].saltKey)}
	f.host(revoked)
	require.NoError(t, f.newWorker(t.Context()).decide(withdrawn, rejected))
	f.awaitEqualFrontends()
	file.crl, file.certificate = f.firstDER(crlPath), f.firstDER("certificate/"+host)

	front.kill()
	network.cut()
	file.now = readFile(t, path)
	writeFile(t, path, damage(file))
	front.launch()
	front.await(front.log, "the authority is unreachable")
	// It may serve nothing. These calls fail the test if what it serves is old or unsound.
	if _, err := f.revokedSerials(front.server); err == nil {
		front.awaitReady()
	}
	_, _ = f.servedSerial(front.server, host)
	_, err := os.Stat(filepath.Join(front.pkiDir, "minions", withdrawn))
	require.ErrorIs(t, err, os.ErrNotExist, "a revoked minion is not let back in")

	network.mend()
	f.awaitEqualFrontends()
	// Only in an outage do certificates come from the replica.
	network.cut()
	serial, err := f.servedSerial(front.server, host)
	require.NoError(t, err)
	require.Equal(t, f.ledger.snapshot()[host].serial, serial)
	network.mend()
}

func (f *fleet) firstDER(path string) []byte {
	f.t.Helper()
	text, err := f.get(f.authority.server, path)
	require.NoError(f.t, err)
	block, _ := pem.Decode(text)
	return block.Bytes
}
