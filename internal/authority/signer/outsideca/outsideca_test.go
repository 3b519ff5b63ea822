package outsideca_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/fleetpki/fleetpki/internal/authority/signer/outsideca"
)

func TestNoCertificateOfAJoinedFileIsLost(t *testing.T) {
	pair, err := os.ReadFile("../../../offline/cadir/testdata/cadir-7/ca_crt.pem")
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "chain.pem")
	require.NoError(t, os.WriteFile(path, []byte("\ufeff"+string(pair)+"\ufeff"+string(pair)), 0o600))
	certs, err := outsideca.ReadCertificates([]string{path})
	require.NoError(t, err)
	require.Len(t, certs, 4)

	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM).NewEncoder().Bytes(pair)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(path, append(pair, wide...), 0o600))
	_, err = outsideca.ReadCertificates([]string{path})
	require.ErrorContains(t, err, "mixes UTF-16 with other text")
}
