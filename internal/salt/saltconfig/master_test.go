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
		path, text := filepath.Join(dir, name), strings.ReplaceAll(text, "$ROOT", dir)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	}
	return ReadMaster(filepath.Join(dir, "master"))
}

// said leaves out what depends on where and when the files were written.
func said(m *Master) Master {
	plain := *m
	plain.File, plain.Modified, plain.SigningSince, plain.opts, plain.ownDir = "", time.Time{}, time.Time{}, nil, ""
	return plain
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
			if _, ok := tt.files["master"]; ok && tt.id == "" {
				tt.files["master"] += "\nminion_id_caching: false" // This machine may have a minion_id.
			}
			m, err := read(t, tt.files)
			require.NoError(t, err)
			assert.Equal(t, tt.id, m.ID)
			assert.Empty(t, m.Warnings)
		})
	}
}

func TestPaths(t *testing.T) {
	for text, want := range map[string]string{
		"root_dir: /srv/":                            "/srv/etc/salt/pki/master /srv/var/cache/salt/master",
		"pki_dir: pki\ncachedir: /c/":                "/pki /c",
		"root_dir: /r\npki_dir: /r/p\ncachedir: /rc": "/r/p /r/rc",
	} {
		m, err := read(t, files{"master": text})
		require.NoError(t, err)
		assert.Equal(t, want, m.PKIDir+" "+m.CacheDir)
	}

	m, err := read(t, files{"master": "id: a\npki_dir: /p\ncluster_id: c\ncluster_pki_dir: /shared\nloop_interval: 5\nkeysize: 4096\n" +
		"master_sign_key_name: fleet\nmaster_pubkey_signature: sig\nmaster_sign_pubkey: on\nmaster_use_pubkey_signature: 1\nkey_cache: sched\ncache: redis"})
	require.NoError(t, err)
	assert.Len(t, m.Warnings, 3)
	m.Warnings = nil
	assert.Equal(t, []string{"/p/sig"}, m.Signatures())
	assert.Equal(t, Master{
		PKIDir: "/shared", CacheDir: "/var/cache/salt/master", Pair: "/shared/cluster", SigningPair: "/p/fleet", ID: "a", StatedID: "a", Requests: "0.0.0.0:4506",
		Bus: BusIn(DefaultSockDir), Signs: true, SendsSignature: true, KeySize: 4096, LoopInterval: 5 * time.Second,
	}, said(m))
}

