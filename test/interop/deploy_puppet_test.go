//go:build interop && linux

package interop

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	// These are the exit statuses of --detailed-exitcodes.
	nothingChanged, somethingChanged = 0, 2

	stockCADir = packagedConfig + "/ca"
)

// puppetNode is a machine that has been given the package and the module, and has installed neither.
type puppetNode struct {
	*machine
	name string
}

func bootPuppetNode(t *testing.T, name, deb string) puppetNode {
	t.Helper()
	n := puppetNode{bootMachine(t, name, "127.0.0.1 puppet ca.example.com"), name}
	n.upload(t, deb, "/root/fleetpki.deb")
	n.upload(t, puppetModule, "/root/modules/fleetpki")
	n.write(t, "/etc/puppet/puppet.conf", fmt.Sprintf("[main]\ncertname = %s\nserver = puppet\ncolor = false\n%s\n", name, shortKey), 0o644)
	n.write(t, packagedConfig+"/conf.d/offline.conf", "product.check-for-updates: false\ndropsonde.enabled: false\n", 0o644)
	// The server lives for minutes, so a quick start beats peak speed.
	n.sh(t, `sed -i 's/^JAVA_ARGS="/&-XX:TieredStopAtLevel=1 -XX:+UseSerialGC /' /etc/default/puppetserver`)
	return n
}

func puppetPackage(t *testing.T) string {
	t.Helper()
	needMachines(t)
	need(t, "puppetserver")
	return builtPackage(t, "deb")
}

func (n puppetNode) applyWith(t *testing.T, program, manifest string, flags ...string) result {
	t.Helper()
	n.write(t, "/root/site.pp", manifest, 0o600)
	return n.run(t, program, append([]string{"apply", "--detailed-exitcodes", "--show_diff", "--modulepath", "/root/modules", "/root/site.pp"}, flags...)...)
}

func (n puppetNode) apply(t *testing.T, manifest string, flags ...string) result {
	t.Helper()
	return n.applyWith(t, "puppet", manifest, flags...)
}

// converge applies a manifest, and sees that a second run changes nothing. That one is Puppet 8's, if there is one.
func (n puppetNode) converge(t *testing.T, manifest string, flags ...string) result {
	t.Helper()
	first := n.apply(t, manifest, flags...)
	require.Equal(t, somethingChanged, first.code, first)
	second := n.applyWith(t, cmp.Or(os.Getenv(puppet8Variable), "puppet"), manifest)
	require.Equal(t, nothingChanged, second.code, second)
	return first
}

func (n puppetNode) serveManifest(t *testing.T) {
	t.Helper()
	n.write(t, "/etc/puppet/code/environments/production/manifests/site.pp", `notify { "<${trusted['certname']} is ${trusted['authenticated']}>": }`, 0o644)
}

func (n puppetNode) runAgent(t *testing.T) result {
	t.Helper()
	return n.run(t, "puppet", "agent", "--test", "--waitforcert", "0")
}

func (n puppetNode) getsCatalog(t *testing.T) {
	t.Helper()
	r := n.runAgent(t)
	require.Equal(t, somethingChanged, r.code, r)
	require.Contains(t, r.stdout, "<"+n.name+" is remote>", r)
}

func (n puppetNode) serverPID(t *testing.T) string {
	t.Helper()
	return n.sh(t, "systemctl is-active --quiet puppetserver; systemctl show --value -p MainPID puppetserver")
}

// keepsSecret looks for a secret in what runs have printed, and in all that Puppet and systemd have recorded.
func (n puppetNode) keepsSecret(t *testing.T, secret string, runs ...result) {
	t.Helper()
	recorded := n.sh(t, `journalctl --output verbose; cat "$(puppet config print lastrunreport)"; find "$(puppet config print vardir)" -type f -exec cat {} +`)
	for _, r := range runs {
		recorded += r.stdout + r.stderr
	}
	assert.Zero(t, strings.Count(recorded, strings.TrimSpace(secret)), "times that the secret shows")
}

// with adds parameters to the last class of a manifest.
func with(manifest, parameters string) string {
	return strings.TrimSuffix(manifest, "}\n") + parameters + ",\n}\n"
}

