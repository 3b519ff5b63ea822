package saltmove_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/cli/saltmove"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const realMaster = "../../../keystore/testdata/pki-master"

func quiet(string, int, int) {}

func options(t *testing.T, dirs ...string) saltmove.ImportOptions {
	t.Helper()
	sources, err := saltmove.OpenSources(dirs)
	require.NoError(t, err)
	return saltmove.ImportOptions{Sources: sources, Progress: quiet}
}

func importDirs(t *testing.T, a *fleettest.Authority, dirs ...string) *saltmove.Imported {
	t.Helper()
	result, err := saltmove.Import(t.Context(), a.Admin, options(t, dirs...))
	require.NoError(t, err)
	return result
}

func master(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for _, sub := range []string{"minions", "minions_rejected"} {
		require.NoError(t, os.Mkdir(filepath.Join(dir, sub), 0o755))
	}
	for name, text := range files {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return dir
}

// held lists each key as "ID STATE IDENTITY FINGERPRINT".
func held(t *testing.T, a *fleettest.Authority) (rows []string) {
	t.Helper()
	stream, err := a.Admin.List(t.Context(), &pb.ListRequest{Kind: pb.Kind_KIND_SALT})
	require.NoError(t, err)
	for {
		page, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return rows
		}
		require.NoError(t, err)
		for _, e := range page.GetEntries() {
			rows = append(rows, fmt.Sprintf("%s %s %s %s", e.GetName(), strings.ToLower(e.GetState().String()[len("STATE_"):]), e.GetIdentity(), e.GetFingerprint()))
		}
	}
}

func codes(result *saltmove.Imported) (all []string) {
	for _, f := range result.Findings {
		all = append(all, f.GetCode()+" "+filepath.Base(f.GetSubject()))
	}
	return all
}

func TestRealMasterImportsAndRoundTrips(t *testing.T) {
	var expected struct {
		Entries []struct {
			Dir, ID, State string
			Identity       string `json:"spki_der_sha256"`
			Fingerprint    string `json:"salt_key_fingerprint"`
		}
	}
	data, err := os.ReadFile(realMaster + "/expected.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &expected))
	var want []string
	for _, e := range expected.Entries {
		if e.Fingerprint == "" { // salt-key hides dot-files.
			text, err := os.ReadFile(filepath.Join(realMaster, "pki", e.Dir, e.ID))
			require.NoError(t, err)
			e.Fingerprint = keystore.Fingerprint(string(text))
		}
		if e.Identity != "" {
			want = append(want, strings.Join([]string{e.ID, e.State, e.Identity, e.Fingerprint}, " "))
		}
	}
	a := fleettest.StartAuthority(t)
	assert.Contains(t, codes(importDirs(t, a, realMaster+"/pki")), "skipped garbage1")
	assert.ElementsMatch(t, want, held(t, a))

	again := importDirs(t, a, realMaster+"/pki")
	assert.Empty(t, again.Keys)
	assert.Equal(t, len(want), again.Unchanged)

	out, b := t.TempDir(), fleettest.StartAuthority(t)
	_, err = saltmove.Export(t.Context(), a.Admin, out, quiet)
	require.NoError(t, err)
	importDirs(t, b, out)
	assert.ElementsMatch(t, want, held(t, b))
}

func TestCleanedKeyStaysOutInAnySpelling(t *testing.T) {
	a, key := fleettest.StartAuthority(t), fleettest.SaltKey(t, 1)
	importDirs(t, a, master(t, map[string]string{"minions/web1": key}))
	_, err := a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: fleettest.Names("web1")})
	require.NoError(t, err)

	rewrapped := key[:40] + "\n" + key[40:]
	require.NotEqual(t, keystore.Fingerprint(key), keystore.Fingerprint(rewrapped))
	result := importDirs(t, a, master(t, map[string]string{"minions/web1": rewrapped}))
	assert.Equal(t, []string{"withdrawn web1"}, codes(result))
	assert.Equal(t, map[pb.State]int{pb.State_STATE_REJECTED: 1}, result.Keys)
}

