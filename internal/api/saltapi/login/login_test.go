package login

import (
	"bytes"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	password = "open sesame"
	// apacheHash is what `htpasswd -B -C 4` made of password.
	apacheHash = "$2y$04$BIFmr60.JdARp5ionzHYoezcsVv5sw3BQacOvvmYq0gUHjwYyjM0K"
	home       = "192.0.2.1"
)

type fixture struct {
	*Backends
	t   *testing.T
	dir string
	log bytes.Buffer
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t, dir: t.TempDir()}
	f.write("users", "alice:"+apacheHash+"\nbob:"+apacheHash+"\n")
	return f
}

func withFile(t *testing.T) *fixture {
	f := newFixture(t)
	require.NoError(t, f.open("file", "filename: users, filetype: htpasswd"))
	return f
}

func (f *fixture) write(name, content string) {
	require.NoError(f.t, os.WriteFile(filepath.Join(f.dir, name), []byte(content), 0o600))
}

func (f *fixture) open(backend, keys string) (err error) {
	var parsed map[string]yaml.Node
	require.NoError(f.t, yaml.Unmarshal([]byte("{"+keys+"}"), &parsed))
	nodes := map[string]*yaml.Node{}
	for key, node := range parsed {
		nodes[key] = &node
	}
	f.Backends, err = Open(map[string]map[string]*yaml.Node{backend: nodes}, f.dir, nil, slog.New(slog.NewTextHandler(&f.log, nil)))
	return err
}

func (f *fixture) try(name, password, source string) error {
	_, err := f.Login(f.t.Context(), "file", name, password, source)
	return err
}

func TestOnlyTheLogSaysWhy(t *testing.T) {
	for _, tt := range []struct{ eauth, name, password, reason string }{
		{"file", "alice", "sesame", "wrong password"},
		{"file", "carol", password, "no such user"},
		{"file", "Alice", password, "no such user"},
		{"file", "alice ", password, "no space"},
		{"file", "alice\nbob", password, "printable"},
		{"file", strings.Repeat("a", 1<<20), password, "1 to 255 bytes"},
		{"file", "alice", "", "empty"},
		{"file", "alice", password + "\x00" + password, "NUL"},
		{"auto", "alice", password, "no such backend"},
	} {
		t.Run(tt.reason, func(t *testing.T) {
			f := withFile(t)
			_, err := f.Login(t.Context(), tt.eauth, tt.name, tt.password, home)
			require.Equal(t, errRefused, err)
			require.Contains(t, f.log.String(), tt.reason)
			require.NotContains(t, f.log.String(), "sesame")
			require.Less(t, f.log.Len(), 1000)
		})
	}
}

func TestBadSettingsNameTheFix(t *testing.T) {
	const search = `basedn: "dc=example", filter: "uid={{ username }}", `
	for _, tt := range []struct{ backend, keys, want string }{
		{"auto", "", "use file, ldap, pam or jwt"},
		{"file", "", "^filename is missing"},
		{"file", "filename: absent", "fleetpki user add"},
		{"file", "file_name: users", "use ^filename"},
		{"file", "filename: users, filetype: text", "must be htpasswd"},
		{"ldap", search + "server: ldap.example.com", "unencrypted"},
		{"ldap", search + "uri: 'ldap://192.0.2.1'", "unencrypted"},
		{"ldap", search + "uri: 'ldap://localhost', tls: true", "ldaps://"},
		{"ldap", search + "tls: true, starttls: true", "choose one"},
		{"ldap", search + "no_verify: true", "^ca_file"},
		{"ldap", search + "ca_file: users", "no certificate"},
		{"ldap", search + "bindpw: sesame", "^bindpw_file"},
		{"ldap", search + "binddn: cn=search", "needs both"},
		{"ldap", search + "binddn: cn=search, bindpw_file: users", "on one line"},
		{"ldap", search + "auth_by_group_membership_only: true", "needs a password"},
		{"ldap", search + "timeout: 0", "1 to 60"},
		{"ldap", "basedn: dc=example, filter: uid=alice", "with the name in it"},
		{"ldap", "basedn: dc=example", "how to find a user"},
		{"ldap", "", "^basedn"},
	} {
		t.Run(tt.want, func(t *testing.T) {
			err := newFixture(t).open(tt.backend, tt.keys)
			require.ErrorContains(t, err, tt.want)
			require.NotContains(t, err.Error(), "sesame")
			require.Equal(t, errkind.Invalid, errkind.Of(err))
		})
	}
	require.NoError(t, newFixture(t).open("ldap", search+"server: ldap.example.com, port: 389, allow_plaintext: true"))
}
