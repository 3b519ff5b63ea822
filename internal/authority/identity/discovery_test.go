package identity

import (
	"net"
	"net/http"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Only the guards are called here. Nothing is resolved or dialled.
func TestTheGuardsRefuseMetadataAddresses(t *testing.T) {
	t.Parallel()
	d, err := newDiscovery(Issuer{URL: "https://lab.example"})
	require.NoError(t, err)
	redirect := func(scheme, host string) error {
		return d.client.CheckRedirect(&http.Request{URL: &url.URL{Scheme: scheme, Host: net.JoinHostPort(host, "443")}}, nil)
	}
	for _, host := range []string{
		"169.254.169.254", "169.254.170.2", "::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "fe80::1%eth0",
		"fd00:ec2::254", "FD00:EC2:0::254", "fd20:ce::254", "100.100.100.200", "168.63.129.16", "0.0.0.0", "224.0.0.1",
	} {
		require.ErrorIs(t, guardDial("tcp", net.JoinHostPort(host, "443"), nil), errMetadata, host)
		require.ErrorIs(t, redirect("https", host), errMetadata, host)
	}
	for _, host := range []string{"192.0.2.1", "10.0.0.1", "127.0.0.1", "::1", "2001:db8::1", "fd12::1"} {
		require.NoError(t, guardDial("tcp", net.JoinHostPort(host, "443"), nil), host)
		require.NoError(t, redirect("https", host), host)
		assert.ErrorIs(t, redirect("http", host), errNotHTTPS, host)
	}
}
