package backup

import (
	"bytes"
	"crypto/sha256"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

const (
	passphrase = "correct horse"
	quickWork  = 4
)

func sample(t testing.TB, withKeys bool) []byte {
	t.Helper()
	var file bytes.Buffer
	var o Options
	var keys map[string][]byte
	if withKeys {
		o, keys = Options{Passphrase: passphrase, WorkFactor: quickWork}, map[string][]byte{"keys/a.pem": []byte("top secret")}
	}
	w, err := newWriter(&file, &pb.BackupHeader{Revision: 7}, o)
	require.NoError(t, err)
	for _, key := range []string{"host/a", "host/b"} {
		require.NoError(t, w.add([]*pb.StoreEntry{{Key: []byte(key), Value: []byte("revoked")}}))
	}
	require.NoError(t, w.finish(keys))
	return file.Bytes()
}

func given(secret string) func() (string, error) {
	return func() (string, error) { return secret, nil }
}

func readWith(file []byte, secret string) (*Contents, error) {
	return Read(bytes.NewReader(file), given(secret), func([]*pb.StoreEntry) error { return nil })
}

func read(file []byte) (*Contents, error) { return readWith(file, passphrase) }

func withChecksum(body []byte) []byte {
	sum := sha256.Sum256(body)
	return slices.Concat(body, sum[:])
}

func TestEveryCutAndEveryAlteredByteIsNoticed(t *testing.T) {
	for _, file := range [][]byte{sample(t, true), sample(t, false)} {
		_, err := read(file)
		require.NoError(t, err)
		for i := range file {
			_, err := read(file[:i])
			require.Error(t, err, "cut at %d", i)
			altered := slices.Clone(file)
			altered[i] ^= 1 << (i % 8)
			_, err = read(altered)
			require.Error(t, err, "altered at %d", i)
		}
		_, err = read(append(file, 0))
		require.ErrorIs(t, err, errDamaged)
	}
}

func TestThePassphraseHidesAndVouchesForEverything(t *testing.T) {
	file := sample(t, true)
	require.NotContains(t, string(file), "top secret")
	require.NotContains(t, string(file), "host/a")
	_, err := readWith(file, "wrong")
	require.ErrorIs(t, err, errPassphrase)
	contents, err := read(file)
	require.NoError(t, err)
	require.True(t, contents.Vouched)
	require.Equal(t, "top secret", string(contents.Keys["keys/a.pem"]))

	contents, err = read(sample(t, false))
	require.NoError(t, err)
	require.False(t, contents.Vouched)
}

func TestKeysAreNeverWrittenInTheClear(t *testing.T) {
	w, err := newWriter(&bytes.Buffer{}, &pb.BackupHeader{}, Options{})
	require.NoError(t, err)
	require.ErrorContains(t, w.finish(map[string][]byte{"keys/a.pem": []byte("top secret")}), "needs a passphrase")
}

func TestThePassphraseOfFormat1VouchesForItsStore(t *testing.T) {
	file, err := os.ReadFile("testdata/format1.backup")
	require.NoError(t, err)
	_, err = readWith(file, "wrong")
	require.ErrorIs(t, err, errPassphrase)
	_, err = read(withChecksum(bytes.Replace(file[:len(file)-sha256.Size], []byte("host/web3"), []byte("host/web4"), 1)))
	require.ErrorContains(t, err, "altered after")
}

func TestALaterFormatIsNamed(t *testing.T) {
	_, err := read([]byte("fleetpki backup 3\n"))
	require.ErrorContains(t, err, `format "3"`)
}

// The checksum is added here, so that the fuzzer gets past it.
func FuzzRead(f *testing.F) {
	file := sample(f, false)
	f.Add(file[:len(file)-sha256.Size])
	f.Fuzz(func(t *testing.T, body []byte) {
		var keys []string
		contents, err := Read(bytes.NewReader(withChecksum(body)), given(""), func(entries []*pb.StoreEntry) error {
			for _, entry := range entries {
				require.NotEmpty(t, entry.GetValue())
				keys = append(keys, string(entry.GetKey()))
			}
			return nil
		})
		if err != nil {
			return
		}
		require.NotNil(t, contents.Header)
		require.IsIncreasing(t, keys)
		require.False(t, contents.Vouched)
		require.Empty(t, contents.Keys)
	})
}

func TestABackupRemovesOnlyWhatKilledOnesLeft(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	running, release, err := stage(dir)
	require.NoError(t, err)
	defer release()
	defer running.Close()
	leave := func(name string, age time.Duration) string {
		path := filepath.Join(dir, name)
		require.NoError(t, os.WriteFile(path, []byte("half"), 0o600))
		require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-age)))
		return path
	}
	leave(".fleetpki-backup-1.tmp", 0)
	leave(".fleetpki-2.tmp", 2*unlockedAge)
	kept := []string{running.Name(), leave(".fleetpki-3.tmp", time.Minute), leave("notes.tmp", 2*unlockedAge)}

	next, releaseNext, err := stage(dir)
	require.NoError(t, err)
	defer releaseNext()
	defer next.Close()
	left, err := filepath.Glob(filepath.Join(dir, "*"))
	require.NoError(t, err)
	require.ElementsMatch(t, append(kept, next.Name()), left)
}
