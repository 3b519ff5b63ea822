package ca_test

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func autosignFile(t *testing.T, content string, mode os.FileMode, timeout time.Duration) (*ca.Autosign, string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "auto sign")
	require.NoError(t, os.WriteFile(path, []byte(content), mode))
	require.NoError(t, os.Chmod(path, mode))
	a, err := ca.NewAutosign(path, timeout)
	require.NoError(t, err)
	return a, path
}

func named(name string) *ca.Request {
	return &ca.Request{Subject: ca.Subject{Name: name}, DER: []byte("der"), ChallengePassword: "s3cret"}
}

func TestAutosignPatterns(t *testing.T) {
	for _, tt := range []struct {
		file, name string
		want       bool
		problems   int
	}{
		{"*\n", "anything", true, 0},
		{"web1.a.b", "web1.a.b", true, 0},
		{"web1.a.b", "x.web1.a.b", false, 0},
		{"*.a.b", "a.b", true, 0},
		{"*.a.b", "x.y.a.b", true, 0},
		{"*.a.b", "xa.b", false, 0},
		{"*.A.B", "x.a.b", true, 0},
		{"\ufeff# saved on Windows\r\n\r\n  Web1.a.b \r\n", "web1.a.b", true, 0},
		{"# *\n", "web1", false, 0},
		{"", "web1", false, 0},
		{"*-db.a.b", "web1.a.b", false, 1},
		{"*-db.a.b", "x-db.a.b", false, 1},
		{"web*.a.b", "web1.a.b", false, 1},
		{"*.\n**", "web1", false, 2},
		{"web1 web2\nweb3", "web1", false, 1},
		{"web1 web2\nweb3", "web3", true, 1},
	} {
		a, _ := autosignFile(t, tt.file, 0o644, time.Minute)
		assert.Equal(t, tt.want, a.Decide(t.Context(), named(tt.name)).Sign, "%q for %s", tt.file, tt.name)
		assert.Len(t, a.Problems(), tt.problems, "%q", tt.file)
	}
}

func TestAutosignWords(t *testing.T) {
	for setting, want := range map[string]bool{"true": true, "True": true, "false": false, "": false, "no-such-file": false} {
		a, err := ca.NewAutosign(setting, time.Minute)
		require.NoError(t, err)
		assert.Equal(t, want, a.Decide(t.Context(), named("web1")).Sign, setting)
	}
}

func TestAutosignReadsItsPathAfresh(t *testing.T) {
	a, path := autosignFile(t, "web1", 0o644, time.Minute)
	require.NoError(t, os.WriteFile(path, []byte("web2"), 0o644))
	assert.True(t, a.Decide(t.Context(), named("web2")).Sign)
	require.NoError(t, os.Remove(path))
	assert.Contains(t, a.Decide(t.Context(), named("web2")).Reason, "does not exist")
}

func TestAutosignProgram(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("the programs are shell scripts")
	}
	t.Setenv("FLEETPKI_SECRET", "x")
	for _, tt := range []struct {
		name, script   string
		mode           os.FileMode
		timeout        time.Duration
		sign           bool
		reason, output string
	}{
		{"gets the name and the request alone", "#!/bin/sh\n[ $# = 1 ] && [ $1 = web1 ] && [ -z \"$FLEETPKI_SECRET\" ] && grep -q 'BEGIN CERTIFICATE REQUEST'", 0o755, time.Minute, true, "agreed", ""},
		{"declines", "#!/bin/sh\necho s3cret is wrong >&2; exit 3", 0o755, time.Minute, false, "exit status 3", "[challengePassword] is wrong"},
		{"hangs", "#!/bin/sh\nsleep 600; exit 0", 0o755, 100 * time.Millisecond, false, "--autosign-timeout", ""},
		{"saved with CRLF", "#!/bin/sh\r\nexit 0\r\n", 0o755, time.Minute, false, "ends in LF", ""},
		{"patterns made executable", "*\n", 0o755, time.Minute, false, "chmod a-x", ""},
		{"anyone may edit it", "#!/bin/sh\n", 0o777, time.Minute, false, "chmod o-w", ""},
	} {
		t.Run(tt.name, func(t *testing.T) {
			a, _ := autosignFile(t, tt.script, tt.mode, tt.timeout)
			verdict := a.Decide(t.Context(), named("web1"))
			assert.Equal(t, tt.sign, verdict.Sign)
			assert.Contains(t, verdict.Reason, tt.reason)
			assert.Equal(t, tt.output, verdict.Output)
		})
	}
}