func TestRefusalsNameTheFileAndTheOption(t *testing.T) {
	for _, line := range []string{
		"auto_accept: True", "auto_accept: YES", "auto_accept: !!bool 'yEs'", "open_mode: on", "autosign_file: /a",
		"keys.cache_driver: mmap_key", "pki_dir:", "cachedir: [a]", "root_dir: here", "id: sdb://vault/id", "keysize: 999999",
	} {
		m, err := read(t, files{"master": "", "master.d/x.conf": "# a comment\n" + line})
		require.NoError(t, err)
		name, _, _ := strings.Cut(line, ":")
		assert.ErrorContains(t, m.Refusals, "master.d/x.conf:2: "+name+": ", line)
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

func TestAnIDFromMinionID(t *testing.T) {
	for _, tt := range []struct{ config, minionID, want string }{
		{"", "salt2.example.test\n", "salt2.example.test_master"},
		{"", "\uFEFFSalt2 \r\nsecond line\r\n", "Salt2_master"},
		{"id: own", "salt2", "own"},
		{"append_domain: example.test", "salt2", "salt2.example.test_master"},
		{"minion_id_lowercase: true\nminion_id_remove_domain: true", "Salt2.example.test", "Salt2.example.test_master"},
		{"minion_id_caching: false", "salt2", ""},
		{"", "localhost", ""},
	} {
		m, err := read(t, files{"master": "root_dir: $ROOT\n" + tt.config, "etc/salt/minion_id": tt.minionID, "minion_id": "beside-the-config"})
		require.NoError(t, err)
		assert.Equal(t, tt.want, m.ID, "%+v", tt)
	}
}

func TestAnIDFromTheMachinesName(t *testing.T) {
	for _, tt := range []struct{ config, host, reverse, want string }{
		{"", "salt", "", "salt_master"},
		{"", "salt", "salt salt.example.test.", "salt.example.test_master"},
		{"", "salt", "localhost localhost.localdomain", "salt_master"},
		{"minion_id_lowercase: true", "Salt", "", "salt_master"},
		{"minion_id_remove_domain: true", "salt.a.test", "", "salt_master"},
		{"minion_id_remove_domain: A.test", "salt.b.a.test", "", "salt.b_master"},
		{"minion_id_remove_domain: c.test", "salt.a.test", "", "salt.a.test_master"},
		{"append_domain: a.test", "salt", "", "salt.a.test_master"},
		{"", "localhost", "", ""},
	} {
		m, err := read(t, files{"master": tt.config})
		require.NoError(t, err)
		id, _ := m.opts.idOfHost(tt.host, strings.Fields(tt.reverse))
		assert.Equal(t, tt.want, id, "%+v", tt)
	}
	m, err := read(t, files{"master": "id_function: grains.get"})
	require.NoError(t, err)
	_, err = m.DeriveID(t.Context())
	assert.ErrorContains(t, err, "--salt-master-id")
}

func TestTheBuiltInPKIDir(t *testing.T) {
	const upstream, debian = "etc/salt/pki/master", "var/lib/salt/pki/master"
	for _, tt := range []struct {
		name  string
		files []string
		want  string
	}{
		{"nothing has run", nil, upstream},
		{"Debian's has run", []string{debian + "/master.pem"}, debian},
		{"Debian's has run, and the other folder is left over", []string{debian + "/minions/web1", upstream + "/minions_pre/x"}, debian},
		{"only Debian's minion has run", []string{"var/lib/salt/pki/minion/minion.pem"}, debian},
		{"both have keys", []string{debian + "/master.pem", upstream + "/minions/web1"}, ""},
		{"both are empty", []string{debian + "/x", upstream + "/x"}, ""},
	} {
		f := files{"master": "root_dir: $ROOT"}
		for _, name := range tt.files {
			f[name] = ""
		}
		m, err := read(t, f)
		if tt.want == "" {
			require.ErrorContains(t, err, "set pki_dir", tt.name)
			continue
		}
		require.NoError(t, err, tt.name)
		assert.Equal(t, filepath.Join(filepath.Dir(m.File), tt.want), m.PKIDir, tt.name)
	}
}

func TestAMasterGivenByItsDirectories(t *testing.T) {
	whole, err := read(t, files{"master": "", "etc/salt/master": "root_dir: $ROOT\nid: own", "var/lib/salt/pki/master/master.pem": ""})
	require.NoError(t, err)
	root := filepath.Dir(whole.File)

	m, err := MasterAt(root+"/var/lib/salt/pki/master", "/c")
	require.NoError(t, err)
	assert.Equal(t, "own", m.ID)
	assert.Equal(t, BusIn(root+DefaultSockDir), m.Bus)
	_, err = MasterAt(root+"/etc/salt/pki/master", "/c")
	require.ErrorContains(t, err, "has its own in "+m.PKIDir)

	m, err = MasterAt(root+"/elsewhere", "/c")
	require.NoError(t, err)
	assert.Empty(t, m.File)
	assert.Equal(t, BusIn(DefaultSockDir), m.Bus)
}

func TestTheBusAndTheSignatures(t *testing.T) {
	for text, want := range map[string]Bus{
		"root_dir: /r":                          BusIn("/r/var/run/salt/master"),
		"sock_dir: /s":                          BusIn("/s"),
		"cachedir: /c":                          BusIn("/c/.salt-unix"),
		"ipc_mode: tcp":                         {"tcp", "127.0.0.1:4512"},
		"ipc_mode: tcp\ntcp_master_pub_port: 9": {"tcp", "127.0.0.1:9"},
	} {
		m, err := read(t, files{"master": "id: a\npki_dir: /r/p\n" + text})
		require.NoError(t, err)
		assert.Equal(t, want, m.Bus, text)
		assert.Equal(t, []string{"/r/p/master_pubkey_signature", "/r/p/a_pubkey_signature"}, m.Signatures())
	}
}
