package saltconfig

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
)

// FuzzOptions follows no includes, which could name any file of the machine.
func FuzzOptions(f *testing.F) {
	f.Add("auto_accept: True\nkeysize: 4096\nloop_interval: 0.5\n")
	f.Add("a: &a {open_mode: yes}\n<<: *a\ninclude: [x, y]\nid: 007\n")
	f.Add("master_sign_pubkey: on\nmaster_sign_key_name: ../k\nmaster_finger: ''\nuser:\n")
	path := filepath.Join(f.TempDir(), "master")
	read := func(t *testing.T, text string) (options, error) {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return readFile(path)
	}
	f.Fuzz(func(t *testing.T, text string) {
		opts, err := read(t, text)
		if err != nil {
			require.ErrorContains(t, err, path)
			return
		}
		if opts["open_mode"].truthy() {
			require.Error(t, opts.refusals())
		}
		master, minion := opts.master(source{}, "/pki", "/cache"), opts.minion("/pki")
		if !utf8.ValidString(text) || strings.ContainsAny(text, "\r\ufeff") {
			return
		}
		saved, err := read(t, "\ufeff"+strings.ReplaceAll(text, "\n", "\r\n"))
		require.NoError(t, err)
		require.Equal(t, opts.refusals(), saved.refusals())
		require.Equal(t, opts["include"].list(), saved["include"].list())
		require.Equal(t, said(master), said(saved.master(source{}, "/pki", "/cache")))
		require.Equal(t, minion.MasterFinger, saved.minion("/pki").MasterFinger)
	})
}