func TestDeployPuppetOnOneMachine(t *testing.T) {
	deb := puppetPackage(t)
	master, web := bootPuppetNode(t, "c1.example.com", deb), bootPuppetNode(t, "web1.example.com", deb)
	site := moduleExample(t, "One machine")
	master.apply(t, site, "--noop").ok(t)
	master.sh(t, "test ! -e /usr/bin/fleetpki")
	master.converge(t, site)

	web.sh(t, "puppet ssl submit_request")
	master.sh(t, "fleetpki sign --wait %s", web.name)
	require.Contains(t, web.runAgent(t).ok(t), "Applied catalog", "before the site has any code")
	master.serveManifest(t)
	web.getsCatalog(t)

	t.Log("The timer's command must work, and gets the user's text as it is.")
	timer := moduleExample(t, "Agents")
	web.apply(t, strings.Replace(timer, ":8140", ":8149", 1)).fails(t, "8149")
	web.converge(t, with(timer, `on_change => 'A=1; printf "%s\n" "$A 100% \\\\" > /root/ran'`))
	web.sh(t, "systemctl is-active fleetpki-renew.timer; systemctl is-enabled fleetpki-renew.timer")

	t.Log("A mistyped setting stops nothing.")
	master.apply(t, with(site, "mode => 'mirror', settings => { 'log-levl' => 'debug' }")).fails(t, "did you mean log-level")
	pid := master.serverPID(t)

	t.Log("A new bundle has the frontend reload the compiler, from inside its unit's sandbox.")
	master.sh(t, "fleetpki ca rotate publish --key-type ec-p256")
	waitFor(t, "the reload", func() bool {
		return strings.Contains(master.sh(t, "sleep 1; journalctl --unit puppetserver"), "Reloaded puppetserver")
	})
	assert.Contains(t, []int{nothingChanged, somethingChanged}, master.apply(t, site).code)
	assert.Equal(t, pid, master.serverPID(t))
	web.sh(t, "systemctl start fleetpki-renew")
	assert.Equal(t, "1 100% \\\n", web.read(t, "/root/ran"))
	web.getsCatalog(t)

	t.Log("Services that run are not yet a compiler that works.")
	master.sh(t, "fleetpki revoke --kind puppet --no-wait %s", master.name)
	waitFor(t, "the fault", func() bool {
		return master.run(t, "fleetpki", "doctor", "--dir", "/var/lib/fleetpki-frontend").code != 0
	})
	master.apply(t, with(site, "timeout => 1")).fails(t, "does not list its environments")
}

func TestDeployPuppetMovesARunningServerToAnotherMachinesAuthority(t *testing.T) {
	deb := puppetPackage(t)
	ca, master, web := bootPuppetNode(t, "ca.example.com", deb), bootPuppetNode(t, "c1.example.com", deb), bootPuppetNode(t, "web1.example.com", deb)
	ca.converge(t, `class { 'fleetpki': package_source => '/root/fleetpki.deb' }
		class { 'fleetpki::authority': create => true, key_type => 'ec-p256', listen => 'off', settings => { 'autosign' => true } }`)
	// Debian's package starts the server, which makes a CA of its own.
	master.serveManifest(t)
	master.sh(t, "systemctl start puppetserver")
	pid := master.serverPID(t)
	site := moduleExample(t, "More compilers")
	newToken := func(name string) string {
		token := ca.sh(t, "fleetpki token create --role frontend --name %s --alt-name puppet", name)
		master.write(t, "/root/token", token, 0o600)
		return token
	}

	t.Log("What cannot work leaves the server as it is.")
	wrong := newToken("c2.example.com")
	refused := master.apply(t, site, "--debug")
	refused.fails(t, "the token is for c2.example.com")
	master.keepsSecret(t, wrong, refused)
	token := newToken(master.name)
	master.apply(t, with(site, "settings => { 'puppet-upstream' => 'http://localhost' }")).fails(t, "manages puppet-upstream itself")
	unreached := master.apply(t, with(strings.Replace(site, ":8141", ":8149", 1), "timeout => 2"), "--debug")
	unreached.fails(t, "has not joined")
	master.sh(t, `sed -i 's/^authorization: {/&\n    allow-header-cert-info: true/' %s/conf.d/auth.conf`, packagedConfig)
	joined := master.apply(t, site, "--debug")
	joined.fails(t, "Remove allow-header-cert-info from "+packagedConfig+"/conf.d/auth.conf")
	assert.Equal(t, pid, master.serverPID(t))
	master.sh(t, "sed -i /allow-header-cert-info/d %s/conf.d/auth.conf", packagedConfig)

	front := master.converge(t, site, "--debug")
	master.keepsSecret(t, token, unreached, joined, front)
	master.keepsSecret(t, wrong, unreached)
	assert.Equal(t, "600 root\n", master.sh(t, "stat -c '%%a %%U' /etc/fleetpki/frontend.token"))
	web.getsCatalog(t)

	t.Log("The mode can change, and the token is no longer needed.")
	master.converge(t, strings.Replace(site, "token       => Sensitive(file('/root/token'))", "mode => 'mirror'", 1))
	master.sh(t, "test ! -e /etc/fleetpki/frontend.token")
	web.getsCatalog(t)
	ca.sh(t, "fleetpki revoke --timeout 5m %s", web.name)
	web.runAgent(t).fails(t, handshakeRefused)
}

