package proxy

import (
	"crypto/x509"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/link/peerid"
)

func TestAFrontendKnowsItsNameUnderAConstraintOnURIs(t *testing.T) {
	for _, text := range []string{"fleetpki://frontend/c1.example.org", "fleetpki://fleetpki.example.org/#frontend/c1.example.org"} {
		uri, err := url.Parse(text)
		require.NoError(t, err)
		assert.Equal(t, "c1.example.org", peerid.MemberName(&x509.Certificate{URIs: []*url.URL{uri}}))
	}
}
