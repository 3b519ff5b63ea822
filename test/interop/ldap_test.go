//go:build interop && linux

package interop

import (
	"bytes"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"testing"

	"github.com/go-ldap/ldap/v3"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/login"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// bind_anon_dn makes an empty password succeed, as it does on Active Directory.
const slapdConf = `include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/nis.schema
modulepath /usr/lib/ldap
moduleload back_mdb
moduleload memberof
allow bind_anon_dn
TLSCertificateFile %[1]s/cert.pem
TLSCertificateKeyFile %[1]s/key.pem
database mdb
suffix dc=test
directory %[1]s
rootdn cn=root,dc=test
rootpw sesame
access to attrs=userPassword by * auth
access to * by users read
`

func ldapEntries() string {
	entry := func(dn, class, rest string) string {
		return "dn: " + dn + "\nobjectClass: " + class + "\n" + rest + "\n\n"
	}
	account := func(dn, rest string) string {
		return entry(dn+",dc=test", "account", "objectClass: extensibleObject\nuserPassword: sesame\n"+rest)
	}
	return entry("dc=test", "domain", "dc: test") +
		entry("ou=Groups,dc=test", "organizationalUnit", "ou: Groups") +
		account("uid=search", "uid: search") +
		account("uid=alice", "uid: al\nuid: alice\nmemberOf: cn=listed,ou=Groups,dc=test\nmemberOf: cn=outside,dc=test") +
		account(`uid=o\2Cb(*)`, "uid: o,b(*)") +
		account("cn=Bob B", "cn: Bob B\nuid: bob") +
		account("cn=one", "cn: one\nuid: twin") +
		account("cn=two", "cn: two\nuid: twin") +
		entry("cn=posix,ou=Groups,dc=test", "posixGroup", "cn: posix\ngidNumber: 1\nmemberUid: alice") +
		entry("cn=alias,ou=Groups,dc=test", "posixGroup", "cn: alias\ngidNumber: 2\nmemberUid: al\nmemberUid: ALICE") +
		entry("cn=named,ou=Groups,dc=test", "groupOfNames", "cn: named\nmember: uid=alice,dc=test\nmember: uid=o\\2Cb(*),dc=test") +
		entry("cn=outside,dc=test", "groupOfNames", "cn: outside\nmember: uid=alice,dc=test\nmember: cn=Bob B,dc=test")
}

func startSlapd(t *testing.T, dir string) (plain, secure int) {
	t.Helper()
	need(t, "slapd")
	run(t, "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=slapd", "-addext", "subjectAltName=IP:127.0.0.1",
		"-keyout", filepath.Join(dir, "key.pem"), "-out", filepath.Join(dir, "cert.pem")).ok(t)
	conf := writeFile(t, dir, "slapd.conf", fmt.Sprintf(slapdConf, dir))
	run(t, "slapadd", "-f", conf, "-l", writeFile(t, dir, "entries.ldif", ldapEntries())).ok(t)
	plain, secure = freePort(t), freePort(t)
	slapd := startDaemon(t, "slapd", "slapd", "-d", "stats", "-f", conf, "-h", "ldap://"+loopback(plain)+" ldaps://"+loopback(secure))
	waitFor(t, "slapd to listen", func() bool {
		socket, err := net.Dial("tcp", loopback(secure))
		return err == nil && socket.Close() == nil
	}, slapd)
	return plain, secure
}

func openLDAP(t *testing.T, dir, keys string) (*login.Backends, *bytes.Buffer) {
	t.Helper()
	var parsed map[string]yaml.Node
	require.NoError(t, yaml.Unmarshal([]byte("{basedn: dc=test, "+keys+"}"), &parsed))
	nodes, log := map[string]*yaml.Node{}, &bytes.Buffer{}
	for key, node := range parsed {
		nodes[key] = &node
	}
	backends, err := login.Open(map[string]map[string]*yaml.Node{"ldap": nodes}, dir, nil, slog.New(slog.NewTextHandler(log, nil)))
	require.NoError(t, err)
	return backends, log
}

func TestLDAP(t *testing.T) {
	dir := t.TempDir()
	plainPort, securePort := startSlapd(t, dir)
	writeFile(t, dir, "bindpw", "\ufeffsesame\r\n")
	writeFile(t, dir, "stale", "old")
	silent, err := net.Listen("tcp", loopback(0))
	require.NoError(t, err)
	defer silent.Close()

	const (
		account = `binddn: "uid=search,dc=test", bindpw_file: bindpw, `
		filter  = `filter: "uid={{ username }}", `
		search  = account + filter
		direct  = `binddn: "uid={{username}},dc=test", `
		trusted = ", ca_file: cert.pem"
	)
	plain := fmt.Sprintf("server: 127.0.0.1, port: %d", plainPort)
	ldaps := "uri: 'ldaps://" + loopback(securePort) + "'"
	alice := []string{"listed", "named", "posix"}

	for _, tt := range []struct {
		name, keys, typed, want string
		groups                  []string
	}{
		{"ldaps", search + ldaps + trusted, "alice", "alice", alice},
		{"StartTLS", search + plain + ", starttls: true" + trusted, "alice", "alice", alice},
		{"other case", search + plain, "ALICE", "alice", alice},
		{"wide letters", search + plain, "ａlice", "alice", alice},
		{"an alias", search + plain, "al", "alice", alice},
		{"name not in the DN", search + plain, "BOB", "bob", nil},
		{"direct bind", direct + plain, "Alice", "alice", alice},
		{"direct bind and filter", direct + filter + plain, "Alice", "alice", alice},
		{"punctuation in a filter", search + plain, "o,b(*)", "o,b(*)", []string{"named"}},
		{"punctuation in a DN", direct + plain, "o,b(*)", "o,b(*)", []string{"named"}},
		{"one class", search + plain + ", groupclass: posixGroup, groupattribute: ''", "alice", "alice", []string{"posix"}},
		{
			"Active Directory's layout",
			account + plain + ", activedirectory: true, accountattributename: uid, persontype: account, groupclass: groupOfNames",
			"Bob", "bob", []string{"outside"},
		},
	} {
		t.Run(tt.name, func(t *testing.T) {
			backends, log := openLDAP(t, dir, tt.keys)
			login, err := backends.Login(t.Context(), "ldap", tt.typed, "sesame", "127.0.0.1")
			require.NoError(t, err, log)
			require.Equal(t, tt.want, login.GetName())
			require.Equal(t, tt.groups, login.GetGroups())
			require.NoError(t, backends.Recheck(t.Context(), login), log)
		})
	}

	const refused, outage = errkind.Unauthenticated, errkind.Unavailable
	for _, tt := range []struct {
		name, keys, typed, password string
		kind                        errkind.Kind
		reason                      string
	}{
		{"wrong password", search + plain, "alice", "sesame2", refused, "Invalid Credentials"},
		{"wrong password, direct", direct + plain, "alice", "sesame2", refused, "Invalid Credentials"},
		{"empty password", search + plain, "alice", "", refused, "empty"},
		{"padding", search + plain, " alice", "sesame", refused, "no space"},
		{"wildcard", search + plain, "ali*", "sesame", refused, "no such user"},
		{"two entries", search + plain, "twin", "sesame", refused, "several entries"},
		{"no name", search + plain + ", nameattribute: mail", "alice", "sesame", refused, "^nameattribute"},
		{"unknown CA", search + ldaps, "alice", "sesame", outage, "x509"},
		{"unknown CA, StartTLS", search + plain + ", starttls: true", "alice", "sesame", outage, "x509"},
		{"other host", search + fmt.Sprintf("tls: true, port: %d", securePort) + trusted, "alice", "sesame", outage, "x509"},
		{"stale account", `binddn: "uid=search,dc=test", bindpw_file: stale, ` + filter + plain, "alice", "sesame", outage, "^bindpw_file"},
		{"mistyped groupou", search + plain + ", groupou: Gruops", "alice", "sesame", outage, "No Such Object"},
		{"silent server", search + "timeout: 1, uri: 'ldaps://" + silent.Addr().String() + "'", "alice", "sesame", outage, "did not answer"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			backends, log := openLDAP(t, dir, tt.keys)
			_, err := backends.Login(t.Context(), "ldap", tt.typed, tt.password, "127.0.0.1")
			require.Equal(t, tt.kind, errkind.Of(err), log)
			require.Contains(t, log.String(), tt.reason)
			require.NotContains(t, log.String(), "sesame")
		})
	}
}

