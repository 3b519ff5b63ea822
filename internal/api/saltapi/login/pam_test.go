//go:build pam && cgo && linux

package login

import (
	"os/user"
	"testing"

	"github.com/stretchr/testify/require"
)

// The service is a private one, whose script knows one password for everyone.
func TestPAM(t *testing.T) {
	f := newFixture(t)
	f.write("check", `[ "$PAM_RHOST" = 192.0.2.1 ] && [ "$(tr -d '\0')" = '`+password+`' ]`)
	f.write("salt", "auth required pam_exec.so quiet expose_authtok /bin/sh "+f.dir+"/check\n"+
		"account required pam_exec.so quiet /bin/sh "+f.dir+"/account\n")
	f.write("account", `[ "$PAM_USER" != expired ]`)
	f.write("other", "")
	require.ErrorContains(t, f.open("pam", "confdir: ., service: slat"), `no service "slat"`)
	require.NoError(t, f.open("pam", "confdir: ., service: salt"))

	me, err := user.Current()
	require.NoError(t, err)
	group, err := user.LookupGroupId(me.Gid)
	require.NoError(t, err)
	login, err := f.Login(t.Context(), "pam", me.Username, password, home)
	require.NoError(t, err, &f.log)
	require.Equal(t, me.Username, login.GetName())
	require.Contains(t, login.GetGroups(), group.Name)

	login, err = f.Login(t.Context(), "pam", "only-in-pam", password, home)
	require.NoError(t, err, &f.log)
	require.Empty(t, login.GetGroups())

	require.NoError(t, f.Recheck(t.Context(), login))
	login.PasswordStamp = "of another password"
	require.Equal(t, errRefused, f.Recheck(t.Context(), login))
	login, err = f.Login(t.Context(), "pam", "leaver", password, home)
	require.NoError(t, err)
	f.write("account", `[ "$PAM_USER" != expired ] && [ "$PAM_USER" != leaver ]`)
	require.Equal(t, errRefused, f.Recheck(t.Context(), login))

	_, err = f.Login(t.Context(), "pam", me.Username, "wrong", home)
	require.Equal(t, errRefused, err)
	require.Contains(t, f.log.String(), "PAM refused the password")

	_, err = f.Login(t.Context(), "pam", "expired", password, home)
	require.Equal(t, errRefused, err)
	require.Contains(t, f.log.String(), "PAM refused the account")
}

func TestAPAMOutageLocksNobodyOut(t *testing.T) {
	for name, rule := range map[string]string{
		"the directory is down": "pam_debug.so auth=authinfo_unavail acct=authinfo_unavail",
		"a module has failed":   "pam_debug.so auth=system_err acct=system_err # not pam_exec.so",
		"a module is missing":   "pam_not_installed.so",
	} {
		for _, stage := range []string{"auth", "account"} {
			t.Run(name+"/"+stage, func(t *testing.T) {
				const healthy = "auth required pam_permit.so\naccount required pam_permit.so\n"
				f := newFixture(t)
				f.write("salt", healthy)
				require.NoError(t, f.open("pam", "confdir: ., service: salt"))
				session, err := f.Login(t.Context(), "pam", "alice", password, home)
				require.NoError(t, err)

				f.write("salt", healthy+stage+" required "+rule+"\n")
				for range sourceLimit + 1 {
					_, err := f.Login(t.Context(), "pam", "alice", password, home)
					require.Equal(t, errUnavailable, err)
				}
				if stage == "account" {
					require.Equal(t, errUnavailable, f.Recheck(t.Context(), session))
				}

				f.write("salt", healthy)
				_, err = f.Login(t.Context(), "pam", "alice", password, home)
				require.NoError(t, err)
			})
		}
	}
}

func TestAnIncludedPAMProgramStillRefuses(t *testing.T) {
	f := newFixture(t)
	f.write("common", "auth required pam_exec.so quiet /bin/false\n")
	f.write("salt", "auth include "+f.dir+"/common\n")
	require.NoError(t, f.open("pam", "confdir: ., service: salt"))
	_, err := f.Login(t.Context(), "pam", "alice", "wrong", home)
	require.Equal(t, errRefused, err)
}
