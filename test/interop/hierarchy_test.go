//go:build interop && linux

package interop

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"flag"
	"fmt"
	"maps"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	hierarchyCount = flag.Uint64("hierarchies", 24, "how many hierarchies OpenSSL makes")
	firstSeed      = flag.Uint64("seed", 1, "the seed of the first hierarchy; each of the others has the next")
)

// tally counts the hierarchies by what became of them.
type tally struct {
	mu     sync.Mutex
	counts map[string]uint64
}

func (c *tally) add(outcome string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.counts[outcome]++
}

// A failed hierarchy logs how it was made. To repeat it, pass -seed with its number and -hierarchies 1.
//
// Of seeds 1 to 1,000, only 654 is known to fail. Two of its CAs have name constraints, and Java 17 drops
// the second of two permitted domains when it merges them, so it refuses a name of ours that OpenSSL takes.
func TestOpenSSLAndJavaAgreeWithUsUnderAnyHierarchy(t *testing.T) {
	t.Parallel()
	needPrograms(t, "openssl", "java")
	java, keys, outcomes := startJavaJudge(t), makeKeyPool(t), &tally{counts: map[string]uint64{}}
	t.Run("seed", func(t *testing.T) {
		for seed := *firstSeed; seed < *firstSeed+*hierarchyCount; seed++ {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				t.Parallel()
				outcomes.add("made")
				(&trial{hierarchy: makeHierarchy(t, seed, keys), keys: keys, java: java, outcomes: outcomes}).run()
			})
		}
	})
	for _, outcome := range slices.Sorted(maps.Keys(outcomes.counts)) {
		t.Logf("%5d %s", outcomes.counts[outcome], outcome)
	}
	if made := outcomes.counts["made"]; made >= 20 {
		for outcome, percent := range map[string]uint64{"imported": 80, "retired": 70, "judged by Java too": 40, "exported after extend": 20} {
			assert.GreaterOrEqual(t, 100*outcomes.counts[outcome], percent*made, "too few were %s", outcome)
		}
	}
}

// judgedHost is a host, and the verdict that everyone must reach about it.
type judgedHost struct {
	name, file, keyFile, issuer, want string
	// javaMissesCRL is set where a certificate has its issuer's name with other capitals or spaces
	// than the CRL has. Java takes that CRL, and then finds none of its entries.
	javaMissesCRL bool
}

// javaMayMiss reports whether Java's verdict by CRLs counts for nothing.
func (host *judgedHost) javaMayMiss() bool { return host.javaMissesCRL && host.want == revoked }

// trial takes one hierarchy through a CA's life.
type trial struct {
	*hierarchy
	*fleet
	keys     keyPool
	outcomes *tally
	// java is nil if Java refuses the hierarchy as OpenSSL made it.
	java      *javaJudge
	responder string
}

func (tr *trial) run() {
	t := tr.t
	if !tr.judgeInput() || !tr.importAndServe() {
		return
	}
	tr.judge("import")
	tr.enrolTwo("early", tr.signer().file, "doomed.acme.test")
	tr.judge("revoke")
	before := tr.served("unextended")
	tr.extend()
	tr.judge("extend")
	tr.judgeFiles("extend, for a client that has the old bundle", trustFiles{before.bundle, tr.served("extended").crls})
	tr.export("extend", tr.signer().key.kind)

	// Most rotations go to a key that is quick to make.
	kind := pick(tr.hierarchy, ecKey, ecKey, rsaKey)
	keyType := map[string]string{ecKey: "ec-p256", rsaKey: "rsa-2048"}[kind]
	publish := tr.cli(t, append([]string{"ca", "rotate", "publish", "--key-type", keyType}, tr.rootKey()...)...)
	if tr.rootAllowsNoCA {
		publish.fails(t, "clients would refuse a CA under")
		tr.outcomes.add("not rotated: the root's path length is 0")
		return
	}
	publish.ok(t)
	tr.judgeFiles("publish", tr.served("published"))
	tr.cli(t, "ca", "rotate", "activate", "--allow-unknown").ok(t)
	veterans := len(tr.hosts)
	tr.enrolTwo("late", tr.served("activated").bundle, "early.acme.test")
	tr.judge("activate")
	tr.retire(veterans)
	tr.judge("retire")
	tr.outcomes.add("retired")
	tr.export("retire", kind)
}

