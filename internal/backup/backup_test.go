package backup

import (
	"bytes"
	"crypto/sha256"
	"slices"
	"testing"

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
	w, err := newWriter(&file, &pb.BackupHeader{Revision: 7})
	require.NoError(t, err)
	for _, key := range []string{"host/a", "host/b"} {
		require.NoError(t, w.add([]*pb.StoreEntry{{Key: []byte(key), Value: []byte("revoked")}}))
	}
	var keys *Keys
	if withKeys {
		keys = &Keys{Files: map[string][]byte{"keys/a.pem": []byte("top secret")}, Passphrase: passphrase, WorkFactor: quickWork}
	}
	require.NoError(t, w.finish(keys))
	return file.Bytes()
}

func read(file []byte) (*Contents, error) {
	return Read(bytes.NewReader(file), func([]*pb.StoreEntry) error { return nil })
}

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

func TestThePassphraseGuardsTheKeysAndVouchesForTheStore(t *testing.T) {
	file := sample(t, true)
	require.NotContains(t, string(file), "top secret")
	contents, err := read(file)
	require.NoError(t, err)
	_, err = contents.Keys("wrong")
	require.ErrorIs(t, err, errPassphrase)
	keys, err := contents.Keys(passphrase)
	require.NoError(t, err)
	require.Equal(t, "top secret", string(keys["keys/a.pem"]))

	contents, err = read(withChecksum(bytes.Replace(file[:len(file)-sha256.Size], []byte("revoked"), []byte("allowed"), 1)))
	require.NoError(t, err)
	_, err = contents.Keys(passphrase)
	require.ErrorContains(t, err, "altered after")
}

func TestALaterFormatIsNamed(t *testing.T) {
	_, err := read([]byte("fleetpki backup 2\n"))
	require.ErrorContains(t, err, `format "2"`)
}

// The checksum is added here, so that the fuzzer gets past it.
func FuzzRead(f *testing.F) {
	for _, file := range [][]byte{sample(f, true), sample(f, false)} {
		f.Add(file[:len(file)-sha256.Size])
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		var keys []string
		contents, err := Read(bytes.NewReader(withChecksum(body)), func(entries []*pb.StoreEntry) error {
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
		if contents.HasKeys() && bytes.Contains(body, []byte(" 4\n")) {
			_, err := contents.Keys("wrong")
			require.Error(t, err)
		}
	})
}
