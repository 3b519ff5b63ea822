package saltdoctor

import (
	"crypto"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/cli/doctor"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/saltwiretest"
)

const verify = "verify_master_pubkey_sign: True\n"

func pkcs1(key *rsa.PrivateKey) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "RSA PUBLIC KEY", Bytes: x509.MarshalPKCS1PublicKey(&key.PublicKey)}))
}

func TestAHealthyMinionHasNoFault(t *testing.T) {
	for name, build := range map[string]func(*site){
		"plain":         func(*site) {},
		"first contact": func(s *site) { s.remove("pki/minion_master.pub") },
		"cached with CRLF": func(s *site) {
			s.write("pki/minion_master.pub", strings.ReplaceAll(s.read("master.pub"), "\n", "\r\n"))
		},
		"a spelling that this master reads": func(s *site) { s.write("pki/minion.pub", pkcs1(minionKey())) },
		"signed":                            func(s *site) { s.sign(crypto.SHA1); s.write("minion", verify) },
		"signed, settings inferred":         func(s *site) { s.sign(crypto.SHA1) },
		"signed, after a failover":          func(s *site) { s.sign(crypto.SHA1); s.write("pki/minion_master.pub", s.text(otherKey())) },
		"signed, cache empty":               func(s *site) { s.sign(crypto.SHA1); s.write("pki/minion_master.pub", "") },
		"SHA-224, settings inferred":        func(s *site) { s.sign(crypto.SHA224); s.fake.Hash = crypto.SHA224 },
		"an unused master_sign.pub":         func(s *site) { s.write("pki/master_sign.pub", s.text(otherKey())); s.write("minion", "id: web1") },
		"master_finger":                     func(s *site) { s.write("minion", "master_finger: "+keystore.Fingerprint(s.read("master.pub"))) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			build(s)
			findings := s.diagnose()
			require.Empty(t, faults(findings))
			assert.Contains(t, findings[len(findings)-1].Cause, "the minion's crypto library")
			assert.Equal(t, []string{s.read("pki/minion.pub")}, s.signIns())
		})
	}
}