// judgeInput reports whether OpenSSL takes the hierarchy, and finds out whether Java does.
func (tr *trial) judgeInput() bool {
	input := cadirTrust(tr.path("ca"))
	verdicts := opensslVerdicts(tr.t, input, tr.files()...)
	for _, host := range tr.hosts {
		if verdicts[host.file] != host.want {
			tr.t.Logf("OpenSSL refuses the input: %s", verdicts[host.file])
			tr.outcomes.add("refused by OpenSSL")
			return false
		}
		if tr.java == nil || host.javaMayMiss() {
			continue
		}
		if verdict := tr.java.verdict(tr.t, input, "", host.file); verdict != host.want {
			tr.t.Logf("Java refuses the input: %s", verdict)
			tr.java = nil
		}
	}
	return true
}

func (tr *trial) importAndServe() bool {
	t, dir := tr.t, tr.path("authority")
	imported := fleetpki(t, dir, "import", "puppet", tr.path("ca"), "--name", "puppet.acme.test")
	if tr.refusal != "" {
		imported.fails(t, tr.refusal)
		tr.outcomes.add("not imported: " + tr.refusal)
		return false
	}
	require.Equal(t, tr.signer().otherText, strings.Contains(imported.ok(t)+imported.stderr, "Java would not find it on a CRL"), imported)
	tr.outcomes.add("imported")
	if tr.java != nil {
		tr.outcomes.add("judged by Java too")
	}
	ocsp := loopback(freePort(t))
	tr.responder, tr.fleet = "http://"+ocsp+"/ocsp", newFleet(t, dir, "--ocsp-listen", ocsp, "--request-rate", "0", "--autosign", "true")
	// Go cannot verify many of these chains. The judges get the server's certificate instead.
	tr.authority.tls = &tls.Config{InsecureSkipVerify: true}
	tr.authority.start(t)
	return true
}

func (tr *trial) files() (files []string) {
	for _, host := range tr.hosts {
		files = append(files, host.file)
	}
	return files
}

// served saves the bundle and CRLs that agents get now.
func (tr *trial) served(name string) trustFiles {
	return trustFiles{
		writeFile(tr.t, tr.dir, name+".pem", tr.authority.get(tr.t, bundlePath)),
		writeFile(tr.t, tr.dir, name+".crl", tr.authority.get(tr.t, crlPath)),
	}
}

// judgeFiles has OpenSSL and Java judge every host, and other certificates that must be valid.
func (tr *trial) judgeFiles(after string, trust trustFiles, others ...string) {
	want := map[string]string{}
	for _, file := range others {
		want[file] = valid
	}
	for _, host := range tr.hosts {
		want[host.file] = host.want
	}
	require.Equal(tr.t, want, opensslVerdicts(tr.t, trust, slices.Collect(maps.Keys(want))...), "OpenSSL, after %s", after)
	for _, host := range tr.hosts {
		if host.javaMayMiss() {
			delete(want, host.file)
		}
	}
	for file, verdict := range want {
		if tr.java != nil {
			require.Equal(tr.t, verdict, tr.java.verdict(tr.t, trust, "", file), "Java on %s, after %s", filepath.Base(file), after)
		}
	}
}

// judge asks everyone, in every way, about every host.
func (tr *trial) judge(after string) {
	t, trust := tr.t, tr.served("served")
	c := tls.Client(dialPort(t, tr.authority.port), tr.authority.tls)
	require.NoError(t, c.HandshakeContext(t.Context()))
	require.NoError(t, c.Close())
	tr.judgeFiles(after, trust, writeFile(t, tr.dir, "listener.pem", encodePEM("CERTIFICATE", c.ConnectionState().PeerCertificates[0].Raw)))
	for _, host := range tr.hosts {
		about := fmt.Sprintf(" on %s, after %s", host.name, after)
		require.Equal(t, host.want, listenerVerdict(t, tr.authority, host.pair(t)), "the listener"+about)
		require.Equal(t, host.want, opensslOCSPVerdict(t, trust, tr.responder, host.issuer, host.file), "OpenSSL's OCSP"+about)
		if tr.java != nil {
			require.Equal(t, host.want, tr.java.verdict(t, trust, tr.responder, host.file), "Java's OCSP"+about)
		}
	}
}

func (host *judgedHost) pair(t *testing.T) *tls.Certificate {
	t.Helper()
	key, err := x509.ParsePKCS8PrivateKey(firstBlock(t, readFile(t, host.keyFile)))
	require.NoError(t, err)
	return &tls.Certificate{Certificate: [][]byte{firstBlock(t, readFile(t, host.file))}, PrivateKey: key}
}

func encodePEM(label string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: label, Bytes: der}))
}

