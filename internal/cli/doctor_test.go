package cli

import (
	"bytes"
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/saltwiretest"
)

func TestDoctorSaltAsksTheAuthorityWhyAKeyIsRefused(t *testing.T) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	own, err := keystore.PublicText(&key.PublicKey)
	require.NoError(t, err)
	pki := t.TempDir()
	require.NoError(t, keyfile.Write(filepath.Join(pki, "minion.pem"), key))
	require.NoError(t, os.WriteFile(filepath.Join(pki, "minion.pub"), []byte(own), 0o600))
	master := saltwiretest.Start(t, saltwiretest.Config{Key: key, State: saltwiretest.Rejected})
	a := fleettest.StartAuthority(t)
	frontend, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "master1"})

	fleetpki := func(status int, args ...string) []byte {
		t.Helper()
		var stdout, stderr bytes.Buffer
		require.Equal(t, status, run(args, &stdout, &stderr), "%v\n%s%s", args, &stdout, &stderr)
		return stdout.Bytes()
	}
	offer := func(text string) {
		t.Helper()
		_, err := pb.NewFrontendServiceClient(frontend).Offer(t.Context(), &pb.OfferRequest{Keys: []*pb.OfferedKey{{Id: []byte("web1"), Text: []byte(text)}}})
		require.NoError(t, err)
	}
	fault := func(check string) doctor.Finding {
		t.Helper()
		var findings []doctor.Finding
		require.NoError(t, json.Unmarshal(fleetpki(1, "doctor", "salt", "--json", "--dir", a.Dir, "--timeout", "1m",
			"--master", master.Address, "--pki-dir", pki, "--name", "web1"), &findings))
		findings = slices.DeleteFunc(findings, func(f doctor.Finding) bool { return f.OK })
		require.Len(t, findings, 1)
		require.Equal(t, check, findings[0].Check)
		return findings[0]
	}
	follow := func(f doctor.Finding) {
		t.Helper()
		for line := range strings.Lines(f.Fix) {
			if strings.HasPrefix(line, " ") {
				args := strings.Fields(line)[1:]
				if args[0] == "clean" || args[0] == "revoke" {
					args = append(args, "--no-wait") // The frontend here follows nothing.
				}
				fleetpki(0, args...)
			} else if strings.HasPrefix(line, "Restart the minion") {
				offer(own)
			}
		}
		require.Contains(t, string(fleetpki(0, "list", "--state", "accepted", "--dir", a.Dir)), keystore.Fingerprint(own))
	}

	fault("key-refused")

	offer(fleettest.SaltKey(t, 1))
	fleetpki(0, "accept", "web1", "--dir", a.Dir)
	offer(own)
	follow(fault("key-denied"))
	fault("master-copy") // The fake master follows no authority.

	fleetpki(0, "revoke", "web1", "--no-wait", "--dir", a.Dir)
	follow(fault("key-rejected"))

	a.Stop()
	require.Contains(t, fault("key-refused").Cause, "The authority could not be asked")
}
