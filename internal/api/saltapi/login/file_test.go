package login

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func TestFileChangesApplyAtOnce(t *testing.T) {
	f := withFile(t)
	alice, err := f.Login(t.Context(), "file", "alice", password, home)
	require.NoError(t, err)
	stillKnown := func(login *pb.Login) bool {
		passwords, _ := f.Passwords()
		return f.StillKnown(login, passwords)
	}
	require.True(t, stillKnown(alice))
	require.False(t, stillKnown(&pb.Login{Eauth: "file", Name: "alice"}), "a session that recorded no password")
	require.False(t, stillKnown(&pb.Login{Eauth: "ldap", Name: "alice"}))

	f.write("users", "\ufeffcarol:"+apacheHash+" \r\n\r\n# alice:"+apacheHash+"\r\ndave:{SHA}x\r\n")
	require.False(t, stillKnown(alice))
	require.Equal(t, errRefused, f.try("alice", password, home))
	require.Equal(t, errRefused, f.try("dave", password, home))
	require.NoError(t, f.try("carol", password, home))

	path := filepath.Join(f.dir, "users")
	_, err = AddUser(path, "alice", "a new one", false)
	require.NoError(t, err)
	require.NoError(t, f.try("alice", "a new one", home))
	require.False(t, stillKnown(alice))

	require.NoError(t, os.Remove(path))
	require.False(t, stillKnown(alice))
	require.Equal(t, errUnavailable, f.try("alice", "a new one", home))
}

func TestUnusableLinesStopTheStart(t *testing.T) {
	for content, want := range map[string]string{
		"alice:$apr1$salt$sesame":       "users:1: alice has no bcrypt hash",
		"\nalice:sesame":                "users:2: alice has no bcrypt hash",
		"alice:$2y$31" + apacheHash[6:]: "cost 4 to 17",
		"sesame":                        "not NAME:HASH",
		"alice:x\nalice:" + apacheHash:  "more than once",
	} {
		f := newFixture(t)
		f.write("users", content)
		err := f.open("file", "filename: users")
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "sesame")
	}
}

func TestUnknownUserCostsARealHash(t *testing.T) {
	f := withFile(t)
	file := f.byName["file"].checker.(*fileBackend)
	users, err := ReadUsers(file.path)
	require.NoError(t, err)
	hash, refusal := file.hashFor(users, "carol")
	require.Error(t, refusal)
	require.Equal(t, apacheHash, hash)
}

func TestConcurrentEditsAreAllKept(t *testing.T) {
	path := filepath.Join(t.TempDir(), "users")
	var edits errgroup.Group
	for i := range 8 {
		name := fmt.Sprint("user", i)
		edits.Go(func() error { return rewrite(path, name, name+":"+apacheHash+"\n", func(bool) error { return nil }) })
	}
	require.NoError(t, edits.Wait())
	users, err := ReadUsers(path)
	require.NoError(t, err)
	require.Len(t, users, 8)
}
