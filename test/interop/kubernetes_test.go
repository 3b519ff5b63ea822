//go:build interop && linux

package interop

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// cluster is a Kubernetes API server, which issues JWTs for its service accounts.
type cluster struct {
	url, dir string
	// curl is the command that calls it as its admin.
	curl string
}

func startCluster(t *testing.T) *cluster {
	t.Helper()
	if !isolated() {
		skipLoudly(t, "kube-apiserver is run only where it can reach no other machine")
	}
	dir, port, secret := t.TempDir(), freePort(t), rand.Text()
	c := &cluster{url: "https://" + loopback(port), dir: dir}
	store, peers := "http://"+loopback(freePort(t)), "http://"+loopback(freePort(t))
	etcd := startDaemon(t, "etcd", "etcd", "--data-dir", filepath.Join(dir, "etcd"), "--listen-client-urls", store, "--advertise-client-urls", store,
		"--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers, "--initial-cluster", "default="+peers)
	key := filepath.Join(dir, "accounts.key")
	run(t, "openssl", "genrsa", "-out", key, "2048").ok(t)
	api := startDaemon(t, "kube-apiserver", "kube-apiserver", "--etcd-servers", store, "--cert-dir", dir,
		"--bind-address", "127.0.0.1", "--advertise-address", "127.0.0.1", "--secure-port", fmt.Sprint(port),
		"--endpoint-reconciler-type", "none", "--service-cluster-ip-range", "192.0.2.0/24", "--authorization-mode", "RBAC",
		"--token-auth-file", writeFile(t, dir, "users", secret+",admin,admin,system:masters\n"),
		"--service-account-key-file", key, "--service-account-signing-key-file", key,
		"--service-account-issuer", c.url, "--service-account-jwks-uri", c.url+"/openid/v1/jwks")
	headers := writeFile(t, dir, "headers", "Content-Type: application/json\nAuthorization: Bearer "+secret+"\n")
	c.curl = fmt.Sprintf("curl -sS --fail-with-body --cacert %s -H @%s", c.certificateFile(), headers)
	waitFor(t, "the API server", func() bool { return run(t, "sh", "-c", "sleep 0.2; "+c.curl+" "+c.url+"/readyz").code == 0 }, etcd, api)

	// By default only service accounts may read the issuer's keys.
	c.create(t, "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", `{"metadata": {"name": "discovery"},
		"roleRef": {"kind": "ClusterRole", "name": "system:service-account-issuer-discovery"}, "subjects": [{"kind": "Group", "name": "system:unauthenticated"}]}`)
	waitFor(t, "the keys to be public", func() bool {
		return run(t, "curl", "-f", "--cacert", c.certificateFile(), c.url+"/openid/v1/jwks").code == 0
	}, api)
	return c
}

func (c *cluster) certificateFile() string { return filepath.Join(c.dir, "apiserver.crt") }

func (c *cluster) create(t *testing.T, path, object string) {
	t.Helper()
	run(t, "sh", "-c", fmt.Sprintf("%s -d '%s' %s%s", c.curl, object, c.url, path)).ok(t)
}

// newAccount makes a namespace with one service account, and returns the command that prints a JWT of that.
func (c *cluster) newAccount(t *testing.T, namespace, name string) string {
	t.Helper()
	accounts := "/api/v1/namespaces/" + namespace + "/serviceaccounts"
	c.create(t, "/api/v1/namespaces", fmt.Sprintf(`{"metadata": {"name": %q}}`, namespace))
	c.create(t, accounts, fmt.Sprintf(`{"metadata": {"name": %q}}`, name))
	return fmt.Sprintf(`jq -n '{spec: {audiences: [env.FLEETPKI_AUDIENCE]}}' | %s -d @- %s%s/%s/token | jq -r .status.token`, c.curl, c.url, accounts, name)
}

func TestKubernetesVouchesForAnAgentAndAMinion(t *testing.T) {
	t.Parallel()
	for _, product := range []string{"kubernetes", "puppet", "puppetserver", "salt"} {
		need(t, product)
	}
	const name = "web1.example.test"
	k, f := startCluster(t), startFleet(t, "--key-type", "ec-p256")
	own, foreign := k.newAccount(t, "web", "web1"), k.newAccount(t, "lab", "web1")
	f.cli(t, "policy", "set", writeFile(t, t.TempDir(), "policy.yaml", fmt.Sprintf(`identities:
  cluster: {issuer: %q, ca: %q}
rules:
  - name: web
    identity: cluster
    claims: {kubernetes.io: {namespace: web, serviceaccount: {name: "${account}"}}}
    names: ["${account}.example.test"]
    extensions: {pp_role: web}
protected_extensions: [pp_role]
`, k.url, readFile(t, k.certificateFile())))).ok(t)
	var pins struct {
		Root string `json:"root_fingerprint"`
	}
	require.NoError(t, json.Unmarshal([]byte(f.cli(t, "ca", "fingerprint", "--json").ok(t)), &pins))

	compiler, m := newPuppetServer(t, "c1.example.test"), startMaster(t, "master-a", nil)
	s := site{m, f.addFrontendBeside(t, compiler, append(m.frontendFlags(), "--puppet-upstream", "http://"+loopback(compiler.port))...)}
	compiler.startAsCompiler(t, true)
	bootstrap := func(kind, name, command string, flags ...string) result {
		return fleetpki(t, t.TempDir(), append([]string{
			"bootstrap", kind, "--server", fmt.Sprint("localhost:", s.frontend.port), "--name", name, "--key-type", "rsa-2048",
			"--fingerprint", pins.Root, "--identity-command", command,
		}, flags...)...)
	}

	a := newAgent(t, name, s.frontend.port).withRole(t, "database")
	bootstrap("puppet", name, own, "--ssldir", a.ssl("")).ok(t)
	a.appliesCatalog(t, "web")

	minion := configureSalt(t, "minion", name, m.minionSettings())
	bootstrap("salt", name, own, "--pki-dir", minion.pki()).ok(t)
	f.awaitEnforced(t, s.frontend)
	minion.start(t)
	s.awaitAnswer(t, minion)
	assert.Equal(t, 2, strings.Count(f.cli(t, "audit", name).ok(t), "by the rule web"))

	for command, why := range map[string]string{own: `not the name "web2.example.test"`, foreign: `kubernetes.io.namespace is ["lab"]`} {
		waitFor(t, "explain to say: "+why, func() bool {
			r := bootstrap("puppet", "web2.example.test", command, "--ssldir", filepath.Join(k.dir, "ssl"), "--timeout", "5s")
			require.NotZero(t, r.code, r)
			return strings.Contains(f.cli(t, "policy", "explain", "web2.example.test").stdout, why)
		})
	}
}
