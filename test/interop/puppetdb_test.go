//go:build interop && linux

package interop

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/manualtest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

const (
	puppetDBPage = "../../docs/puppetdb.md"
	puppetDBName = "puppetdb.example.com"
)

func TestPuppetDBFollowsARevocationAndARotation(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	need(t, "puppetdb")
	if os.Geteuid() != 0 {
		skipLoudly(t, "it takes root to run PuppetDB as its own user")
	}
	f := startImportedFleet(t)
	db := newPuppetDB(t, f)
	db.follow(t, "token create").ok(t)
	db.follow(t, "bootstrap puppet").ok(t)
	db.start(t)
	tick := func() { db.follow(t, "renew puppet").ok(t) }
	enrol := func(name string) *agent { return f.enrolAgent(t, newAgent(t, name, f.authority.port, shortKey)) }
	client, stolen := enrol("client.example.test"), enrol("stolen.example.test")
	db.serves(t, client, stolen)

	f.cli(t, "revoke", stolen.name).ok(t)
	// The page says that the restart is needed. Puppet Server would have read this CRL by now.
	require.NoError(t, os.WriteFile(db.path("etc/fleetpki/crl.pem"), []byte(f.authority.get(t, crlPath)), 0o644))
	f.enrol(t, f.authority, "other")
	f.cli(t, "revoke", "other").ok(t)
	client.tick(t, f.authority.port)
	db.serves(t, client, stolen)
	tick()
	db.refuses(t, stolen)
	db.serves(t, client)
	tick()
	require.Equal(t, 1, db.restarts(t), "nothing has changed since")

	f.cli(t, "ca", "rotate", "publish").ok(t)
	client.tick(t, f.authority.port)
	f.cli(t, "ca", "rotate", "activate").fails(t, puppetDBName)
	db.serves(t, client)
	tick()
	db.serves(t, client)
	// The server that made the CA has no timer.
	f.cli(t, "clean", "--kind", "puppet", "puppet.example.test").ok(t)
	f.cli(t, "ca", "rotate", "activate").ok(t)
	before := client.twin(t)
	client.tick(t, f.authority.port)
	db.serves(t, client, before)
	f.cli(t, "ca", "rotate", "retire").fails(t, puppetDBName)
	tick()
	db.serves(t, client, before)
	db.refuses(t, stolen)

	f.cli(t, "ca", "rotate", "retire").ok(t)
	late := enrol("late.example.test")
	db.serves(t, client, late)
	f.cli(t, "revoke", late.name).ok(t)
	tick()
	client.tick(t, f.authority.port)
	db.serves(t, client)
	db.refuses(t, before)
	db.refuses(t, late)
}

// puppetDB is Debian's PuppetDB, with the manual's paths moved into one directory.
type puppetDB struct {
	dir       string
	port      int
	authority *server
	moves     *strings.Replacer
}

// These two stand in for systemd. Like the packaged unit, a restart returns once PuppetDB is up.
const (
	supervisor = `cd "$0"; while rm wanted; do "$@" & echo $! >pid; wait; done`
	systemctl  = `#!/bin/sh
set -e
[ "$*" = "restart puppetdb" ]
cd "$(dirname "$0")/.."
printf 0 >var/restart
touch wanted
kill "$(cat pid)"
until grep -q '^1' var/restart; do sleep 0.2; done
echo >>restarts
`
)

func newPuppetDB(t *testing.T, f *fleet) *puppetDB {
	t.Helper()
	db := &puppetDB{dir: shortTempDir(t), port: freePort(t), authority: f.authority}
	db.moves = strings.NewReplacer("/etc/puppetlabs/puppetdb", db.path("etc"), "puppet.example.com:8140", loopback(f.authority.port),
		"0.0.0.0", "127.0.0.1", "8081", strconv.Itoa(db.port))
	require.NoError(t, os.Chmod(db.dir, 0o755))
	require.NoError(t, os.Chmod(writeFile(t, db.dir, "bin/systemctl", systemctl), 0o700))
	require.NoError(t, os.Symlink(os.Getenv(binaryVariable), db.path("bin/fleetpki")))
	writeFile(t, db.dir, "restarts", "")
	return db
}

func (db *puppetDB) path(name string) string { return filepath.Join(db.dir, name) }

func (db *puppetDB) restarts(t *testing.T) int {
	t.Helper()
	return strings.Count(readFile(t, db.path("restarts")), "\n")
}

