//go:build unix

package mirror

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyAnSSLDirIsTakenOver(t *testing.T) {
	for _, tt := range []struct {
		name  string
		files []string
		taken bool
	}{
		{"empty", nil, true},
		{"a new volume", []string{"lost+found/x", ".keep"}, true},
		{"half made", []string{"certs/x"}, true},
		{"an ssldir with notes", []string{"private_keys/c1.pem", "README"}, true},
		{"an ssldir without keys", []string{"certs/ca.pem", "ca/ca_crt.pem", "public_keys/c1.pem"}, true},
		{"the confdir", []string{"puppet.conf", "ssl/private_keys/c1.pem"}, false},
		{"the system's", []string{"certs/ca-certificates.crt", "private/key.pem", "openssl.cnf"}, false},
		{"the cadir", []string{"ca_crt.pem", "signed/c1.pem"}, false},
	} {
		t.Run(tt.name, func(t *testing.T) {
			dir := t.TempDir()
			require.NoError(t, os.Chmod(dir, 0o700))
			for _, name := range tt.files {
				path := filepath.Join(dir, name)
				require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
				require.NoError(t, os.WriteFile(path, nil, 0o600))
			}
			_, err := OpenSSLDir(dir, "")
			if tt.taken {
				require.NoError(t, err)
				return
			}
			require.ErrorContains(t, err, "puppet config print ssldir")
			info, err := os.Stat(dir)
			require.NoError(t, err)
			assert.Equal(t, fs.FileMode(0o700), info.Mode().Perm())
			assert.NoDirExists(t, filepath.Join(dir, keysDir))
		})
	}
}