func TestOddFilesAreSkippedAndAnyRejectedOneBars(t *testing.T) {
	key := fleettest.SaltKey(t, 1)
	dir := master(t, map[string]string{
		"minions/refused": key, "minions_rejected/refused": "", "minions/huge": strings.Repeat(key, 100), "minions/web1": key,
	})
	require.NoError(t, os.Symlink("web1", filepath.Join(dir, "minions/link")))
	require.NoError(t, os.Mkdir(filepath.Join(dir, "minions/sub"), 0o755))
	result := importDirs(t, fleettest.StartAuthority(t), dir)
	assert.ElementsMatch(t, []string{"skipped refused", "barred refused", "skipped huge", "skipped link", "skipped sub"}, codes(result))
	assert.Equal(t, map[pb.State]int{pb.State_STATE_ACCEPTED: 1, pb.State_STATE_REJECTED: 1}, result.Keys)
}

func TestImportSpansBatches(t *testing.T) {
	files := map[string]string{}
	for i := range 1100 {
		files[fmt.Sprint("minions/web", i)] = fleettest.SaltKey(t, i)
	}
	a := fleettest.StartAuthority(t)
	importDirs(t, a, master(t, files))
	assert.Len(t, held(t, a), len(files))
}

func TestLimitedAdminMayNotImportOrExport(t *testing.T) {
	a := fleettest.StartAuthority(t)
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "webteam", Patterns: []string{"web*"}})
	limited, parent := pb.NewAdminServiceClient(conn), t.TempDir()
	_, err := saltmove.Import(t.Context(), limited, options(t, master(t, map[string]string{"minions/web1": fleettest.SaltKey(t, 1)})))
	assert.Equal(t, errkind.Forbidden, errkind.Of(err))
	_, err = saltmove.Export(t.Context(), limited, filepath.Join(parent, "out"), quiet)
	assert.Equal(t, errkind.Forbidden, errkind.Of(err))
	left, err := os.ReadDir(parent)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestSigningKeyIsNeverGuessed(t *testing.T) {
	signingMaster := func() string {
		key, err := ca.RSA2048.Generate()
		require.NoError(t, err)
		dir := master(t, nil)
		require.NoError(t, keyfile.Write(filepath.Join(dir, "master_sign.pem"), key))
		return dir
	}
	a, first, second := fleettest.StartAuthority(t), signingMaster(), signingMaster()
	requireStops(t, a, "are different signing keys", first, second)
	requireStops(t, a, "master_sign.pem", master(t, map[string]string{"master_sign.pem": "-----BEGIN ENCRYPTED PRIVATE KEY-----"}))
	assert.True(t, importDirs(t, a, first).SigningKeyChanged)
	requireStops(t, a, "another signing key than the authority's", second)

	named := options(t, first)
	named.SigningKeyFile = filepath.Join(second, "master_sign.pem")
	_, err := saltmove.Import(t.Context(), a.Admin, named)
	require.ErrorContains(t, err, "it is not the key of")
	named.Sources = options(t, first, second).Sources
	result, err := saltmove.Import(t.Context(), a.Admin, named)
	require.NoError(t, err)
	assert.True(t, result.SigningKeyChanged)

	out := t.TempDir()
	_, err = saltmove.Export(t.Context(), a.Admin, out, quiet)
	require.NoError(t, err)
	public, err := os.ReadFile(filepath.Join(out, "master_sign.pub"))
	require.NoError(t, err)
	assert.Equal(t, result.SigningKey, keystore.Fingerprint(string(public)))
}

func TestASigningKeyThatIsKeptOfflineIsAskedFor(t *testing.T) {
	a := fleettest.StartAuthority(t)
	signed := master(t, map[string]string{"master_sign.pub": fleettest.SaltKey(t, 1)})
	public := filepath.Join(signed, "master_sign.pub")
	requireStops(t, a, public, signed)
	assert.Contains(t, importDirs(t, a, master(t, map[string]string{"fleet_signature": strings.Repeat("AAAA", 100)})).SignedElsewhere, "fleet_signature")

	named := options(t, signed)
	named.SigningKeyFile = public
	_, err := saltmove.Import(t.Context(), a.Admin, named)
	require.ErrorContains(t, err, "it is a public key")

	named.SigningKeyFile, named.NoSigningKey = "", true
	result, err := saltmove.Import(t.Context(), a.Admin, named)
	require.NoError(t, err)
	assert.Empty(t, result.SigningKey)
}

