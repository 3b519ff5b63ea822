package authority_test

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

func machines(targets ...*pb.Target) *pb.Selection {
	return &pb.Selection{Targets: targets, WholeMachine: true}
}

// withdraw runs "VERB NAME [KIND]" on a machine, and returns a line for each outcome and remainder.
func withdraw(t *testing.T, admin pb.AdminServiceClient, command string) []string {
	t.Helper()
	words := append(strings.Fields(command), "")
	selection := machines(&pb.Target{Name: words[1], Kind: pb.Kind(pb.Kind_value["KIND_"+strings.ToUpper(words[2])])})
	if words[0] == "clean" {
		return lines(outcomes(t)(admin.Clean(t.Context(), &pb.CleanRequest{Selection: selection})))
	}
	return lines(outcomes(t)(admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: selection})))
}

func lines(all []*pb.Outcome) []string {
	var decided, remains []string
	words := func(words ...string) string { return strings.Join(strings.Fields(strings.Join(words, " ")), " ") }
	for _, o := range all {
		decided = append(decided, words(display.Word(o.GetResult()), display.Word(o.GetKind()), o.GetName()))
		for _, r := range o.GetRemains() {
			line := words("remains by", display.Word(r.GetRelation())+":", display.Word(r.GetState()), display.Word(r.GetKind()), r.GetName())
			if r.GetForbidden() {
				line += " (forbidden)"
			}
			remains = append(remains, line)
		}
	}
	return append(decided, remains...)
}

func importKey(t *testing.T, a *fleettest.Authority, id, text string, state pb.State) {
	t.Helper()
	_, err := a.Admin.ImportMinions(t.Context(), &pb.ImportMinionsRequest{Minions: []*pb.Minion{{Id: id, Keys: []*pb.SaltKey{{Text: text, State: state}}}}})
	require.NoError(t, err)
}

// populate adds each "WHAT NAME" to an authority, with a key of its own.
func populate(t *testing.T, a *fleettest.Authority, things ...string) {
	t.Helper()
	for n, thing := range things {
		switch what, name, _ := strings.Cut(thing, " "); what {
		case "signed":
			a.Enrol(name)
		case "requested":
			submit(t, a, name)
		case "frontend":
			frontend(a, name)
		case "revoked-key":
			importKey(t, a, name, fleettest.SaltKey(t, n), pb.State_STATE_ACCEPTED)
			withdraw(t, a.Admin, "revoke "+name+" salt")
		default:
			importKey(t, a, name, fleettest.SaltKey(t, n), pb.State(pb.State_value["STATE_"+strings.ToUpper(what)]))
		}
	}
}

func limitedTo(a *fleettest.Authority, patterns ...string) pb.AdminServiceClient {
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "team", Patterns: patterns})
	return pb.NewAdminServiceClient(conn)
}

