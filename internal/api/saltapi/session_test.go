package saltapi_test

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/login"
)

func TestSessionsEndForGood(t *testing.T) {
	newPassword := func(a *api, users string) {
		_, err := login.AddUser(users, "alice", "another one", true)
		require.NoError(a.t, err)
	}
	for name, change := range map[string]func(a *api, users string){
		"a new password": newPassword,
		"a removed user": func(a *api, users string) { require.NoError(a.t, login.RemoveUser(users, "alice")) },
		"removed rules": func(a *api, _ string) {
			write(a.t, a.authFile, strings.Replace(rules, "alice", "carol", 1))
			require.NoError(a.t, a.Reload())
		},
		"a new password while the authority is down": func(a *api, users string) {
			a.stop()
			newPassword(a, users)
			a.start()
		},
	} {
		t.Run(name, func(t *testing.T) {
			a := startAPI(t, rules)
			users := filepath.Join(filepath.Dir(a.authFile), "users")
			before, err := os.ReadFile(users)
			require.NoError(t, err)
			watching, idle, bob := a.login("alice"), a.login("alice"), a.login("bob")
			_, stream := a.open("GET /events", watching, "")

			change(a, users)
			_, err = io.ReadAll(stream)
			require.NoError(t, err, "the stream ends")
			assert.Equal(t, http.StatusUnauthorized, a.send("GET /stats", watching, "").status)

			write(t, users, string(before))
			write(t, a.authFile, rules)
			a.stop()
			a.start()
			for _, token := range []string{watching, idle} {
				assert.Equal(t, http.StatusUnauthorized, a.send("GET /stats", token, "").status, "with the old files back")
			}
			assert.Equal(t, http.StatusOK, a.send("GET /stats", bob, "").status)
			assert.Equal(t, http.StatusOK, a.send("GET /stats", a.login("alice"), "").status)
		})
	}
}

func TestA401SaysWhetherToLogInAgain(t *testing.T) {
	a := startAPI(t, rules)
	bob := a.login("bob")
	assert.Contains(t, a.send("GET /keys", bob, "").body, `"reason":"forbidden"`)
	assert.Contains(t, a.send("POST /hook/a", bob, "").body, `"reason":"forbidden"`)
	a.send("POST /logout", bob, "")
	for _, line := range []string{"GET /keys", "GET /events", "POST /hook/a"} {
		assert.Contains(t, a.send(line, bob, "").body, `"reason":"unauthenticated"`, line)
	}
}
