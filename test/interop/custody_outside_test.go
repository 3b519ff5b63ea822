//go:build interop && linux

package interop

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const outsideConfig = `[ca]
default_ca = v2
[v2]
database = @index
crlnumber = @number
default_md = sha256
[v1]
database = @index
default_md = sha256
[sub]
basicConstraints = critical,CA:TRUE
keyUsage = critical,digitalSignature,keyCertSign,cRLSign
[last]
basicConstraints = critical,CA:TRUE,pathlen:0
[leaf]
basicConstraints = CA:FALSE
[nocrl]
basicConstraints = critical,CA:TRUE
keyUsage = critical,keyCertSign
[fenced]
basicConstraints = critical,CA:TRUE
nameConstraints = critical,permitted;DNS:example.test
[serveronly]
basicConstraints = critical,CA:TRUE
extendedKeyUsage = serverAuth
`

func TestIntermediateUnderAnOutsideRoot(t *testing.T) {
	need(t, "puppet")
	dir, files := filepath.Join(t.TempDir(), "authority"), t.TempDir()
	writeFile(t, files, "conf", strings.ReplaceAll(outsideConfig, "@", files+"/"))
	writeFile(t, files, "index", "")
	writeFile(t, files, "number", "01\n")
	fleetpki(t, dir, "init", "--csr", filepath.Join(files, "fleet.csr"), "--key-type", "rsa-2048").ok(t)

	const (
		newKey   = "req -newkey rsa:2048 -nodes "
		byRoot   = "x509 -req -days 90 -CA @root.crt -CAkey @root.key -in @policy.csr -extfile @conf "
		byPolicy = "x509 -req -days 90 -CA @policy.crt -CAkey @policy.key -in @fleet.csr "
		asRoot   = "ca -config @conf -cert @root.crt -keyfile @root.key -crldays 30 "
		asPolicy = "ca -config @conf -cert @policy.crt -keyfile @policy.key -crldays 30 "
	)
	for _, line := range []string{
		newKey + "-x509 -days 90 -addext keyUsage=critical,keyCertSign,cRLSign -subj /CN=Root -keyout @root.key -out @root.crt",
		newKey + "-subj /CN=Policy -keyout @policy.key -out @policy.csr",
		byRoot + "-extensions sub -out @policy.crt",
		byRoot + "-extensions last -out @last.crt",
		byPolicy + "-copy_extensions copy -out @fleet.crt",
		byPolicy + "-extfile @conf -extensions leaf -out @leaf.crt",
		byPolicy + "-extfile @conf -extensions nocrl -out @nocrl.crt",
		byPolicy + "-extfile @conf -extensions fenced -out @fenced.crt",
		byPolicy + "-extfile @conf -extensions serveronly -out @serveronly.crt",
		asRoot + "-gencrl -out @root.crl",
		asRoot + "-gencrl -name v1 -out @v1.crl",
		asRoot + "-gencrl -crl_lastupdate 20200101000000Z -crl_nextupdate 20200201000000Z -out @expired.crl",
		asPolicy + "-gencrl -out @policy.crl",
		asPolicy + "-revoke @fleet.crt",
		asPolicy + "-gencrl -out @revoking.crl",
		"crl -in @root.crl -outform DER -out @root-crl.der",
		"x509 -in @root.crt -outform DER -out @root.der",
		"crl2pkcs7 -nocrl -certfile @policy.crt -outform DER -out @policy.p7b",
	} {
		openssl(t, files, line)
	}
	writeFile(t, files, "windows.crt", "\ufeff"+strings.ReplaceAll(openssl(t, files, "x509 -in @fleet.crt -text"), "\n", "\r\n"))
	finish := func(names string) result {
		args := []string{"init", "--name", "ca.elsewhere.test"}
		for name := range strings.FieldsSeq(names) {
			flag := "--chain"
			if strings.HasSuffix(name, ".crl") || strings.Contains(name, "-crl") {
				flag = "--crl"
			}
			args = append(args, flag, filepath.Join(files, name))
		}
		return fleetpki(t, dir, args...)
	}

	before := digests(t, dir)
	const rest = " policy.crt root.crt policy.crl root.crl"
	for names, saying := range map[string]string{
		rest:                    "no certificate of --chain is for the key",
		"fleet.csr" + rest:      "no CERTIFICATE block",
		"leaf.crt" + rest:       "is not a CA's",
		"nocrl.crt" + rest:      "cRLSign",
		"fenced.crt" + rest:     "do not allow ca.elsewhere.test",
		"serveronly.crt" + rest: "would not verify",
		"fleet.crt last.crt root.crt policy.crl root.crl":      "path length",
		"fleet.crt policy.crt policy.crl root.crl":             `lacks "Root"`,
		"fleet.crt policy.crt root.crt policy.crl":             `no CRL of --crl was signed by "Root"`,
		"fleet.crt policy.crt root.crt policy.crl expired.crl": "has expired",
		"fleet.crt revoking.crl" + rest:                        "revokes",
	} {
		finish(names).fails(t, saying)
	}
	require.Equal(t, before, digests(t, dir))

	finish("root.der windows.crt policy.p7b root-crl.der policy.crl v1.crl").ok(t)
	f := serveFleet(t, dir)
	frontend := f.addFrontend(t, "front1")
	agent := f.enrolAgent(t, newAgent(t, "web1", frontend.port, caAt(frontend)))
	opensslVerify(t, agent.certificateFile(), frontend).ok(t)
	f.cli(t, "revoke", "web1", "--wait").ok(t)
	opensslVerify(t, agent.certificateFile(), frontend).fails(t, "revoked")
}