func TestOneNameOneMachine(t *testing.T) {
	type step struct {
		command string
		want    []string
	}
	tests := []struct {
		name     string
		fleet    []string
		patterns []string
		steps    []step
	}{
		{name: "a Windows host by its certname", fleet: []string{"signed win1", "accepted WIN1", "accepted WIN10"}, steps: []step{
			{"revoke win1", []string{"changed puppet win1", "changed salt WIN1"}},
			{"revoke win1", []string{"unchanged puppet win1", "unchanged salt WIN1"}},
			{"clean win1", []string{"changed puppet win1", "changed salt WIN1"}},
		}},
		{name: "by its Salt id", fleet: []string{"signed win1", "accepted WIN1"}, steps: []step{
			{"revoke WIN1", []string{"changed salt WIN1", "changed puppet win1"}},
			{"clean WIN1", []string{"changed salt WIN1", "changed puppet win1"}},
		}},
		{name: "by a third spelling", fleet: []string{"signed win1", "accepted WIN1"}, steps: []step{
			{"clean Win1", []string{"not_found Win1", "remains by name: signed puppet win1", "remains by name: accepted salt WIN1"}},
			{"revoke Win1", []string{"changed puppet win1", "changed salt WIN1"}},
		}},
		{name: "offered keys shadow nothing", fleet: []string{"signed win1", "accepted WIN1", "pending win1", "rejected Win1"}, steps: []step{
			{"revoke win1", []string{"changed puppet win1", "changed salt WIN1"}},
		}},
		{name: "a waiting key is cleaned alone", fleet: []string{"signed web1", "pending WEB1", "requested db1", "accepted DB1"}, steps: []step{
			{"clean WEB1", []string{"changed salt WEB1", "remains by name: signed puppet web1"}},
			{"clean WEB1", []string{"not_found WEB1", "remains by name: signed puppet web1"}},
			{"clean db1", []string{"changed puppet db1", "remains by name: accepted salt DB1"}},
		}},
		{name: "a guess between two ids", fleet: []string{"signed win1", "accepted WIN1", "accepted Win1"}, steps: []step{
			{"revoke win1", []string{"changed puppet win1", "refused salt win1", "remains by name: accepted salt WIN1", "remains by name: accepted salt Win1"}},
			{"revoke WIN1 salt", []string{"changed salt WIN1", "remains by name: accepted salt Win1"}},
			{"revoke win1", []string{"unchanged puppet win1", "refused salt win1", "remains by name: accepted salt Win1"}},
		}},
		{name: "a repeat spares the other machine", fleet: []string{"signed win1", "accepted win1", "accepted WIN1"}, steps: []step{
			{"revoke WIN1", []string{"changed salt WIN1", "remains by name: signed puppet win1", "remains by name: accepted salt win1"}},
			{"revoke WIN1", []string{"unchanged salt WIN1", "remains by name: signed puppet win1", "remains by name: accepted salt win1"}},
		}},
		{name: "rebuilt under another spelling", fleet: []string{"signed win1", "revoked-key Win1", "accepted WIN1"}, steps: []step{
			{"revoke win1", []string{"changed puppet win1", "changed salt WIN1"}},
		}},
		{name: "one kind", fleet: []string{"signed win1", "accepted WIN1"}, steps: []step{
			{"revoke win1 puppet", []string{"changed puppet win1", "remains by name: accepted salt WIN1"}},
		}},
		{name: "an id outside the admin's patterns", fleet: []string{"signed win1", "accepted WIN1"}, patterns: []string{"win*"}, steps: []step{
			{"revoke WIN1", []string{"forbidden WIN1"}},
			{"revoke win1", []string{"changed puppet win1", "remains by name: accepted salt (forbidden)"}},
		}},
		{name: "a compiler", fleet: []string{"signed c1", "accepted c1", "frontend c1"}, steps: []step{
			{"revoke c1", []string{"changed puppet c1", "changed salt c1", "changed frontend c1"}},
			{"revoke c1", []string{"unchanged puppet c1", "unchanged salt c1", "unchanged frontend c1"}},
		}},
		{name: "a frontend with no compiler", fleet: []string{"frontend c1"}, steps: []step{
			{"revoke c1", []string{"changed frontend c1"}},
		}},
		{name: "a frontend by its kind", fleet: []string{"signed c1", "accepted c1", "frontend c1"}, steps: []step{
			{"revoke c1 frontend", []string{"changed frontend c1", "changed puppet c1", "remains by name: accepted salt c1"}},
		}},
		{name: "what does not reach a frontend", fleet: []string{"signed c1", "accepted C1", "frontend c1"}, steps: []step{
			{"revoke C1 salt", []string{"changed salt C1", "remains by name: signed puppet c1", "remains by frontend: signed frontend c1"}},
			{"revoke c1 puppet", []string{"changed puppet c1", "remains by frontend: signed frontend c1"}},
			{"revoke C1", []string{"unchanged salt C1", "unchanged puppet c1", "remains by frontend: signed frontend c1"}},
			{"clean c1", []string{"changed puppet c1", "changed salt C1", "remains by frontend: signed frontend c1"}},
		}},
		{name: "nor does a limited admin", fleet: []string{"signed c1", "frontend c1"}, patterns: []string{"*"}, steps: []step{
			{"revoke c1 frontend", []string{"forbidden frontend c1"}},
			{"revoke c1", []string{"changed puppet c1", "remains by frontend: signed frontend c1 (forbidden)"}},
		}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			a := fleettest.StartAuthority(t)
			populate(t, a, tt.fleet...)
			admin := a.Admin
			if tt.patterns != nil {
				admin = limitedTo(a, tt.patterns...)
			}
			for _, step := range tt.steps {
				require.Equal(t, step.want, withdraw(t, admin, step.command), step.command)
			}
		})
	}
}

