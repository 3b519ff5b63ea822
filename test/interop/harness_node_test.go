//go:build interop && linux && amd64

package interop

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	inNamespace = "/api/v1/namespaces/default/"
	// databaseHost is db.example.com, for the pods and for the admin.
	databaseHost = "127.0.1.1"
)

// node stands in for a kubelet, kube-proxy and the cluster's DNS, under a real API server and real controllers.
// It acts only while a test waits in shell or await.
type node struct {
	dir, url, token string
	client          *http.Client
	home            *network
	images          map[string]containerImage
	pods            map[string]*pod
	// addresses has that of each Service.
	addresses map[string]string
	// backends maps a Service's address and port to the networks of its ready pods.
	backends sync.Map
	// crashing names the pod, if any, whose containers are expected to end.
	crashing string
}

// startNode returns a node whose namespace admits only pods that meet Kubernetes' restricted standard.
func startNode(t *testing.T, images map[string]containerImage) *node {
	t.Helper()
	k, roots := startCluster(t), x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(readFile(t, k.certificateFile())))
	home, err := currentNetwork()
	require.NoError(t, err)
	n := &node{
		dir: publicDir(t), url: k.url, home: home, images: images, pods: map[string]*pod{}, addresses: map[string]string{},
		client: &http.Client{Timeout: patience, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}},
	}
	n.token, _, _ = strings.Cut(readFile(t, filepath.Join(k.dir, "users")), ",")
	kubeconfig := writeFile(t, n.dir, "kubeconfig", fmt.Sprintf(`{apiVersion: v1, kind: Config, current-context: test,
  clusters: [{name: test, cluster: {server: %q, certificate-authority: %q}}], users: [{name: test, user: {token: %q}}],
  contexts: [{name: test, context: {cluster: test, user: test}}]}`, k.url, k.certificateFile(), n.token))
	startDaemon(t, "kube-controller-manager", "kube-controller-manager", "--kubeconfig", kubeconfig,
		"--controllers", "statefulset,serviceaccount,disruption", "--leader-elect=false", "--secure-port", "0")

	kubectl, err := exec.LookPath("kubectl")
	require.NoError(t, err)
	require.NoError(t, os.Chmod(writeFile(t, n.dir, "bin/kubectl", fmt.Sprintf(`#!/bin/sh
[ "$1" = exec ] || exec %q "$@"
pod=$2 && shift 3 && exec %s exec "$pod.fleetpki" "$@"
`, kubectl, n.runc())), 0o700))
	require.NoError(t, os.Symlink(filepath.Join(images[firstImage].root, "usr/bin/fleetpki"), filepath.Join(n.dir, "bin/fleetpki")))
	require.NoError(t, os.Chmod(writeFile(t, n.dir, "hosts", "127.0.0.1 localhost\n"+databaseHost+" db.example.com\n"), 0o644))
	n.shell(t, "kubectl label namespace default pod-security.kubernetes.io/enforce=restricted").ok(t)
	return n
}

func (n *node) runc() string {
	return "runc --root " + filepath.Join(n.dir, "runc")
}

func (n *node) hostsFile() string { return filepath.Join(n.dir, "hosts") }

// terminal starts a script on the admin's machine, which knows the cluster and its names. It returns the file of its output.
func (n *node) terminal(t *testing.T, script string) (*daemon, string) {
	t.Helper()
	output := writeFile(t, t.TempDir(), "output", "")
	prelude := fmt.Sprintf("exec >%s 2>&1; cd %s; mount --bind hosts /etc/hosts; export HOME=$PWD KUBECONFIG=$PWD/kubeconfig PATH=$PWD/bin:$PATH\n", output, n.dir)
	return startDaemon(t, script, "unshare", "--mount", "bash", "-eo", "pipefail", "-c", prelude+script), output
}

// shell runs a script there to its end.
func (n *node) shell(t *testing.T, script string) result {
	t.Helper()
	d, output := n.terminal(t, script)
	n.await(t, script, (&container{daemon: d}).hasEnded)
	r := result{command: script, stdout: readFile(t, output)}
	if exit, ok := errors.AsType[*exec.ExitError](d.err); ok {
		r.code = exit.ExitCode()
	}
	return r
}

// await tends the pods until done.
func (n *node) await(t *testing.T, what string, done func() bool) {
	t.Helper()
	waitFor(t, what, func() bool {
		time.Sleep(500 * time.Millisecond)
		n.tendPods(t)
		n.tendServices(t)
		return done()
	})
}

