//go:build interop && linux && amd64

package interop

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/manualtest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

// These images are named in the chart's README. The first two are the same here.
const (
	firstImage    = "registry.example.com/fleetpki:v1.2.3"
	nextImage     = "registry.example.com/fleetpki:v1.3.0"
	compilerImage = "registry.example.com/compiler:1"

	inAuthority  = "kubectl exec fleetpki-authority-0 -- fleetpki "
	helmUpgrade  = "helm upgrade fleetpki integrations/helm/fleetpki --wait --reset-then-reuse-values "
	withDatabase = `export PGPASSWORD="$(cat password)" PGSSLROOTCERT=ca.crt; `
)

// startKubernetesSite returns a node whose admin has what the README expects: the chart, and an empty database with its password and CA.
func startKubernetesSite(t *testing.T) *node {
	t.Helper()
	image, _ := builtImage(t)
	needPrograms(t, "helm", "kubectl", "kube-controller-manager")
	need(t, "kubernetes")
	n, db := startNode(t, map[string]containerImage{firstImage: image, nextImage: image}), pgtest.Start(t)
	require.NoError(t, os.CopyFS(filepath.Join(n.dir, "integrations/helm/fleetpki"), os.DirFS(chart)))
	writeFile(t, n.dir, "password", pgtest.Password+"\n")
	n.shell(t, "openssl req -x509 -newkey rsa:2048 -nodes -keyout db.key -out ca.crt -subj /CN=db -addext subjectAltName=DNS:db.example.com").ok(t)
	db.ServeTLS(databaseHost, readFile(t, n.dir+"/db.key"), readFile(t, n.dir+"/ca.crt"))
	db.Exec("CREATE DATABASE fleetpki")
	db.Exec("CREATE DATABASE empty")
	return n
}

// chartScript returns the block of the chart's README that holds a text.
func chartScript(t *testing.T, holding string) string {
	t.Helper()
	script, err := manualtest.Script(chart+"/README.md", holding)
	require.NoError(t, err)
	return script
}

// becomesHealthy waits until both authorities, and so the frontends, have no finding.
func (n *node) becomesHealthy(t *testing.T) {
	t.Helper()
	for _, pod := range []string{"fleetpki-authority-0", "fleetpki-authority-1"} {
		var last string
		n.await(t, "doctor to pass in "+pod, func() bool {
			r := n.shell(t, "sleep 2; kubectl exec "+pod+" -- fleetpki doctor 2>/dev/null")
			if r.code != 0 && r.stdout != last {
				t.Log(r)
			}
			last = r.stdout
			return r.code == 0
		})
	}
}

// replacePod returns once a script has got rid of a pod, and its successor is ready.
func (n *node) replacePod(t *testing.T, name, script string) {
	t.Helper()
	old := n.pods[name]
	n.shell(t, script).ok(t)
	n.await(t, "a new "+name, func() bool { return n.pods[name] != nil && n.pods[name] != old && n.pods[name].ready })
}

// compilerAsImage returns a real Puppet Server in front mode, whose ssldir is the README's.
func compilerAsImage(t *testing.T) containerImage {
	t.Helper()
	p := newPuppetServer(t, "fleetpki-puppet")
	p.port = 18140
	p.webserver = `webserver: {
  ssl-host: 127.0.0.1, ssl-port: 18140, client-auth: need
  ssl-cert: /srv/fleetpki/ssl/certs/fleetpki-puppet.pem
  ssl-key: /srv/fleetpki/ssl/private_keys/fleetpki-puppet.pem
  ssl-ca-cert: /srv/fleetpki/ssl/fleetpki-frontend.pem
}`
	p.configure(t, p.path("unused"))
	writeFile(t, p.dir, "conf/puppet.conf", strings.Replace(readFile(t, p.path("conf/puppet.conf")), p.path("ssl"), "/srv/fleetpki/ssl", 1))
	writeFile(t, p.dir, "run/restart", "0")
	return hostImage(t, append([]string{"java"}, p.javaArgs(t, disabledCAService, true)...), p.dir)
}

