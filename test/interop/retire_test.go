//go:build interop && linux

package interop

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOpenSSLRefusesARetiredCA(t *testing.T) {
	for _, how := range []string{"--root-key", "--crl", "--no-revoke"} {
		t.Run(how, func(t *testing.T) {
			f, dir := startFleet(t, "--key-type", "ec-p256"), t.TempDir()
			// An extension leaves two certificates for one key, with one serial. OpenSSL reads the first of each file.
			old := []string{writeFile(t, dir, "first.pem", readFile(t, f.authority.bundle))}
			f.cli(t, "ca", "extend", "--ttl", "30y").ok(t)
			old = append(old, writeFile(t, dir, "extended.pem", readFile(t, f.authority.bundle)))
			f.cli(t, "ca", "rotate", "publish").ok(t)
			f.cli(t, "ca", "rotate", "activate").ok(t)
			waitFor(t, "all to move", func() bool { return len(f.showCA(t).Dependents) == 0 }, f.authority.daemon)
			key := filepath.Join(dir, "root-key.pem")
			require.NoError(t, os.Rename(filepath.Join(f.authority.dir, "root-key.pem"), key))
			for _, path := range old {
				f.cli(t, "ca", "rotate", "retire", "--force").fails(t, fmt.Sprintf("%X", parseCertificate(t, readFile(t, path)).SerialNumber))
				opensslVerify(t, path, f.authority).ok(t)
			}

			bundle, crl := readFile(t, f.authority.bundle), filepath.Join(dir, "root.crl")
			writeFile(t, dir, "root.pem", bundle[strings.LastIndex(bundle, "-----BEGIN"):])
			writeFile(t, dir, "index", "")
			writeFile(t, dir, "config", fmt.Sprintf("[ca]\ndefault_ca=c\n[c]\ndatabase=%s/index\ncrlnumber=%[1]s/number\ndefault_md=sha256\ndefault_crl_days=900\nunique_subject=no\n", dir))
			const root = "ca -config @config -cert @root.pem -keyfile @root-key.pem "
			args := []string{"ca", "rotate", "retire", how}
			switch how {
			case "--root-key":
				args = append(args, key)
			case "--crl":
				writeFile(t, dir, "number", "7FFFFFFFFFFF\n")
				args = append(args, crl)
				openssl(t, dir, root+"-gencrl -out @root.crl")
				f.cli(t, args...).fails(t, "must revoke")
				openssl(t, dir, root+"-revoke "+old[0])
				openssl(t, dir, root+"-gencrl -out @root.crl")
			}
			f.cli(t, args...).ok(t)
			if how == "--root-key" {
				// The root's own database knows neither the number of the list that was signed here, nor what that revokes.
				writeFile(t, dir, "number", "00\n")
				openssl(t, dir, root+"-gencrl -out @root.crl")
				r := f.cli(t, "ca", "crl", crl)
				r.fails(t, "a higher number")
				writeFile(t, dir, "number", regexp.MustCompile(`write (\w+) into`).FindStringSubmatch(r.stderr)[1]+"\n")
				openssl(t, dir, root+"-gencrl -out @root.crl")
				f.cli(t, "ca", "crl", crl).fails(t, "leaves out the retired CA")
				openssl(t, dir, root+"-revoke "+old[0])
				writeFile(t, dir, "unnumbered", strings.Replace(readFile(t, dir+"/config"), "crlnumber=", "unused=", 1))
				openssl(t, dir, strings.Replace(root, "@config", "@unnumbered", 1)+"-gencrl -out @root.crl")
				f.cli(t, "ca", "crl", crl).fails(t, "a higher number")
				openssl(t, dir, root+"-gencrl -out @root.crl")
				assert.Contains(t, f.cli(t, "ca", "crl", crl).ok(t), "Installed")
			}
			for _, path := range old {
				if r := opensslVerify(t, path, f.authority); how == "--no-revoke" {
					r.ok(t)
				} else {
					assert.Contains(t, r.stdout+r.stderr, "certificate revoked")
				}
			}
			opensslVerify(t, writeFile(t, dir, "host.pem", f.enrol(t, f.authority, "web1")), f.authority).ok(t)
		})
	}
}