// follow runs the page's block that holds a text.
func (db *puppetDB) follow(t *testing.T, holding string) result {
	t.Helper()
	script, err := manualtest.Script(puppetDBPage, holding)
	require.NoError(t, err)
	const prelude = `cd "$0"; export PATH="$0/bin:$PATH" FLEETPKI_DIR="$1"` + "\n"
	return run(t, "sh", "-ec", prelude+db.moves.Replace(script), db.dir, db.authority.dir)
}

// start runs PuppetDB as the packaged unit does, with the page's jetty.ini and a database of its own.
func (db *puppetDB) start(t *testing.T) {
	t.Helper()
	page, err := manualtest.Read(puppetDBPage)
	require.NoError(t, err)
	jetty := page.Blocks[slices.IndexFunc(page.Blocks, func(b manualtest.Block) bool { return b.Language == "ini" })]
	writeFile(t, db.dir, "conf.d/jetty.ini", db.moves.Replace(strings.Join(jetty.Lines, "\n")))
	writeFile(t, db.dir, "conf.d/auth.conf", readFile(t, "/etc/puppetdb/conf.d/auth.conf"))
	writeFile(t, db.dir, "conf.d/config.ini", fmt.Sprintf(`[global]
vardir = %s
logging-config = %s
[puppetdb]
disable-update-checking = true
[database]
subname = %s
username = %s
password = %s
`, db.path("var"), writeFile(t, db.dir, "var/logging.xml", consoleLogging), databaseOverTCP(t), pgtest.User, pgtest.Password))
	writeFile(t, db.dir, "var/restart", "0")
	run(t, "chown", "-R", "puppetdb:", db.path("conf.d"), db.path("var")).ok(t)

	writeFile(t, db.dir, "wanted", "")
	d := startDaemon(t, "PuppetDB", "sh", "-c", supervisor, db.dir, "setpriv", "--reuid", "puppetdb", "--regid", "puppetdb", "--init-groups", "--pdeathsig", "KILL",
		"java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx512m", "-cp", "/usr/share/puppetdb/puppetdb.jar",
		"clojure.main", "-m", "puppetlabs.puppetdb.core", "services", "--config", db.path("conf.d"),
		"--bootstrap-config", "/etc/puppetdb/bootstrap.cfg", "--restart-file", db.path("var/restart"))
	waitFor(t, "PuppetDB to come up", func() bool { return strings.HasPrefix(readFile(t, db.path("var/restart")), "1") }, d)
}

// databaseOverTCP returns the JDBC subname of a new database. Java cannot dial the server's Unix socket.
func databaseOverTCP(t *testing.T) string {
	t.Helper()
	database, err := url.Parse(pgtest.Start(t).NewDatabase())
	require.NoError(t, err)
	socket := filepath.Join(database.Query().Get("host"), ".s.PGSQL."+database.Query().Get("port"))
	listener, err := net.Listen("tcp", loopback(freePort(t)))
	require.NoError(t, err)
	relay(t, listener, func() (net.Conn, error) { return net.Dial("unix", socket) })
	return "//" + listener.Addr().String() + database.Path
}

// query has OpenSSL check PuppetDB against the bundle and the CRLs that the agent holds.
func (db *puppetDB) query(t *testing.T, a *agent) result {
	t.Helper()
	address := fmt.Sprint(puppetDBName, ":", db.port)
	return run(t, "curl", "-sS", "--fail", "--resolve", address+":127.0.0.1", "--cacert", a.ssl("certs/ca.pem"), "--crlfile", a.ssl("crl.pem"),
		"--cert", a.certificateFile(), "--key", a.keyFile(), "https://"+address+"/pdb/query/v4/nodes")
}

func (db *puppetDB) serves(t *testing.T, agents ...*agent) {
	t.Helper()
	for _, a := range agents {
		assert.JSONEq(t, "[]", db.query(t, a).ok(t))
	}
}

// refuses wants PuppetDB's own alert. The agent gets today's bundle and CRLs, or curl would be the one to refuse.
func (db *puppetDB) refuses(t *testing.T, a *agent) {
	t.Helper()
	writeFile(t, a.dir, "ssl/certs/ca.pem", db.authority.get(t, bundlePath))
	writeFile(t, a.dir, "ssl/crl.pem", db.authority.get(t, crlPath))
	db.query(t, a).fails(t, handshakeRefused)
}