func TestDeployChartByItsReadme(t *testing.T) {
	n := startKubernetesSite(t)
	need(t, "puppet")
	need(t, "puppetserver")
	n.images[compilerImage] = compilerAsImage(t)

	n.shell(t, chartScript(t, "helm install")).ok(t)
	n.becomesHealthy(t)
	fingerprint := n.shell(t, inAuthority+"ca fingerprint").ok(t)
	assert.NoFileExists(t, filepath.Join(n.pods["fleetpki-authority-0"].dir, "volumes/fleetpki-keys/root-key.pem"))
	assert.NotContains(t, n.shell(t, "kubectl get configmaps,statefulsets,pods -o yaml; helm get all fleetpki").ok(t), pgtest.Password)

	values := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(readFile(t, chart+"/README.md"))
	writeFile(t, n.dir, "frontends.yaml", values[1])
	n.shell(t, chartScript(t, "frontends.yaml")).ok(t)

	t.Log("A sidecar whose volumes are lost joins by a token that replaces it.")
	n.shell(t, "kubectl delete secret puppet-token; "+strings.Replace(strings.Split(chartScript(t, "frontends.yaml"), "\nhelm")[0], "--name", "--replace --name", 1)).ok(t)
	n.replacePod(t, "fleetpki-puppet-0", helmUpgrade+`--set frontends.puppet.replicas=0
		kubectl wait --for delete pod/fleetpki-puppet-0 --timeout 5m; rm -r claims/*; `+helmUpgrade+"--set frontends.puppet.replicas=1")
	t.Log("One that has them needs no token, and its own is spent.")
	n.replacePod(t, "fleetpki-puppet-0", "kubectl delete pod fleetpki-puppet-0")
	n.replacePod(t, "fleetpki-puppet-0", "kubectl delete secret puppet-token; kubectl delete pod fleetpki-puppet-0")

	a := newAgent(t, "web1.example.test", 8140, shortKey, "[agent]", "server = fleetpki-puppet").withRole(t, "web")
	agentRun := fmt.Sprintf("puppet agent --test --waitforcert 0 --confdir %s --vardir %[1]s/var --codedir %[1]s/code --logdir %[1]s/log --rundir %[1]s/run", a.dir)
	n.shell(t, agentRun).fails(t, "Couldn't fetch certificate")
	n.shell(t, "kubectl exec fleetpki-authority-1 -- fleetpki sign "+a.name).ok(t)
	n.becomesHealthy(t)
	n.shell(t, agentRun).appliedAs(t, identity(a.name, "web"))

	t.Log("A new image waits until no old authority runs.")
	n.shell(t, helmUpgrade+"--set image="+nextImage).fails(t, "needs every old authority stopped first")
	steps := strings.Split(chartScript(t, "authority.replicas=0"), "\n")
	n.shell(t, strings.Join(steps[:2], "\n")).ok(t)
	require.NotContains(t, n.pods, "fleetpki-authority-0")
	n.shell(t, agentRun).appliedAs(t, identity(a.name, "web"))
	frontend := n.pods["fleetpki-puppet-0"]
	n.shell(t, steps[2]).ok(t)
	assert.Same(t, frontend, n.pods["fleetpki-puppet-0"], "frontends are upgraded after the authorities")
	n.becomesHealthy(t)
	assert.Equal(t, fingerprint, n.shell(t, inAuthority+"ca fingerprint").ok(t))
	n.shell(t, inAuthority+"revoke "+a.name).ok(t)
	n.shell(t, agentRun).fails(t, "revoked")
	n.replacePod(t, "fleetpki-puppet-0", steps[3])
	assert.Equal(t, nextImage, n.pods["fleetpki-puppet-0"].Spec.InitContainers[0].Image)
}