func TestEachFaultGivesOneFindingAndItsFixCuresIt(t *testing.T) {
	run := (*site).runCommands
	accept := func(s *site, _ doctor.Finding) { s.fake.State = saltwiretest.Accepted }
	fetch := func(s *site, _ doctor.Finding) { s.write("pki/master_sign.pub", s.text(signingKey())) }
	configure := func(s *site, f doctor.Finding) { s.write("minion", settingIn.FindStringSubmatch(f.Fix)[1]) }
	file := func(name string, text func(*site) string) func(*site) {
		return func(s *site) { s.write(name, text(s)) }
	}
	other := func(s *site) string { return s.text(otherKey()) }
	empty := func(*site) string { return "" }
	refused := func(claims ...Claim) func(*site) {
		return func(s *site) { s.fake.State, s.claims = saltwiretest.Rejected, claims }
	}
	own, err := keystore.ParseKey([]byte(newSite(t).text(minionKey())))
	require.NoError(t, err)
	finger := keystore.Fingerprint(own.Text)

	tests := []struct {
		name, check, fix string
		signIns          int
		build            func(*site)
		cure             func(*site, doctor.Finding)
	}{
		{"stale cache", "master-key-stale", "rm ", 0, file("pki/minion_master.pub", other), run},
		{"stale cache, not accepted", "master-key-stale", "rm ", 0, func(s *site) {
			s.write("pki/minion_master.pub", other(s))
			s.fake.State = saltwiretest.Pending
		}, func(s *site, f doctor.Finding) {
			run(s, f)
			accept(s, s.onlyFault("key-pending"))
		}},
		{"relabelled cache", "master-key-spelling", "rm ", 1, file("pki/minion_master.pub", func(*site) string { return pkcs1(masterKey()) }), run},
		{"empty cache", "master-key-unreadable", "rm ", 0, file("pki/minion_master.pub", empty), run},
		{"halves of two keys", "minion-key-pair", "openssl rsa", 0, file("pki/minion.pub", other), run},
		{"empty minion.pub", "minion-key", "openssl rsa", 0, file("pki/minion.pub", empty), run},
		{"indented", "minion-key-spelling", "openssl rsa", 0,
			file("pki/minion.pub", func(*site) string { return "  " + strings.ReplaceAll(own.Text, "\n", "\n  ") }), run},
		{"on one line", "minion-key-spelling", "openssl rsa", 0,
			file("pki/minion.pub", func(*site) string { return strings.ReplaceAll(own.Text, "\n", `\n`) }), run},
		{"a BOM that the master cannot read", "minion-key-spelling", "salt-key -d web1", 1,
			func(s *site) { s.write("pki/minion.pub", "\ufeff"+own.Text); refused()(s) },
			func(s *site, f doctor.Finding) { run(s, f); accept(s, f) }},
		{"blank lines that the master cannot read", "minion-key-spelling", "salt-key -d web1", 1,
			func(s *site) { s.write("pki/minion.pub", "\n"+own.Text); refused()(s) },
			func(s *site, f doctor.Finding) { run(s, f); accept(s, f) }},
		{"pending", "key-pending", "accept --fingerprint " + finger + " web1", 1, func(s *site) { s.fake.State = saltwiretest.Pending }, accept},
		{"pending after a failover", "key-pending", "salt-key -a web1", 1, func(s *site) {
			s.sign(crypto.SHA1)
			s.write("pki/minion_master.pub", other(s))
			s.fake.State = saltwiretest.Pending
		}, accept},
		{"refused, with no authority", "key-refused", "salt-key -f web1", 1, refused(), accept},
		{"rejected", "key-rejected", "clean --kind salt web1", 1, refused(Claim{"rejected", own.Identity, finger}), accept},
		{"rebuilt", "key-denied", "accept --fingerprint " + finger, 1,
			refused(Claim{"rejected", "older", "01"}, Claim{"accepted", "old", "02"}, Claim{"denied", own.Identity, finger}), accept},
		{"respelled", "key-respelled", "clean --kind salt web1", 1, refused(Claim{"accepted", own.Identity, "02"}), accept},
		{"corrupt on the master", "master-copy", "fleetpki status", 1, refused(Claim{"accepted", own.Identity, finger}), accept},
		{"full", "master-full", "max_minions", 1, func(s *site) { s.fake.State = saltwiretest.Full }, accept},
		{"another signing key", "signature-key", "Copy the fleet's master_sign.pub", 1,
			func(s *site) { s.sign(crypto.SHA1); s.write("pki/master_sign.pub", other(s)) }, fetch},
		{"signed without the newline", "signature-newline", "openssl dgst -sha1", 1, func(s *site) {
			s.write("master.pub", strings.TrimSpace(s.read("master.pub")))
			s.sign(crypto.SHA1)
			s.write("master.pub", s.text(masterKey()))
		}, run},
		{"signed with the newline", "signature-newline", "openssl dgst -sha1", 1,
			func(s *site) { s.sign(crypto.SHA1); s.write("master.pub", strings.TrimSpace(s.read("master.pub"))) }, run},
		{"signed with the other hash", "signature-hash", "openssl dgst -sha1", 1, func(s *site) { s.sign(crypto.SHA224) }, run},
		{"no signing key", "signing-key", "Copy the fleet's master_sign.pub", 0,
			func(s *site) { s.sign(crypto.SHA1); s.write("minion", verify); s.remove("pki/master_sign.pub") }, fetch},
		{"no signing key, settings inferred", "signing-key", "Copy the fleet's master_sign.pub", 1,
			func(s *site) { s.sign(crypto.SHA1); s.remove("pki/master_sign.pub") }, fetch},
		{"only the master signs", "minion-not-verifying", "verify_master_pubkey_sign: True", 1,
			func(s *site) { s.sign(crypto.SHA1); s.write("minion", "id: web1") }, configure},
		{"only the minion verifies", "master-not-signing", "master_sign_pubkey: True", 1,
			func(s *site) { fetch(s, doctor.Finding{}); s.write("minion", verify) }, configure},
		{"master_finger", "master-finger", "master_finger: ", 1, func(s *site) { s.write("minion", "master_finger: "+finger) }, configure},
		{"a master without SHA-224", "signing-algorithm", "PKCS1v15-SHA1", 0,
			func(s *site) { s.write("minion", "signing_algorithm: PKCS1v15-SHA224") }, configure},
		{"a mistyped id", "minion-id", "--name web2", 0,
			func(s *site) { s.write("minion", "{}"); s.write("minion_id", "web2\r\n") }, func(s *site, _ doctor.Finding) { s.id = "web2" }},
		{"a wrong X9.31 signature", "master-reply", "master.pem matches master.pub", 1,
			func(s *site) {
				s.fake.Edit = func(load *saltwiretest.Load) { load.Sig = append(load.Sig, 0) }
			}, func(s *site, _ doctor.Finding) { s.fake.Edit = nil }},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			s := newSite(t)
			tt.build(s)
			fault := s.onlyFault(tt.check)
			assert.Contains(t, fault.Fix, tt.fix)
			assert.Len(t, s.signIns(), tt.signIns)
			tt.cure(s, fault)
			assert.Empty(t, faults(s.diagnose()))
		})
	}
}

func TestSilenceIsNeverRetried(t *testing.T) {
	for name, answers := range map[string]int{"every worker": 0, "the last worker": workers - 1, "only the sign-in": workers} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			sound := saltwiretest.Start(t, saltwiretest.Config{Key: masterKey()})
			taken := make(chan struct{}, 100)
			address := saltwiretest.Listen(t, func(conn net.Conn) {
				taken <- struct{}{}
				if len(taken) <= answers {
					relay(conn, sound.Address)
				} else {
					swallow(conn)
				}
			})
			findings, err := Diagnose(t.Context(), Options{Master: address, PKIDir: s.path("pki"), ID: s.id, Workers: workers, Timeout: time.Minute})
			require.NoError(t, err)
			found := faults(findings)
			require.Len(t, found, 1)
			assert.Equal(t, "master-silent", found[0].Check)
			assert.Equal(t, answers == workers, strings.Contains(found[0].Fix, "chmod 644 minions/web1"))
			assert.Len(t, taken, answers+1)
		})
	}
}

func TestTextStaysText(t *testing.T) {
	s := newSite(t)
	s.id, s.fake.State = "-w*,$(id)", saltwiretest.Pending
	fix := s.onlyFault("key-pending").Fix
	assert.Contains(t, fix, ` -- '-w*,$(id)'`)
	assert.Contains(t, fix, `salt-key -a '[-]w[*]?$(id)'`)

	s.fake.Raw = []byte("\xab; rm -r\n\x1b[J")
	fault := s.onlyFault("master-reply")
	assert.Contains(t, fault.Cause, `"; rm -r\n\x1b[J"`)
	assert.NotContains(t, fault.Fix, "rm")
}

func TestAWrongDirectoryIsOneFault(t *testing.T) {
	s := newSite(t)
	s.write("minion", verify)
	require.NoError(t, os.RemoveAll(s.path("pki")))
	s.onlyFault("minion-key")
	assert.NoDirExists(t, s.path("pki"))
}