func TestDeployPuppetImportsItsOwnCA(t *testing.T) {
	deb := puppetPackage(t)
	master, web := bootPuppetNode(t, "c1.example.com", deb), bootPuppetNode(t, "web1.example.com", deb)
	master.serveManifest(t)
	master.sh(t, "puppet config set autosign true; systemctl start puppetserver")
	web.getsCatalog(t)
	pid, certificate := master.serverPID(t), web.read(t, "/var/lib/puppet/ssl/certs/"+web.name+".pem")
	importing := func(cadir string) string {
		return with(strings.Replace(moduleExample(t, "One machine"), "create => true", "import_from => '"+cadir+"'", 1), "mode => 'mirror'")
	}

	master.apply(t, importing("/etc/puppet/nothing")).fails(t, "/etc/puppet/nothing")
	assert.Equal(t, pid, master.serverPID(t))

	master.converge(t, importing(stockCADir))
	web.getsCatalog(t)
	assert.Equal(t, certificate, web.read(t, "/var/lib/puppet/ssl/certs/"+web.name+".pem"))

	web.sh(t, "puppet config set ca_port 8142; puppet ssl clean --localca --certname web2.example.com; puppet ssl submit_request --certname web2.example.com")
	master.sh(t, "fleetpki sign web2.example.com; fleetpki revoke --timeout 5m %s", web.name)
	web.runAgent(t).fails(t, handshakeRefused)
	web.name = "web2.example.com"
	web.sh(t, "puppet config set certname %s", web.name)
	web.getsCatalog(t)

	// The old directory is still there, and knows nothing of that revocation.
	master.sh(t, "systemctl stop fleetpki-authority; mv /var/lib/fleetpki /var/lib/lost")
	master.apply(t, importing(stockCADir)).fails(t, "fleetpki-authority")
	master.sh(t, "test ! -e /var/lib/fleetpki/store.db")
}

func TestDeployPuppetRunsTwoAuthorities(t *testing.T) {
	deb := puppetPackage(t)
	first, second := bootPuppetNode(t, "ca1.example.com", deb), bootPuppetNode(t, "ca2.example.com", deb)
	const password, passphrase = `data:base\ledger7`, "words for the keys"
	first.sh(t, "pg_createcluster --port 5499 --start $(ls /usr/lib/postgresql | tail -n 1) fleet")
	// The journal has runuser's command line, so the password goes by a file.
	first.write(t, "/root/setup.sql", "CREATE USER fleet PASSWORD '"+password+"'; CREATE DATABASE fleet OWNER fleet;\n", 0o600)
	first.sh(t, "runuser -u postgres -- psql -p 5499 < /root/setup.sql")
	site := func(address string, create bool) string {
		return fmt.Sprintf(`class { 'fleetpki': package_source => '/root/fleetpki.deb' }
			class { 'fleetpki::authority':
			  create => %t, key_type => 'ec-p256', listen => 'off', grpc_listen => '%s',
			  store => 'postgres://fleet@127.0.0.1:5499/fleet', store_password => Sensitive('%s'), key_passphrase => Sensitive('%s'),
			}`, create, address, password, passphrase)
	}
	created := first.converge(t, site(":8141", true), "--debug")
	first.keepsSecret(t, passphrase, created)
	first.keepsSecret(t, "ledger7", created)
	first.sh(t, "grep -q ENCRYPTED /var/lib/fleetpki/keys/*")

	second.apply(t, site(":8151", false)).fails(t, "keys")
	second.write(t, "/root/keys.tar", first.sh(t, "tar -C /var/lib/fleetpki -c keys"), 0o600)
	second.sh(t, "tar -C /var/lib/fleetpki -xf /root/keys.tar; systemctl stop fleetpki-authority")
	second.converge(t, site(":8151", false))
	assert.Equal(t, first.sh(t, "fleetpki ca fingerprint"), second.sh(t, "fleetpki ca fingerprint"))
}
