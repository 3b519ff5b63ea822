//go:build interop && linux

package interop

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// A judge's verdict is one of these, or else the judge's own words.
const valid, revoked = "valid", "revoked"

// trustFiles are what a client holds: the CAs with the root last, and their CRLs in that order.
type trustFiles struct{ bundle, crls string }

func cadirTrust(cadir string) trustFiles {
	return trustFiles{filepath.Join(cadir, "ca_crt.pem"), filepath.Join(cadir, "ca_crl.pem")}
}

// opensslVerdicts judges several certificates in one run, and returns the verdicts by file.
func opensslVerdicts(t *testing.T, trust trustFiles, files ...string) map[string]string {
	t.Helper()
	r := run(t, "openssl", append([]string{
		"verify", "-auth_level", "2", "-crl_check_all", "-no-CApath", "-no-CAstore", "-CAfile", trust.bundle, "-CRLfile", trust.crls,
	}, files...)...)
	verdicts, rest := map[string]string{}, r.stderr
	for _, file := range files {
		if strings.Contains(r.stdout, file+": OK") {
			verdicts[file] = valid
			continue
		}
		verdicts[file], rest, _ = strings.Cut(rest, file+": verification failed")
		if strings.Count(verdicts[file], "depth lookup:") == 1 && strings.Contains(verdicts[file], "lookup: certificate revoked") {
			verdicts[file] = revoked
		}
	}
	return verdicts
}

func opensslOCSPVerdict(t *testing.T, trust trustFiles, responder, issuer, file string) string {
	t.Helper()
	r := run(t, "openssl", "ocsp", "-no_nonce", "-no-CApath", "-no-CAstore", "-CAfile", trust.bundle, "-issuer", issuer, "-cert", file, "-url", responder)
	for status, verdict := range map[string]string{"good": valid, "revoked": revoked} {
		if strings.Contains(r.stderr, "Response verify OK") && strings.Contains(r.stdout, file+": "+status) {
			return verdict
		}
	}
	return r.String()
}

// javaJudge is one JVM for all questions, since starting it costs more than a thousand answers.
type javaJudge struct {
	mu        sync.Mutex
	questions io.Writer
	answers   *bufio.Reader
}

func startJavaJudge(t *testing.T) *javaJudge {
	t.Helper()
	cmd := command(t.Context(), "java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Dcom.sun.security.ocsp.timeout=480", "testdata/Judge.java")
	cmd.Stderr = os.Stderr
	questions, err := cmd.StdinPipe()
	require.NoError(t, err)
	answers, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // The end of the test's context has killed it.
	return &javaJudge{questions: questions, answers: bufio.NewReader(answers)}
}

// verdict goes by the CRLs, or by OCSP if a responder is given.
func (j *javaJudge) verdict(t *testing.T, trust trustFiles, responder, file string) string {
	t.Helper()
	j.mu.Lock()
	defer j.mu.Unlock()
	_, err := fmt.Fprintf(j.questions, "%s\t%s\t%s\t%s\n", trust.bundle, trust.crls, responder, file)
	require.NoError(t, err)
	answer, err := j.answers.ReadString('\n')
	require.NoError(t, err, "the JVM has ended")
	return strings.TrimSpace(answer)
}

// listenerVerdict is what s makes of a host that calls with its certificate.
func listenerVerdict(t *testing.T, s *server, pair *tls.Certificate) string {
	t.Helper()
	caller := *s
	caller.tls = s.tls.Clone()
	caller.tls.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair, nil }
	switch r, err := caller.try(t, http.MethodGet, "/status/v1/simple", ""); {
	case err != nil:
		return err.Error()
	case r.status == http.StatusOK:
		return valid
	case r.status == http.StatusForbidden && strings.Contains(r.body, "was revoked"):
		return revoked
	default:
		return r.body
	}
}