func TestLDAPChangesEndSessions(t *testing.T) {
	dir := t.TempDir()
	port, _ := startSlapd(t, dir)
	writeFile(t, dir, "bindpw", "sesame")
	keys := `binddn: "uid=search,dc=test", bindpw_file: bindpw, filter: "uid={{ username }}", uri: "ldap://` + loopback(port) + `"`
	admin, err := ldap.DialURL("ldap://" + loopback(port))
	require.NoError(t, err)
	defer admin.Close()
	require.NoError(t, admin.Bind("cn=root,dc=test", "sesame"))

	leave := ldap.NewModifyRequest("cn=posix,ou=Groups,dc=test", nil)
	leave.Delete("memberUid", []string{"alice"})
	for _, tt := range []struct {
		name, user string
		change     func() error
		want       errkind.Kind
	}{
		{"left a group", "alice", func() error { return admin.Modify(leave) }, errkind.Unauthenticated},
		{"new password", "alice", func() error {
			_, err := admin.PasswordModify(ldap.NewPasswordModifyRequest("uid=alice,dc=test", "", "another"))
			return err
		}, errkind.Unauthenticated},
		{"removed", "bob", func() error { return admin.Del(ldap.NewDelRequest("cn=Bob B,dc=test", nil)) }, errkind.Unauthenticated},
		{"outage", "search", func() error {
			writeFile(t, dir, "bindpw", "stale")
			return nil
		}, errkind.Unavailable},
	} {
		backends, log := openLDAP(t, dir, keys)
		login, err := backends.Login(t.Context(), "ldap", tt.user, "sesame", "127.0.0.1")
		require.NoError(t, err, log)
		require.NoError(t, tt.change())
		require.Equal(t, tt.want, errkind.Of(backends.Recheck(t.Context(), login)), tt.name)
	}
}