func TestDeployChartWithAnImportedCAAndSalt(t *testing.T) {
	n := startKubernetesSite(t)
	need(t, "puppetserver")
	need(t, "salt")
	stock := newPuppetServer(t, "puppet.example.test")
	stock.configure(t, stock.path("ca"))
	puppetserverCA(t, stock.path("conf/puppet.conf"), "setup").ok(t)
	const withPassphrase = `export FLEETPKI_KEY_PASSPHRASE="$(cat passphrase)"; `
	writeFile(t, n.dir, "passphrase", "open sesame\n")
	install, _, _ := strings.Cut(chartScript(t, "helm install"), inAuthority+"store forget")
	n.shell(t, withPassphrase+"kubectl create secret generic passphrase --from-file passphrase\n"+strings.NewReplacer(
		`init --dir ca --store "$URL"`, `import puppet --dir ca --store "$URL" `+stock.path("ca"),
		"--wait", "--wait --set authority.passphraseSecret=passphrase").Replace(install)).ok(t)

	t.Log("No pod makes a CA, or a key that the others would lack.")
	n.crashing = "stray-fleetpki-authority-0"
	n.shell(t, "helm get values fleetpki -o yaml | helm install stray integrations/helm/fleetpki --values - "+
		"--set authority.replicas=1,authority.database.url=postgres://fleetpki@db.example.com/empty").ok(t)
	n.await(t, "the pod to fail", func() bool { return n.pods[n.crashing] != nil && n.pods[n.crashing].crashes > 0 })
	assert.Contains(t, n.pods[n.crashing].log(t), "there is no CA in")
	n.shell(t, "helm upgrade stray integrations/helm/fleetpki --reset-then-reuse-values --set authority.replicas=0").ok(t)
	assert.Contains(t, n.shell(t, inAuthority+"token create --role frontend --name fleetpki-salt --salt-master").stdout, "keys/ can be written")

	third, output := n.terminal(t, withDatabase+withPassphrase+"exec "+chartScript(t, "fleetpki serve"))
	n.await(t, "the admin's authority", func() bool { return strings.Contains(readFile(t, output), "is ready") })
	n.shell(t, chartScript(t, "kubectl replace")).ok(t)
	third.stop(t)
	n.shell(t, inAuthority+`store forget "$(hostname):$PWD/ca"`).ok(t)

	m := configureMaster(t, "salt", "0.0.0.0", 4506, settings{
		"user": nil, "root_dir": "/srv/fleetpki", "log_file": "/srv/fleetpki/log", "master_sign_pubkey": true, "master_use_pubkey_signature": true,
		"pki_dir": "/srv/fleetpki/pki", "cachedir": "/srv/fleetpki/cache", "sock_dir": "/srv/fleetpki/sock",
	})
	n.images["salt"] = hostImage(t, []string{"salt-master", "-c", "/config", "--user", "server"})
	writeFile(t, n.dir, "frontends.yaml", `frontends:
  salt:
    tokenSecret: salt-token
    settings: {listen: "off", salt-config: /config/master}
    service: {ports: [{name: publish, port: 4505}, {name: request, port: 4506}]}
    volumes: [{name: config, configMap: {name: salt}}]
    volumeMounts: &config [{name: config, mountPath: /config}]
    containers: [{name: master, image: salt, volumeMounts: *config, ports: [{containerPort: 4505}, {containerPort: 4506}]}]
  pool: {tokenSecret: pool-token, replicas: 2}
`)
	n.shell(t, inAuthority+`token create --role frontend --name 'fleetpki-pool-*' --alt-name fleetpki-pool --uses 10 |
		kubectl create secret generic pool-token --from-file token=/dev/stdin
		kubectl create configmap salt --from-file `+filepath.Join(m.dir, "master")+"\n"+helmUpgrade+"--values frontends.yaml").ok(t)
	n.replacePod(t, "fleetpki-pool-1", "kubectl delete pod fleetpki-pool-1")
	n.await(t, "the master's key to be signed", func() bool {
		return strings.Contains(n.shell(t, inAuthority+"master list --json").ok(t), `"signed":true`)
	})

	minion := configureSalt(t, "minion", "web1", settings{"master": n.addresses["fleetpki-salt"], "verify_master_pubkey_sign": true, "always_verify_signature": true})
	writeFile(t, minion.pki(), "master_sign.pub", n.shell(t, inAuthority+"master signing-key").ok(t))
	n.shell(t, inAuthority+"token create --role agent --name web1 >token; fleetpki bootstrap salt --server fleetpki-pool:8140 --name web1 --key-type rsa-2048 "+
		"--token-file token --pki-dir "+minion.pki()).ok(t)
	n.becomesHealthy(t)
	ping := "salt-call -c " + minion.dir + " test.ping"
	assert.Contains(t, n.shell(t, ping).ok(t), "True")
	n.shell(t, inAuthority+"revoke web1").ok(t)
	n.shell(t, ping).fails(t, "rejected")

	t.Log("An upgrade that keeps the format can replace one authority at a time.")
	n.replacePod(t, "fleetpki-authority-0", helmUpgrade+"--set authority.rollingUpgradeTo="+nextImage+",image="+nextImage)
	n.becomesHealthy(t)
}
