//go:build unix

package authority_test

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/cli/bootstrap"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestEveryValidPinGivesAnAudienceThatTheAuthorityTakes(t *testing.T) {
	t.Parallel()
	lab, corp := fleettest.NewIssuer(t, "https://lab.example"), newCompany(t, "Example Corp Root")
	command, dir, hosts := lab.Command(nil), t.TempDir(), 0
	enrol := func(a *fleettest.Authority, pins ...peerid.Pin) {
		t.Helper()
		a.UsePolicy(fmt.Sprintf("{identities: {lab: {issuer: %q, jwks: %q}}, rules: [{name: all, identity: lab, names: ['*']}]}", lab.URL, lab.JWKS()))
		for _, pin := range pins {
			hosts++
			_, err := bootstrap.Salt(t.Context(), bootstrap.Options{
				Server: a.PuppetAddress, Root: pin, IdentityCommand: command, Name: fmt.Sprint("web", hosts), Dir: dir, KeyType: ca.RSA2048, Timeout: time.Minute, Notef: t.Logf,
			})
			require.NoError(t, err)
		}
	}

	imported := filepath.Join(t.TempDir(), "imported")
	fleettest.ImportChecked(t, fleettest.NewOldCA(t, fleettest.NewKey(t)).Options(imported))
	own := fleettest.ServeAuthority(t, imported)
	pin := adminToken(own, "unused").Root()
	enrol(own, pin)
	for _, step := range []pb.Step{pb.Step_STEP_PUBLISH, pb.Step_STEP_ACTIVATE, pb.Step_STEP_RETIRE} {
		rotate(t, own, step)
		own.Stop()
		own.Start()
		enrol(own, pin)
	}

	guest := corp.startFleet()
	first := adminToken(guest, "unused").Root()
	enrol(guest, first)
	corp.activateNewCA(guest)
	pins := []peerid.Pin{first}
	for _, cert := range chainIn(t, guest.Dir) {
		if later := peerid.PinOf(corp.root.Certificate(), cert); !ca.IsRoot(cert) && later != first {
			pins = append(pins, later)
		}
	}
	require.Len(t, pins, 2)
	enrol(guest, pins...)
	rotate(t, guest, pb.Step_STEP_RETIRE)
	enrol(guest, pins...)
}