// enrolTwo enrols two hosts under the first CA in the file issuer. It revokes the second, and an older host.
func (tr *trial) enrolTwo(prefix, issuer, older string) {
	t, names := tr.t, []string{prefix + ".acme.test", prefix + "-doomed.acme.test"}
	for i, name := range names {
		host := &judgedHost{name: name, file: tr.path(name), keyFile: tr.keys.hosts[i].file, issuer: issuer, want: valid}
		key, err := x509.ParsePKCS8PrivateKey(firstBlock(t, readFile(t, host.keyFile)))
		require.NoError(t, err)
		request, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: pkix.Name{CommonName: name}}, key)
		require.NoError(t, err)
		r := tr.authority.call(t, http.MethodPut, requestPath+name, encodePEM("CERTIFICATE REQUEST", request))
		require.Equal(t, http.StatusOK, r.status, r.body)
		writeFile(t, tr.dir, name, tr.authority.get(t, certificatePath+name))
		tr.hosts = append(tr.hosts, host)
	}
	tr.cli(t, "revoke", names[1], older).ok(t)
	states := tr.states(t)
	for _, host := range tr.hosts {
		if host.name == names[1] || host.name == older {
			host.want = revoked
		}
		require.Equal(t, host.want, strings.Replace(states[host.name], "signed", valid, 1), "the list's state of %s", host.name)
	}
}

// rootKey returns the flag that brings the root's key, unless the authority signs with that key.
func (tr *trial) rootKey() []string {
	if len(tr.cas) == 1 {
		return nil
	}
	return []string{"--root-key", tr.cas[0].key.file}
}

// extend goes through the signer's parent where the root cannot do it.
func (tr *trial) extend() {
	t, old := tr.t, tr.authority.get(tr.t, bundlePath)
	direct := tr.cli(t, append([]string{"ca", "extend", "--ttl", "25y"}, tr.rootKey()...)...)
	if len(tr.cas) <= 2 {
		direct.ok(t)
	} else {
		direct.fails(t, "send that CA a request made with --csr")
		tr.cli(t, "ca", "extend", "--csr", tr.path("issuer.csr")).ok(t)
		parent := tr.cas[len(tr.cas)-2]
		openssl(t, tr.dir, fmt.Sprintf("x509 -req -in @issuer.csr -copy_extensions copyall -days 9000 -out @issuer.pem -CA %s -CAkey %s -set_serial %s %s",
			parent.signsAs, parent.key.file, tr.signer().serial, tr.signing(parent.key)))
		tr.cli(t, "ca", "extend", "--chain", tr.path("issuer.pem")).ok(t)
	}
	require.True(t, parseCertificate(t, tr.authority.get(t, bundlePath)).NotAfter.After(parseCertificate(t, old).NotAfter))
}

// retire cuts off the first so many hosts, which are the old CA's, and judges them for the last time.
func (tr *trial) retire(veterans int) {
	t, before := tr.t, tr.served("unretired")
	waitFor(t, "the authority to move", func() bool {
		r := tr.cli(t, append([]string{"ca", "rotate", "retire"}, tr.rootKey()...)...)
		r.fails(t, "pass --force")
		return strings.Contains(r.stderr, "kept.acme.test")
	}, tr.authority.daemon)
	tr.cli(t, append([]string{"ca", "rotate", "retire", "--force"}, tr.rootKey()...)...).ok(t)

	// A client that keeps the old CAs must learn from the root's new CRL alone that they are over.
	const begin = "-----BEGIN"
	oldCRLs, newCRLs := readFile(t, before.crls), tr.authority.get(t, crlPath)
	writeFile(t, tr.dir, filepath.Base(before.crls), oldCRLs[:strings.LastIndex(oldCRLs, begin)]+newCRLs[strings.LastIndex(newCRLs, begin):])
	for _, host := range tr.hosts[:veterans] {
		host.want, host.javaMissesCRL = revoked, host.javaMissesCRL || len(tr.cas) > 1 && tr.cas[0].otherText
		require.Regexp(t, "^revoked$|unknown certificate authority|bad certificate", listenerVerdict(t, tr.authority, host.pair(t)), host.name)
	}
	tr.judgeFiles("retire, for a client that has the old bundle", before)
	tr.hosts = tr.hosts[veterans:]
}

// export judges what Puppet Server would get, which signs with plain RSA keys only.
func (tr *trial) export(after, signerKind string) {
	t, dir := tr.t, tr.path("exported-"+after)
	switch r := tr.cli(t, "export", "puppet", dir); signerKind {
	case rsaKey:
		r.ok(t)
	case pssKey, boundPSSKey:
		r.fails(t, "for RSA-PSS alone")
		return
	default:
		r.fails(t, "Puppet Server signs only with RSA")
		return
	}
	for _, host := range tr.hosts {
		require.Equal(t, readFile(t, host.file), readFile(t, filepath.Join(dir, "signed", host.name+".pem")))
	}
	tr.judgeFiles("the export after "+after, cadirTrust(dir))
	tr.outcomes.add("exported after " + after)
}
