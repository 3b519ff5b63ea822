//go:build unix

package saltconfig

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type files map[string]string

func read(t *testing.T, f files) (*Master, error) {
	t.Helper()
	dir := t.TempDir()
	for name, text := range f {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	}
	return ReadMaster(filepath.Join(dir, "master"))
}

func TestTheValueThatWins(t *testing.T) {
	tests := []struct {
		name  string
		files files
		id    string
	}{
		{"only comments", files{"master": "#id: a\n"}, ""},
		{"saved on Windows", files{"master": "\uFEFFid: a\r\nuser: salt\r\n"}, "a"},
		{"master.d in order", files{"master": "id: a", "master.d/10.conf": "id: b", "master.d/9.conf": "id: c"}, "c"},
		{"editors' leftovers", files{"master": "id: a", "master.d/.x.conf": "id: b", "master.d/x.conf~": "id: c"}, "a"},
		{"no main file", files{"master.d/x.conf": "id: b"}, "b"},
		{"include after master.d", files{"master": "include: [extra, missing]", "master.d/x.conf": "id: b", "extra": "id: c"}, "c"},
		{"nested include", files{"master": "", "master.d/x.conf": "include: sub/[!b]\nid: b", "master.d/sub/a": "id: c", "master.d/sub/b": "id: d"}, "c"},
		{"default_include off", files{"master": "id: a\ndefault_include:", "master.d/x.conf": "id: b"}, "a"},
		{"anchors", files{"master": "x: &n a\ny: &m {id: *n}\n<<: *m"}, "a"},
		{"a number", files{"master": "id: 010"}, "10"},
		{"a quoted number", files{"master": "id: '010'"}, "010"},
		{"append_domain", files{"master": "id: a\nappend_domain: example.com"}, "a.example.com"},
		{"switched off again", files{"master": "auto_accept: yes\nautosign_file: x", "master.d/x.conf": "auto_accept: Off\nautosign_file:"}, ""},
		{"not quite true", files{"master": "auto_accept: 'True'\nopen_mode: 1"}, ""},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			m, err := read(t, tt.files)
			require.NoError(t, err)
			assert.Equal(t, tt.id, m.ID)
			assert.Empty(t, m.Warnings)
		})
	}
}

func TestPaths(t *testing.T) {
	for text, want := range map[string]string{
		"":                            "/etc/salt/pki/master /var/cache/salt/master",
		"root_dir: /srv/":             "/srv/etc/salt/pki/master /srv/var/cache/salt/master",
		"pki_dir: pki\ncachedir: /c/": "/pki /c",
		"root_dir: /r\npki_dir: /r/p\ncachedir: /rc": "/r/p /r/rc",
	} {
		m, err := read(t, files{"master": text})
		require.NoError(t, err)
		assert.Equal(t, want, m.PKIDir+" "+m.CacheDir)
	}

	m, err := read(t, files{"master": "pki_dir: /p\ncluster_id: c\ncluster_pki_dir: /shared\nloop_interval: 5\nkeysize: 4096\n" +
		"master_sign_key_name: fleet\nmaster_pubkey_signature: sig\nmaster_sign_pubkey: on\nmaster_use_pubkey_signature: 1\nkey_cache: sched\ncache: redis"})
	require.NoError(t, err)
	assert.Len(t, m.Warnings, 3)
	m.Warnings = nil
	assert.Equal(t, &Master{
		PKIDir: "/shared", CacheDir: "/var/cache/salt/master", Pair: "/shared/cluster", SigningPair: "/p/fleet", Signature: "/p/sig",
		SendsSignature: true, KeySize: 4096, LoopInterval: 5 * time.Second,
	}, m)
}

func TestRefusalsNameTheFileAndTheOption(t *testing.T) {
	for _, line := range []string{
		"auto_accept: True", "auto_accept: YES", "auto_accept: !!bool 'yEs'", "open_mode: on", "autosign_file: /a", "autosign_grains_dir: /g",
		"keys.cache_driver: mmap_key", "pki_dir:", "cachedir: [a]", "root_dir: here", "id: sdb://vault/id", "keysize: 999999",
	} {
		_, err := read(t, files{"master": "", "master.d/x.conf": "# a comment\n" + line})
		name, _, _ := strings.Cut(line, ":")
		assert.ErrorContains(t, err, "master.d/x.conf:2: "+name+": ", line)
	}
}

func TestUnreadableConfigurations(t *testing.T) {
	for want, f := range map[string]files{
		"no such file":      {},
		"is not a file":     {"master/x": ""},
		"without end":       {"master": "include: master"},
		"already defined":   {"master": "id: a\nid: b"},
		"several documents": {"master": "id: a\n---\nauto_accept: true"},
		"x.conf: yaml":      {"master": "", "master.d/x.conf": "auto_accept:True"},
	} {
		_, err := read(t, f)
		assert.ErrorContains(t, err, want)
	}
}
