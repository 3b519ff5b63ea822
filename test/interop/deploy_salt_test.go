//go:build interop && linux

package interop

import (
	"encoding/json"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const formulaDir = "../../integrations/salt-formula"

// quietSalt turns off the grains that are slow, or ask other machines.
const quietSalt = "enable_fqdns_grains: false\nenable_gpu_grains: false\nmetadata_server_grains: false\n"

// saltMachine has Salt and the formula, and fleetpki's .deb as a file. None of Salt's services runs yet.
type saltMachine struct {
	*machine
	name string
}

// bootSaltMachine wraps the Salt on PATH in a package, with the user and the units that Salt's own packages have.
func bootSaltMachine(t *testing.T, name string) saltMachine {
	t.Helper()
	m := saltMachine{bootMachine(t, name, "127.0.0.1 ca.example.test salt"), name}
	m.write(t, "/root/salt/DEBIAN/control", "Package: salt-master\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: the Salt under test\n", 0o644)
	m.write(t, "/root/salt/etc/salt/master", quietSalt+"user: salt\nworker_threads: 3\n", 0o644)
	m.write(t, "/root/salt/etc/salt/minion", quietSalt+"acceptance_wait_time: 1\nrandom_reauth_delay: 1\nmaster_tries: -1\n", 0o644)
	m.write(t, "/etc/salt/minion_id", name+"\n", 0o644)
	for _, role := range []string{"master", "minion"} {
		m.write(t, "/root/salt/usr/lib/systemd/system/salt-"+role+".service",
			"[Service]\nExecStart=/usr/bin/salt-"+role+"\n[Install]\nWantedBy=multi-user.target\n", 0o644)
	}
	for _, program := range append([]string{"salt-key"}, programs["salt"]...) {
		path, err := exec.LookPath(program)
		require.NoError(t, err)
		m.write(t, "/root/salt/usr/bin/"+program, "#!/bin/sh\nexec '"+path+"' \"$@\"\n", 0o755)
	}
	m.write(t, "/root/salt/DEBIAN/postinst", `#!/bin/sh -e
useradd --system --create-home salt
install -d /var/log/salt /var/cache/salt /run/salt
install -d -o salt -g salt /var/cache/salt/master /run/salt/master /etc/salt/master.d
for log in master key; do install -m 640 -o salt -g salt /dev/null /var/log/salt/$log; done
`, 0o755)
	m.sh(t, "dpkg-deb --build /root/salt; dpkg -i /root/salt.deb; systemctl daemon-reload")
	m.upload(t, formulaDir+"/fleetpki", "/srv/salt/fleetpki")
	m.upload(t, builtPackage(t, "deb"), "/srv/salt/fleetpki_1.0.0_amd64.deb")
	m.write(t, "/srv/pillar/top.sls", "base: {'*': [fleetpki]}\n", 0o644)
	m.setPillar(t, settings{})
	return m
}

// setPillar writes JSON, since Salt's debug log shows each YAML pillar that it reads.
func (m saltMachine) setPillar(t *testing.T, roles settings) {
	t.Helper()
	roles["package"] = settings{"source": "salt://fleetpki_1.0.0_amd64.deb"}
	text, err := json.Marshal(settings{"fleetpki": roles})
	require.NoError(t, err)
	m.write(t, "/srv/pillar/fleetpki.sls", "#!json\n"+string(text), 0o644)
}

// stateRun is the outcome of one state.apply. It lists the ids of states.
type stateRun struct {
	result
	changed, failed []string
}

func (m saltMachine) apply(t *testing.T, args ...string) stateRun {
	t.Helper()
	r := stateRun{result: m.run(t, "salt-call", append([]string{"--out=json", "--retcode-passthrough", "state.apply", "fleetpki"}, args...)...)}
	var returned struct {
		Local map[string]struct {
			ID      string `json:"__id__"`
			Result  *bool
			Changes map[string]json.RawMessage
		}
	}
	require.NoError(t, json.Unmarshal([]byte(r.stdout), &returned), r.result)
	require.NotEmpty(t, returned.Local, r.result)
	for _, state := range returned.Local {
		if state.Result != nil && !*state.Result {
			r.failed = append(r.failed, state.ID)
		} else if state.Result == nil || len(state.Changes) > 0 {
			r.changed = append(r.changed, state.ID)
		}
	}
	slices.Sort(r.changed)
	return r
}

// converges returns the states that changed in a run that must succeed.
func (r stateRun) converges(t *testing.T) []string {
	t.Helper()
	r.ok(t)
	require.Empty(t, r.failed, r.result)
	return r.changed
}

func (m saltMachine) awaitAnswer(t *testing.T) {
	t.Helper()
	waitFor(t, "the minion to answer", func() bool {
		return strings.Contains(m.run(t, "salt", "--out=json", "--static", m.name, "test.ping").stdout, ": true")
	}, m.daemon)
}

func (m saltMachine) awaitKey(t *testing.T, command string) {
	t.Helper()
	waitFor(t, "the minion's key", func() bool { return m.run(t, "sh", "-c", command).code == 0 }, m.daemon)
}

func TestDeploySaltFormulaMakesAWorkingMasterOfACleanMachine(t *testing.T) {
	needMachines(t)
	need(t, "salt")
	m := bootSaltMachine(t, "salt1.example.test")
	m.upload(t, formulaDir+"/pillar.example", "/srv/pillar/fleetpki.sls")

	require.Contains(t, m.apply(t, "--local", "test=True").converges(t), "fleetpki-authority-init")
	m.sh(t, "test ! -e /usr/bin/fleetpki")
	m.apply(t, "--local").converges(t)
	m.sh(t, "fleetpki doctor; systemctl is-enabled fleetpki-authority fleetpki-frontend salt-master")
	assert.Equal(t, "root\n", m.sh(t, "stat -c %%U /var/lib/fleetpki/root-key.pem"))
	assert.Contains(t, m.read(t, "/var/lib/fleetpki/root-key.pem"), "ENCRYPTED")

	m.sh(t, "systemctl start salt-minion")
	m.awaitKey(t, "fleetpki list --state pending | grep ^"+m.name)
	m.sh(t, "fleetpki accept --wait %s", m.name)
	m.awaitAnswer(t)

	const processes = "systemctl show -p InvocationID fleetpki-authority fleetpki-frontend salt-master"
	before := m.sh(t, processes)
	assert.Empty(t, m.apply(t, "--local").converges(t), "a second run")
	assert.Empty(t, m.apply(t, "--local", "test=True").converges(t), "a dry run")
	assert.Equal(t, before, m.sh(t, processes))

	// Without --kind, this would also revoke the frontend, which has the machine's name too.
	m.sh(t, "fleetpki revoke --kind salt %s; systemctl stop salt-minion", m.name)
	assert.NotContains(t, m.sh(t, "salt-key --list accepted"), m.name)
}

func TestDeploySaltFormulaSucceedsOnlyForAWorkingMaster(t *testing.T) {
	needMachines(t)
	need(t, "salt")
	m := bootSaltMachine(t, "salt1.example.test")
	pillar := func(init bool, timeout, level string) {
		m.setPillar(t, settings{"authority": settings{"init": init}, "master": settings{"timeout": timeout, "settings": settings{"log-level": level}}})
	}

	pillar(false, "5m", "info")
	m.apply(t, "--local").fails(t, "fleetpki init")
	m.sh(t, "test ! -e /var/lib/fleetpki/ca.pem")

	// This master starts and serves, but without the engine. The frontend allows it some time for that.
	pillar(true, "10s", "info")
	m.write(t, "/etc/systemd/system/salt-master.service.d/other.conf", "[Service]\nExecStart=\nExecStart=/usr/bin/salt-master -c /etc/other\n", 0o644)
	m.sh(t, "mkdir /etc/other; cp /etc/salt/master /etc/other; systemctl daemon-reload")
	assert.Equal(t, []string{"fleetpki-master-serves"}, m.apply(t, "--local").failed)

	// The second change is what a run that was cut short before its restart leaves behind.
	pillar(true, "5m", "debug")
	m.sh(t, "systemctl stop salt-master; rm -r /etc/systemd/system/salt-master.service.d; systemctl daemon-reload")
	m.sh(t, "sed -i 's/^log-level: info/log-level: debug/' /etc/fleetpki/frontend.yaml")
	assert.Equal(t, []string{"fleetpki-frontend-restart", "fleetpki-salt-master-restart"}, m.apply(t, "--local").converges(t))
}

// The master here is its own minion, and so is restarted by a run that it serves.
func TestDeploySaltFormulaMovesAMasterInAndKeepsItsTokenSecret(t *testing.T) {
	needMachines(t)
	need(t, "salt")
	const passphrase = "{{ 7 * 7 }} $(reboot) 'no' \\n #é"
	ca := bootSaltMachine(t, "ca.example.test")
	ca.setPillar(t, settings{"authority": settings{
		"init":     settings{"key-type": "ec-p256", "root-key": "/root/it's a $KEY.pem"},
		"settings": settings{"key_passphrase_file": "/etc/fleetpki/passphrase"},
		"files":    settings{"passphrase": passphrase},
	}})
	made := ca.apply(t, "--local", "--log-level=debug")
	made.converges(t)
	assert.NotContains(t, made.stdout+made.stderr, "reboot) ")
	assert.Equal(t, passphrase+"\n", ca.read(t, "/etc/fleetpki/passphrase"))
	assert.Contains(t, ca.read(t, "/root/it's a $KEY.pem"), "ENCRYPTED")

	m := bootSaltMachine(t, "salt1.example.test")
	m.sh(t, "systemctl start salt-master salt-minion")
	m.awaitKey(t, "test -e /etc/salt/pki/master/minions_pre/"+m.name)
	m.sh(t, "salt-key --yes --accept %s", m.name)
	token := strings.TrimSpace(ca.sh(t, "fleetpki token create --role frontend --name %s", m.name))
	// The first of these two authorities is down.
	m.setPillar(t, settings{"master": settings{"token": token, "settings": settings{"authority": []string{loopback(freePort(t)), "ca.example.test:8141"}}}})
	m.awaitAnswer(t)

	refused := m.apply(t, "--log-level=debug")
	refused.fails(t, "fleetpki import salt")
	m.sh(t, "test ! -e /etc/salt/fleetpki-extension")
	ca.write(t, "/root/pki/minions/"+m.name, m.read(t, "/etc/salt/pki/master/minions/"+m.name), 0o644)
	ca.sh(t, "fleetpki import salt /root/pki")
	moved := m.apply(t, "--log-level=debug")
	assert.Contains(t, moved.converges(t), "fleetpki-salt-master-restart")
	m.awaitAnswer(t)
	ca.sh(t, "fleetpki doctor")
	assert.Empty(t, m.apply(t).converges(t), "a second run")

	// The debug log has each command that Salt ran.
	require.Contains(t, refused.stderr, "systemctl restart fleetpki-frontend")
	for _, output := range []string{refused.String(), moved.String(), m.sh(t, "journalctl; cat /var/log/salt/*")} {
		assert.False(t, strings.Contains(output, token), "the token was shown") //nolint:testifylint // NotContains would print the whole log.
	}
	assert.Equal(t, "600 root\n", m.sh(t, "stat -c '%%a %%U' /etc/fleetpki/frontend.token"))
	// A master's cache has each minion's pillar, so only the jobs in it are searched.
	const search = "grep -rlFf /etc/fleetpki/frontend.token /etc/fleetpki /etc/salt /var/cache/salt/minion /var/cache/salt/master/jobs /tmp"
	assert.Equal(t, "/etc/fleetpki/frontend.token\n", m.sh(t, search))
}
