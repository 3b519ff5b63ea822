package puppetfront

import (
	"net/http"
	"net/url"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
)

// claimPrefixes begin the headers by which a client could say who or where it is.
var claimPrefixes = []string{"x-client-", "x-ssl-", "ssl-client-", "x-forwarded", "forwarded", "x-real-ip"}

// dropClaims reads underscores as hyphens, as servers in the CGI tradition do.
func dropClaims(header http.Header) {
	for name := range header {
		plain := strings.ReplaceAll(strings.ToLower(name), "_", "-")
		if slices.ContainsFunc(claimPrefixes, func(prefix string) bool { return strings.HasPrefix(plain, prefix) }) {
			delete(header, name)
		}
	}
}

// vouch tells the compiler who the client is.
func vouch(header http.Header, peer state.Peer) {
	if !isAgent(peer) {
		header.Set("X-Client-Verify", "NONE")
		return
	}
	header.Set("X-Client-Verify", "SUCCESS")
	header.Set("X-Client-DN", peer.Certificate.Subject.String())
	// Puppet Server refuses the "+" that QueryEscape writes for a space.
	header.Set("X-Client-Cert", url.PathEscape(string(ca.EncodeCertificates(peer.Certificate))))
}

// isAgent keeps admins and frontends from passing for the host of the same name.
func isAgent(peer state.Peer) bool {
	switch {
	case peer.Certificate == nil:
		return false
	case peer.Issuance != nil:
		return peer.Issuance.GetGrant().GetRole() == pb.Role_ROLE_AGENT
	default:
		// The record of a new admin may not have reached the replica yet.
		return !slices.ContainsFunc(peer.Certificate.URIs, peerid.Reserved)
	}
}