func requireStops(t *testing.T, a *fleettest.Authority, cause string, dirs ...string) {
	t.Helper()
	_, err := saltmove.Import(t.Context(), a.Admin, options(t, dirs...))
	require.ErrorContains(t, err, cause)
	require.ErrorContains(t, err, "nothing was imported")
}

func TestASigningKeyUnderAnotherNameIsTakenOnlyOnTheConfigsWord(t *testing.T) {
	a, dir := fleettest.StartAuthority(t), master(t, map[string]string{"minions/web1": fleettest.SaltKey(t, 1)})
	_, err := keyfile.ReadOrCreate(filepath.Join(dir, "acme_sign.pem"), ca.RSA2048)
	require.NoError(t, err)
	requireStops(t, a, "acme_sign.pem", dir)
	assert.Empty(t, held(t, a))

	config := "pki_dir: " + dir + "\nmaster_sign_key_name: acme_sign"
	require.NoError(t, os.WriteFile(filepath.Join(dir, "..", "master"), []byte(config), 0o600))
	assert.True(t, importDirs(t, a, dir).SigningKeyChanged)
	assert.False(t, importDirs(t, a, dir).SigningKeyChanged)
}

func TestImportsOneAfterTheOtherDecideAsOneDoes(t *testing.T) {
	// Each master has an id for every way in which three can hold two keys.
	holdings, files := []string{"", "minions 1", "minions 2", "minions_rejected 1"}, [3]map[string]string{{}, {}, {}}
	for n := range 64 {
		for m, held := range []string{holdings[n%4], holdings[n/4%4], holdings[n/16]} {
			if dir, key, ok := strings.Cut(held, " "); ok {
				files[m][fmt.Sprintf("%s/web%02d", dir, n)] = fleettest.SaltKey(t, int(key[0]-'0'))
			}
		}
	}
	dirs := []string{master(t, files[0]), master(t, files[1]), master(t, files[2])}
	once, inTurn := fleettest.StartAuthority(t), fleettest.StartAuthority(t)
	importDirs(t, once, dirs...)
	for _, dir := range append(dirs, dirs...) {
		importDirs(t, inTurn, dir)
	}
	assert.ElementsMatch(t, held(t, once), held(t, inTurn))
}

func TestALaterImportUndoesNoDecisionOfAnAdmin(t *testing.T) {
	a := fleettest.StartAuthority(t)
	first, second := master(t, map[string]string{"minions/web1": fleettest.SaltKey(t, 1)}), master(t, map[string]string{"minions/web1": fleettest.SaltKey(t, 2)})
	importDirs(t, a, first)
	assert.Equal(t, []string{"conflict web1"}, codes(importDirs(t, a, second)))
	// The first minion knocks again, which decides nothing.
	frontend, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"})
	_, err := pb.NewFrontendServiceClient(frontend).Offer(t.Context(), &pb.OfferRequest{Keys: []*pb.OfferedKey{{Id: []byte("web1"), Text: []byte(fleettest.SaltKey(t, 1))}}})
	require.NoError(t, err)
	assert.Equal(t, []string{"conflict web1"}, codes(importDirs(t, a, second)))
	assert.NotContains(t, strings.Join(held(t, a), "\n"), "accepted")
	chosen := &pb.Target{Name: "web1", Fingerprint: keystore.Fingerprint(fleettest.SaltKey(t, 1))}
	_, err = a.Admin.Accept(t.Context(), &pb.AcceptRequest{Selection: &pb.Selection{Targets: []*pb.Target{chosen}}})
	require.NoError(t, err)
	importDirs(t, a, second)
	assert.Regexp(t, "web1 accepted [^ ]+ "+chosen.GetFingerprint(), strings.Join(held(t, a), "\n"))
}