func TestOnlyAWholeMachineReachesFurther(t *testing.T) {
	a := fleettest.StartAuthority(t)
	populate(t, a, "signed c1", "signed c2", "signed c3", "accepted C1", "accepted C2", "accepted C3", "frontend c1", "frontend c2", "frontend c3")

	assert.Equal(t, []string{"changed puppet c1"}, lines(outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("c1")}))))
	pinned := machines(&pb.Target{Name: "c2", Fingerprint: ca.Fingerprint(a.Puppet().Certificate("c2").Raw)})
	assert.Equal(t, []string{"changed puppet c2", "remains by name: accepted salt C2", "remains by frontend: signed frontend c2"},
		lines(outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: pinned}))))
	_, dir := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "ops"})
	reply := a.Puppet(fleettest.Credentials(t, dir, pb.Role_ROLE_ADMIN)).Do(http.MethodDelete, "/puppet-ca/v1/certificate_status/c3", nil)
	require.Equal(t, http.StatusNoContent, reply.Status, reply.Body)

	assert.Equal(t, []string{"c1 SIGNED", "c2 SIGNED", "c3 SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{Kind: pb.Kind_KIND_FRONTEND})))
	assert.Equal(t, []string{"C1 ACCEPTED", "C2 ACCEPTED", "C3 ACCEPTED"}, rows(list(t, a.Admin, &pb.ListRequest{Kind: pb.Kind_KIND_SALT})))
}

func TestFrontendWithTheHostAsAnAltNameRemains(t *testing.T) {
	a := fleettest.StartAuthority(t)
	a.Enrol("c1")
	a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1", AltNames: []string{"C1"}})
	assert.Equal(t, []string{"changed puppet c1", "remains by frontend: signed frontend fe1"}, withdraw(t, a.Admin, "revoke c1"))
	assert.Equal(t, []string{"unchanged puppet c1", "remains by frontend: signed frontend (forbidden)"}, withdraw(t, limitedTo(a, "c*"), "revoke c1"))
}

func TestASignedMasterKeyOutlastsItsFrontend(t *testing.T) {
	a := fleettest.StartAuthority(t)
	for name, signed := range map[string]bool{"m1": true, "m2": false} {
		conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: name, SaltMaster: signed})
		_, err := pb.NewFrontendServiceClient(conn).RegisterMaster(t.Context(), &pb.RegisterMasterRequest{PublicKey: []byte(fleettest.SaltKey(t, 1))})
		require.NoError(t, err)
		all := outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: machines(&pb.Target{Name: name})}))
		assert.Equal(t, signed, strings.Contains(all[0].GetMessage(), "rotate-signing-key"), name)
		assert.Contains(t, all[0].GetMessage(), "stop that master", name)
	}
}

func TestClonesAreNamed(t *testing.T) {
	for store, start := range map[string]func(*testing.T) *fleettest.Authority{
		"file": func(t *testing.T) *fleettest.Authority { return fleettest.StartAuthority(t) },
		"postgres": func(t *testing.T) *fleettest.Authority {
			return fleettest.StartAuthorityOn(t, pgtest.Start(t).NewDatabase())
		},
	} {
		t.Run(store, func(t *testing.T) {
			a := start(t)
			baked, err := ca.RSA2048.Generate()
			require.NoError(t, err)
			der, err := x509.MarshalPKIXPublicKey(baked.Public())
			require.NoError(t, err)
			text := string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der}))
			for _, name := range []string{"web1", "web2", "web3", "web4", "db1", "db2"} {
				require.Equal(t, http.StatusOK, a.Puppet().Submit(name, fleettest.CSR(t, name, baked)).Status)
			}
			outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("web1", "web2", "web3", "db1", "db2")}))
			importKey(t, a, "web5", strings.ReplaceAll(text, "\n", "\r\n"), pb.State_STATE_ACCEPTED)
			importKey(t, a, "web6", text, pb.State_STATE_PENDING)
			importKey(t, a, "web7", text, pb.State_STATE_REJECTED)
			populate(t, a, "signed web8", "accepted WEB8")
			withdraw(t, a.Admin, "revoke web3")

			assert.Equal(t, []string{"changed puppet web8", "changed salt WEB8"}, withdraw(t, a.Admin, "revoke web8"))
			assert.Equal(t, []string{"unchanged salt web7"}, withdraw(t, a.Admin, "revoke web7"), "anyone can offer another's public key")
			assert.Equal(t, []string{
				"changed puppet web1", "remains by key: signed puppet (forbidden)", "remains by key: signed puppet web2", "remains by key: requested puppet web4",
				"remains by key: accepted salt web5", "remains by key: pending salt web6",
			}, withdraw(t, limitedTo(a, "web*"), "clean web1"))
			remains := []string{
				"remains by key: signed puppet db1", "remains by key: signed puppet db2", "remains by key: signed puppet web2",
				"remains by key: requested puppet web4", "remains by key: pending salt web6",
			}
			assert.Equal(t, append([]string{"changed salt web5"}, remains...), withdraw(t, a.Admin, "revoke web5"))
			assert.Equal(t, append([]string{"unchanged salt web5"}, remains...), withdraw(t, a.Admin, "revoke web5"))
			assert.Equal(t, append([]string{"changed salt web5"}, remains...), withdraw(t, a.Admin, "clean web5"))
		})
	}
}