func (n *node) tendPods(t *testing.T) {
	t.Helper()
	for _, object := range callAPI[struct{ Items []podObject }](t, n, http.MethodGet, "pods", "").Items {
		name := object.Metadata.Name
		p, path := n.pods[name], "pods/"+name
		if p == nil {
			p = n.admit(t, object)
		}
		if object.Metadata.DeletionTimestamp != "" {
			if p.ready = false; p.windDown(t) {
				callAPI[struct{}](t, n, http.MethodDelete, path+"?gracePeriodSeconds=0", "")
				delete(n.pods, name)
			}
			continue
		}
		if ready := p.advance(t); ready != p.ready {
			p.ready = ready
			callAPI[struct{}](t, n, http.MethodPatch, path+"/status",
				fmt.Sprintf(`{"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": %q, "lastTransitionTime": %q}]}}`,
					map[bool]string{true: "True", false: "False"}[ready], time.Now().UTC().Format(time.RFC3339)))
		}
		require.True(t, p.crashes == 0 || name == n.crashing, "a container of %s has ended", name)
	}
}

func (n *node) admit(t *testing.T, object podObject) *pod {
	t.Helper()
	name := object.Metadata.Name
	// A pod that has no node would be deleted without waiting for its containers.
	callAPI[struct{}](t, n, http.MethodPost, "pods/"+name+"/binding", fmt.Sprintf(`{"metadata": {"name": %q}, "target": {"name": "node"}}`, name))
	p := &pod{
		podObject: object, node: n, dir: filepath.Join(n.dir, "pods", object.Metadata.UID), network: n.home.newNetwork(t),
		running: map[string]*container{}, shown: map[string]string{},
	}
	writeFile(t, p.dir, "log", "")
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("log of the pod %s:\n%s", name, p.log(t))
		}
	})
	p.network.relay(t, databaseHost+":5432", func() (net.Conn, error) { return net.Dial("tcp", databaseHost+":5432") })
	n.pods[name] = p
	n.tendServices(t)
	return p
}

func (n *node) tendServices(t *testing.T) {
	t.Helper()
	for _, service := range callAPI[struct {
		Items []struct {
			Metadata objectMeta
			Spec     struct {
				ClusterIP string
				Selector  map[string]string
				Ports     []struct{ Port, TargetPort int }
			}
		}
	}](t, n, http.MethodGet, "services", "").Items {
		name := service.Metadata.Name
		if service.Spec.ClusterIP == "None" || service.Spec.Selector == nil {
			continue
		}
		if n.addresses[name] == "" {
			n.addresses[name] = fmt.Sprint("127.0.2.", len(n.addresses)+1)
			writeFile(t, n.dir, "hosts", readFile(t, n.hostsFile())+n.addresses[name]+" "+name+"\n")
		}
		for _, port := range service.Spec.Ports {
			address := fmt.Sprint(n.addresses[name], ":", port.Port)
			dial := func() (net.Conn, error) {
				stored, _ := n.backends.Load(address)
				if ready, _ := stored.([]*network); len(ready) > 0 {
					return ready[rand.N(len(ready))].dial(fmt.Sprint(podAddress, ":", port.TargetPort))
				}
				return nil, net.ErrClosed
			}
			n.home.relay(t, address, dial)
			var ready []*network
			for _, p := range n.pods {
				if p.ready && p.hasLabels(service.Spec.Selector) {
					ready = append(ready, p.network)
				}
				if !p.listensAt(port.Port) {
					p.network.relay(t, address, dial)
				}
			}
			n.backends.Store(address, ready)
		}
	}
}

func (p *pod) hasLabels(selector map[string]string) bool {
	for key, value := range selector {
		if p.Metadata.Labels[key] != value {
			return false
		}
	}
	return true
}

func (p *pod) listensAt(port int) bool {
	return slices.ContainsFunc(p.containers(), func(c containerSpec) bool { return slices.Contains(c.Ports, struct{ ContainerPort int }{port}) })
}

// files returns those of a Secret or a ConfigMap, and its version, which is empty if there is none.
func (n *node) files(t *testing.T, secret bool, name string) (files map[string]string, version string) {
	t.Helper()
	type object[Data any] struct {
		Metadata objectMeta
		Data     map[string]Data
	}
	if !secret {
		found := callAPI[object[string]](t, n, http.MethodGet, "configmaps/"+name, "")
		return found.Data, found.Metadata.ResourceVersion
	}
	found, files := callAPI[object[[]byte]](t, n, http.MethodGet, "secrets/"+name, ""), map[string]string{}
	for key, data := range found.Data {
		files[key] = string(data)
	}
	return files, found.Metadata.ResourceVersion
}

// callAPI returns nothing for an object that is not there.
func callAPI[Reply any](t *testing.T, n *node, method, path, body string) (reply Reply) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, n.url+inNamespace+path, strings.NewReader(body))
	require.NoError(t, err)
	request.Header.Set("Authorization", "Bearer "+n.token)
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := n.client.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	if response.StatusCode != http.StatusNotFound {
		require.Less(t, response.StatusCode, http.StatusMultipleChoices, "%s %s", method, path)
		require.NoError(t, json.NewDecoder(response.Body).Decode(&reply))
	}
	return reply
}
