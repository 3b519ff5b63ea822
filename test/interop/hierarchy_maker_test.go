//go:build interop && linux

package interop

import (
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// pooledKey is made once and serves in many hierarchies, since RSA keys are slow to make.
type pooledKey struct{ kind, file string }

const (
	rsaKey, pssKey, ecKey, edKey = "RSA", "RSA-PSS", "EC", "ED25519"
	// boundPSSKey may sign only with SHA-384, and a salt of 32 bytes or more.
	boundPSSKey = "RSA-PSS -pkeyopt rsa_pss_keygen_md:sha384 -pkeyopt rsa_pss_keygen_mgf1_md:sha384 -pkeyopt rsa_pss_keygen_saltlen:32"
	// otherMask makes signatures that Go's RSA cannot check.
	otherMask = "-sha256 -sigopt rsa_padding_mode:pss -sigopt rsa_mgf1_md:sha512"
)

// keyPool has the keys of CAs, and those of hosts. A host that is revoked has one of
// its own, since a key that was revoked as compromised serves no other.
type keyPool struct{ cas, hosts, revoked []pooledKey }

func makeKeyPool(t *testing.T) keyPool {
	t.Helper()
	dir, count := t.TempDir(), 0
	generate := func(kinds ...string) (keys []pooledKey) {
		for _, kind := range kinds {
			count++
			file := filepath.Join(dir, fmt.Sprint(count))
			openssl(t, dir, "genpkey -out "+file+" -algorithm "+strings.Replace(kind, "P-", "-pkeyopt group:P-", 1))
			kind, _, _ = strings.Cut(kind, " P-")
			keys = append(keys, pooledKey{kind, file})
		}
		return keys
	}
	return keyPool{
		cas:     generate(rsaKey, rsaKey, rsaKey, rsaKey, rsaKey, pssKey, boundPSSKey, "EC P-256", "EC P-256", "EC P-384", "EC P-521", edKey),
		hosts:   generate(rsaKey, "EC P-256"),
		revoked: generate(rsaKey, "EC P-256"),
	}
}

// spelling is a name, and the string types that OpenSSL may write it in.
type spelling struct{ subject, mask string }

// madeCA is one CA of a hierarchy.
type madeCA struct {
	key  pooledKey
	file string
	// signsAs is the certificate that it signs with. It may spell the CA's name otherwise than file does.
	signsAs, serial string
	hasKeyID        bool
	// otherText is set if the two differ in capitals or spaces, and not only in string types.
	otherText bool
}

// hierarchy is a CA directory that the openssl command alone has made, by the throws of one seed.
type hierarchy struct {
	t    *testing.T
	dice *rand.Rand
	dir  string
	// organization begins every subject, or is empty.
	organization string
	// cas begins with the root.
	cas   []madeCA
	hosts []*judgedHost
	// refusal is what import must say, if it is not meant to take this hierarchy.
	refusal string
	// rootAllowsNoCA is set for a path length of 0.
	rootAllowsNoCA bool
}

func pick[T any](h *hierarchy, choices ...T) T { return choices[h.dice.IntN(len(choices))] }

func (h *hierarchy) oneIn(n int) bool { return h.dice.IntN(n) == 0 }

func (h *hierarchy) path(name string) string { return filepath.Join(h.dir, name) }

func (h *hierarchy) signer() madeCA { return h.cas[len(h.cas)-1] }

func makeHierarchy(t *testing.T, seed uint64, keys keyPool) *hierarchy {
	t.Helper()
	h := &hierarchy{t: t, dice: rand.New(rand.NewPCG(seed, 0)), dir: t.TempDir()}
	h.organization = pick(h, "", "/O=Acme Corp")
	depth := 1 + h.dice.IntN(4)
	for level, i := range h.dice.Perm(len(keys.cas))[:depth] {
		h.addCA(keys.cas[i], depth-level-1)
	}
	var inventory, index string
	for i, name := range []string{"kept", "doomed", "gone"} {
		host := &judgedHost{name: name + ".acme.test", want: valid, issuer: h.signer().file, javaMissesCRL: h.signer().otherText}
		pool := keys.hosts
		if name == "gone" {
			pool = keys.revoked
		}
		serial := h.addHost(host, pick(h, pool...), i)
		inventory += fmt.Sprintf("0x%s 2020-01-01T00:00:00UTC 2049-01-01T00:00:00UTC /CN=%s\n", serial, host.name)
		if name == "gone" {
			host.want = revoked
			index = fmt.Sprintf("R\t490101000000Z\t200101000000Z%s\t%s\tunknown\t/CN=gone\n", pick(h, "", ",keyCompromise"), serial)
		}
	}
	var bundle, crls string
	for _, ca := range slices.Backward(h.cas) {
		bundle += readFile(t, ca.file)
		crls += h.makeCRL(ca, index)
		index = ""
	}
	for name, text := range map[string]string{
		"ca_crt.pem": bundle, "ca_crl.pem": crls, "ca_key.pem": readFile(t, h.signer().key.file), "inventory.txt": inventory, "serial": "1000",
	} {
		writeFile(t, h.dir, "ca/"+name, text)
	}
	return h
}

func (h *hierarchy) spell(commonName string) spelling {
	const printable, teletex, bmp = "nombstr", "MASK:0x4", "MASK:0x800"
	return spelling{h.organization + "/CN=" + commonName, pick(h, "utf8only", "utf8only", printable, printable, teletex, bmp)}
}

// respell returns a name that RFC 5280 takes for the same.
func (h *hierarchy) respell(s spelling) spelling {
	s.mask = pick(h, s.mask, h.spell("").mask)
	s.subject = pick(h, strings.NewReplacer(), strings.NewReplacer("Acme", "ACME"), strings.NewReplacer(" ", "  ")).Replace(s.subject)
	return s
}

// serial is in hexadecimal. Those with different numbers differ.
func (h *hierarchy) serial(number int) string {
	return pick(h, "", "", "80", strings.Repeat("7E", 19), strings.Repeat("F1", 19), strings.Repeat("5A", 23)) + fmt.Sprintf("%02X", number)
}

// signing returns the options for one signature by key.
func (h *hierarchy) signing(key pooledKey) string {
	hash := pick(h, "-sha256", "-sha256", "-sha224", "-sha384", "-sha512")
	switch {
	case key.kind == edKey:
		return ""
	case key.kind == boundPSSKey:
		return "-sha384 -sigopt rsa_pss_saltlen:" + pick(h, "32", "48", "max")
	case key.kind == ecKey || key.kind == rsaKey && !h.oneIn(3):
		return hash
	default:
		return hash + " -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:" + pick(h, "digest", "max", "0", "20")
	}
}

// authorityKeyID returns the line with which something names its issuer.
func (h *hierarchy) authorityKeyID(issuer madeCA) string {
	forms := []string{"none", "issuer:always"}
	if issuer.hasKeyID {
		forms = append(forms, "keyid:always", "keyid:always,issuer:always")
	}
	return "authorityKeyIdentifier=" + pick(h, forms...)
}

// nameConstraints all leave room for hosts in acme.test.
func (h *hierarchy) nameConstraints() string {
	kinds := [][]string{
		{"permitted;DNS:acme.test", "permitted;DNS:.acme.test", "permitted;DNS:ACME.test,permitted;DNS:localhost"},
		{"excluded;DNS:other.test", "excluded;DNS:localhost"},
		{"permitted;IP:10.0.0.0/255.0.0.0", "excluded;IP:127.0.0.0/255.0.0.0", "excluded;IP:0.0.0.0/0.0.0.0,excluded;IP:::/::"},
		{"permitted;URI:.acme.test", "excluded;URI:.other.test"},
		{"excluded;dirName:other"},
		{"permitted;email:acme.test"},
	}
	if h.organization != "" {
		kinds = append(kinds, []string{"permitted;dirName:acme"})
	}
	var chosen []string
	for _, i := range h.dice.Perm(len(kinds))[:1+h.dice.IntN(4)] {
		chosen = append(chosen, pick(h, kinds[i]...))
	}
	return "nameConstraints=" + pick(h, "critical,", "") + strings.Join(chosen, ",")
}

// addCA adds a CA that will have so many others below it.
func (h *hierarchy) addCA(key pooledKey, below int) {
	level := len(h.cas)
	ca := madeCA{key: key, file: h.path(fmt.Sprintf("ca%d.pem", level)), serial: "0x" + h.serial(level+1), hasKeyID: !h.oneIn(4)}
	if h.oneIn(5) && level < 2 {
		// A root is its own issuer, so a CA below it with the same serial could not be revoked alone.
		if odd := pick(h, "0", "-"+ca.serial); level == 0 || odd != h.cas[0].serial {
			ca.serial = odd
		}
	}
	parent, options := ca, h.signing(key)
	if level > 0 {
		parent = h.signer()
		options = h.signing(parent.key)
		if parent.key.kind == rsaKey && h.oneIn(60) {
			options, h.refusal = otherMask, "same hash for its mask"
		}
		options += " -CA " + parent.signsAs + " -CAkey " + parent.key.file
	} else if key.kind == rsaKey && h.oneIn(3) {
		options = pick(h, "-md5", "-sha1", "-sha3-256", otherMask)
	}
	pathLength := pick(h, "", "", fmt.Sprint(",pathlen:", below), fmt.Sprint(",pathlen:", below+1))
	extensions := []string{
		"basicConstraints=" + pick(h, "critical,", "") + "CA:true" + pathLength,
		pick(h, "", "keyUsage=critical,keyCertSign,cRLSign", "keyUsage=digitalSignature,keyCertSign,cRLSign"),
		"subjectKeyIdentifier=none", h.authorityKeyID(parent),
	}
	if ca.hasKeyID {
		extensions[2] = "subjectKeyIdentifier=" + pick(h, "hash", "hash", fmt.Sprintf("0A0B0C0%d", level))
	}
	if h.oneIn(4) {
		extensions = append(extensions, h.nameConstraints())
	}
	if level == 0 && h.oneIn(6) {
		extensions, ca.hasKeyID = nil, false // That makes it version 1.
	} else if level == 0 {
		h.rootAllowsNoCA = pathLength == ",pathlen:0"
	}
	name := fmt.Sprintf(pick(h, "Acme CA %d", "Puppet CA: Acme %d", "Acme Société %d"), level)
	options += fmt.Sprintf(" -days %d -set_serial %s", 4000-level, ca.serial)
	spelled := h.spell(name)
	ca.signsAs = h.certify(ca.file, key, spelled, options, extensions)
	if h.oneIn(3) {
		other := h.respell(spelled)
		ca.signsAs, ca.otherText = h.certify(ca.file+".respelled", key, other, options, extensions), other.subject != spelled.subject
	}
	h.cas = append(h.cas, ca)
}

// addHost returns the serial. The first host's may be negative, which fleetpki could not revoke.
func (h *hierarchy) addHost(host *judgedHost, key pooledKey, number int) string {
	signer, serial, sign := h.signer(), h.serial(0x10+number), ""
	if number == 1 && h.oneIn(8) && len(h.cas) > 1 {
		serial = "00"
	}
	if number == 0 && h.refusal == "" && h.oneIn(60) {
		sign, h.refusal = "-", "its serial is negative"
	}
	var extensions []string
	if !h.oneIn(8) {
		extensions = []string{
			"subjectKeyIdentifier=" + pick(h, "hash", "none"), h.authorityKeyID(signer),
			pick(h, "", "basicConstraints=critical,CA:false"), pick(h, "", "subjectAltName=DNS:"+host.name),
			pick(h, "", "extendedKeyUsage=critical,serverAuth,clientAuth"),
		}
	}
	options := fmt.Sprintf("%s -CA %s -CAkey %s -days 900 -set_serial %s0x%s", h.signing(signer.key), signer.signsAs, signer.key.file, sign, serial)
	host.file = writeFile(h.t, h.dir, "ca/signed/"+host.name+".pem", "")
	h.certify(host.file, key, h.spell(host.name), options, extensions)
	host.keyFile = key.file
	h.hosts = append(h.hosts, host)
	return serial
}

// certify writes a certificate to file, and returns that.
func (h *hierarchy) certify(file string, key pooledKey, name spelling, options string, extensions []string) string {
	config := "[req]\ndistinguished_name=acme\nutf8=yes\nstring_mask=" + name.mask + "\n"
	if extensions != nil {
		config += "x509_extensions=extensions\n[extensions]\n" + strings.Join(extensions, "\n") + "\n"
	}
	h.t.Logf("%s: %s key, %v, %s %q", filepath.Base(file), key.kind, name, strings.ReplaceAll(options, h.dir, ""), extensions)
	config = writeFile(h.t, h.dir, "req.cnf", config+"[acme]\nO=Acme Corp\n[other]\nO=Other\n")
	args := []string{"req", "-new", "-x509", "-config", config, "-key", key.file, "-subj", name.subject, "-out", file}
	run(h.t, "openssl", append(args, strings.Fields(options)...)...).ok(h.t)
	return file
}

// makeCRL returns a list of what is in index. With no number, extension or reason it is of version 1.
func (h *hierarchy) makeCRL(ca madeCA, index string) string {
	config := "[ca]\ndefault_ca=own\n[own]\ndefault_md=default\ndefault_crl_days=900\ndatabase=" + writeFile(h.t, h.dir, "index", index) + "\n"
	if !h.oneIn(3) {
		config += "crlnumber=" + writeFile(h.t, h.dir, "number", pick(h, "00", "01", "7FFFFFFFFFFFFFFFFF")) + "\n"
		if id := h.authorityKeyID(ca); !strings.HasSuffix(id, "none") {
			config += "crl_extensions=extensions\n[extensions]\n" + id + "\n"
		}
	}
	options := h.signing(ca.key)
	if ca == h.signer() && ca.key.kind == rsaKey && h.refusal == "" && h.oneIn(60) {
		options, h.refusal = otherMask, "same hash for its mask"
	}
	writeFile(h.t, h.dir, "ca.cnf", config)
	as := pick(h, ca.file, ca.signsAs)
	_, extensions, _ := strings.Cut(config, "index\n")
	h.t.Logf("CRL of %s: %s %q", filepath.Base(as), options, extensions)
	return openssl(h.t, h.dir, "ca -gencrl -config @ca.cnf -cert "+as+" -keyfile "+ca.key.file+" "+strings.Replace(options, "-sha", "-md sha", 1))
}