func TestAFleetOfClonesIsNamedOnceAndInPart(t *testing.T) {
	a := fleettest.StartAuthority(t)
	var minions []*pb.Minion
	for n := range 2100 {
		minions = append(minions, &pb.Minion{Id: fmt.Sprint("asg-", n), Keys: []*pb.SaltKey{{Text: fleettest.SaltKey(t, 1), State: pb.State_STATE_ACCEPTED}}})
	}
	for batch := range slices.Chunk(minions, 500) {
		_, err := a.Admin.ImportMinions(t.Context(), &pb.ImportMinionsRequest{Minions: batch})
		require.NoError(t, err)
	}
	all := outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: machines(&pb.Target{Name: "asg-1"}, &pb.Target{Name: "asg-2"})}))
	assert.Len(t, all[0].GetRemains(), 1000)
	assert.True(t, all[0].GetMoreRemain())
	assert.Empty(t, all[1].GetRemains())
}

func TestCertificatesThatOnlyTheInventoryKnows(t *testing.T) {
	o, dir := fleettest.NewOldCA(t, fleettest.NewKey(t)), t.TempDir()
	o.Sign("renewed")
	o.Sign("renewed")
	deleted, upper := o.Sign("deleted"), o.Sign("Upper")
	o.Remove(cadir.SignedDir + "/deleted.pem")
	beforeRequest := o.Issue("asks-again", fleettest.NewKey(t).Public())
	o.Request("asks-again")
	beforeRevoked := o.Sign("half-revoked")
	o.Revoke(o.Sign("half-revoked").SerialNumber)
	o.Revoke(o.Issue("cleaned", fleettest.NewKey(t).Public()).SerialNumber)
	fleettest.ImportChecked(t, o.Options(dir))
	a := fleettest.ServeAuthority(t, dir)

	assert.Equal(t, []string{
		"Upper SIGNED", "asks-again REQUESTED", "asks-again SIGNED", "deleted SIGNED", "half-revoked REVOKED", "half-revoked SIGNED", "renewed SIGNED",
	}, rows(list(t, a.Admin, &pb.ListRequest{})))
	signed := &pb.ListRequest{Kind: pb.Kind_KIND_PUPPET, States: []pb.State{pb.State_STATE_SIGNED}, After: "asks-again", Limit: 2}
	assert.Equal(t, []string{"deleted SIGNED", "half-revoked SIGNED"}, rows(list(t, a.Admin, signed)))
	assert.Equal(t, []string{"deleted SIGNED"}, rows(list(t, limitedTo(a, "d*"), &pb.ListRequest{})))
	entry := show(t, a, "deleted").GetEntries()[0]
	assert.True(t, entry.GetSerialOnly())
	assert.Equal(t, fmt.Sprintf("%02X", deleted.SerialNumber), entry.GetSerial())

	for _, step := range [][2]string{
		{"revoke deleted", "changed puppet deleted"}, {"revoke deleted", "unchanged puppet deleted"},
		{"clean deleted", "changed puppet deleted"}, {"clean deleted", "not_found deleted"},
		{"revoke upper", "changed puppet Upper"}, {"revoke cleaned", "not_found cleaned"},
		{"revoke asks-again", "changed puppet asks-again"}, {"revoke half-revoked", "changed puppet half-revoked"},
	} {
		assert.Equal(t, step[1:], withdraw(t, a.Admin, step[0]))
	}
	for _, cert := range []*x509.Certificate{deleted, upper, beforeRequest, beforeRevoked} {
		assert.True(t, a.Puppet().Lists(cert), cert.Subject.CommonName)
	}
	assert.Equal(t, []string{"Upper REVOKED", "asks-again REQUESTED", "half-revoked REVOKED", "renewed SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{})))
}
