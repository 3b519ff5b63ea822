//go:build interop && linux

package interop

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/manualtest"
)

// HAProxy dials from this address, and the tests from 127.0.0.1.
const balancerAddress = "127.0.0.9"

// balance starts HAProxy with the manual's lines, and returns its port once its health check has passed.
func balance(t *testing.T, target, header string, checksHTTP bool) int {
	t.Helper()
	page, err := manualtest.Read("../../docs/haproxy.md")
	require.NoError(t, err)
	block := page.Blocks[slices.IndexFunc(page.Blocks, func(b manualtest.Block) bool { return b.Language == "haproxy" })]
	lines := slices.DeleteFunc(block.Lines, func(line string) bool {
		return strings.HasPrefix(line, "server ") || !checksHTTP && strings.Contains(line, "httpchk")
	})
	port := freePort(t)
	config := strings.NewReplacer(":8140", loopback(port), "send-proxy-v2", header).Replace(strings.Join(lines, "\n"))
	config = fmt.Sprintf("global\nnbthread 1\nmaxconn 100\n%s\noption log-health-checks\nserver only %s source %s\n", config, target, balancerAddress)
	d := startDaemon(t, "haproxy", "haproxy", "-db", "-f", writeFile(t, t.TempDir(), "haproxy.cfg", config))
	// HAProxy gives a check two seconds, which a busy machine may miss.
	passed := regexp.MustCompile(`succeeded.*status: \S+ UP`)
	waitFor(t, "a health check to pass", func() bool { return passed.MatchString(readFile(t, fmt.Sprintf("/proc/%d/fd/2", d.pid))) }, d)
	return port
}

// enrolsFrom sends a request for name from an address, and returns the status of the reply.
func enrolsFrom(t *testing.T, address string, port int, name string) int {
	t.Helper()
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(address)}}
	client := http.Client{Timeout: patience, Transport: &http.Transport{
		DisableKeepAlives: true,
		TLSClientConfig:   &tls.Config{InsecureSkipVerify: true},
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return dialer.DialContext(ctx, network, loopback(port))
		},
	}}
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPut, "https://localhost"+requestPath+name, strings.NewReader(newRequest(t, name)))
	require.NoError(t, err)
	response, err := client.Do(request)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	return response.StatusCode
}

func TestAddressesAreTrueBehindHAProxy(t *testing.T) {
	t.Parallel()
	need(t, "haproxy")
	for header, source := range map[string]string{"send-proxy": "127.0.0.21", "send-proxy-v2": "127.0.0.21", "": "behind-" + balancerAddress} {
		t.Run(header, func(t *testing.T) {
			t.Parallel()
			listed := []string{"--proxy-protocol-from", "192.0.2.0/24", "--proxy-protocol-from", balancerAddress}
			f := startFleet(t, append(listed, "--key-type", "ec-p256", "--request-rate", "3")...)
			f.grpc = loopback(balance(t, f.grpc, header, false))
			frontend := f.addFrontend(t, "c1.example.test", listed...)
			direct, forwarded := balance(t, loopback(f.authority.port), header, true), balance(t, loopback(frontend.port), header, true)
			for name, port := range map[string]int{"web1": direct, "web2": forwarded} {
				require.Equal(t, http.StatusOK, enrolsFrom(t, "127.0.0.21", port, name))
				assert.Contains(t, f.cli(t, "audit", name).ok(t), "from "+source)
			}
			if header == "" {
				return
			}
			assert.Regexp(t, `"source": ?"127\.0\.0\.1"`, f.cli(t, "status", "--json").stdout, "the frontend's own address")
			waitFor(t, "the source's limit", func() bool { return enrolsFrom(t, "127.0.0.21", forwarded, "web3") == http.StatusTooManyRequests })
			assert.Equal(t, http.StatusOK, enrolsFrom(t, "127.0.0.22", forwarded, "web4"))
		})
	}
}

func TestCommandsWorkBesideABalancer(t *testing.T) {
	t.Parallel()
	f := startFleet(t, "--key-type", "ec-p256", "--proxy-protocol-from", "127.0.0.1")
	f.enrol(t, f.authority, "web1")
	assert.Contains(t, f.cli(t, "show", "web1").ok(t), "behind-127.0.0.1")
	fleetpki(t, t.TempDir(), "serve", "--proxy-protocol-from", "10.0.0.5/8").fails(t, "10.0.0.0/8")
}
