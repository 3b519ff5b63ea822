package proxy_test

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestARequestUnderWayOutlastsAStop(t *testing.T) {
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	submitAcross := func(stop func(), address, name string) {
		conn, err := tls.Dial("tcp", address, a.TLS())
		require.NoError(t, err)
		defer conn.Close()
		replies := bufio.NewReader(conn)
		send := func(text string) int {
			_, err := conn.Write([]byte(text))
			require.NoError(t, err)
			reply, err := http.ReadResponse(replies, nil)
			require.NoError(t, err)
			require.NoError(t, reply.Body.Close())
			return reply.StatusCode
		}
		csr := fleettest.CSR(t, name, fleettest.NewKey(t))
		require.Equal(t, http.StatusContinue, send(fmt.Sprintf(
			"PUT /puppet-ca/v1/certificate_request/%s HTTP/1.1\r\nHost: ca\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n", name, len(csr))))

		stopped := make(chan struct{})
		go func() {
			defer close(stopped)
			stop()
		}()
		eventually(t, "the port to close", func() bool {
			probe, err := net.Dial("tcp", address)
			if err == nil {
				_ = probe.Close()
			}
			return err != nil
		})
		assert.Equal(t, http.StatusOK, send(string(csr)))
		<-stopped
	}
	submitAcross(f.stop, f.address, "web1")
	submitAcross(a.Stop, a.PuppetAddress, "web2")

	a.Start()
	for _, name := range []string{"web1", "web2"} {
		assert.Equal(t, http.StatusOK, a.Puppet().Get("certificate_request/"+name).Status)
	}
}
