package saltdoctor

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/cli/doctor"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/saltwiretest"
)

func (s *site) level(check string) doctor.Level {
	findings := s.diagnose()
	if i := slices.IndexFunc(findings, func(f doctor.Finding) bool { return f.Check == check }); i >= 0 {
		return findings[i].Level
	}
	return ""
}

func TestMasterFingerIsCheckedWithEveryHashType(t *testing.T) {
	// The first bytes that Python's hashlib gives for the line between the first and the last.
	const text = "-----BEGIN PUBLIC KEY-----\nAAAA\n-----END PUBLIC KEY-----\n"
	for name, start := range map[string]string{
		"md5":      "ae:5b:46:8c:77:07",
		"sha1":     "11:a6:2f:cb:de:da",
		"sha224":   "9d:fc:34:d7:4e:ff",
		"sha256":   "46:77:94:2d:fa:3e",
		"sha384":   "32:f8:09:1d:78:8c",
		"sha512":   "ba:a0:64:39:2e:1b",
		"sha3_224": "31:35:a6:8c:90:ec",
		"sha3_256": "97:3c:56:1f:c6:4d",
		"sha3_384": "d0:63:fb:4d:4c:af",
		"sha3_512": "f3:47:af:d4:43:48",
		"blake2b":  "9f:27:63:ca:1f:54",
		"blake2s":  "52:4a:a4:39:3a:ad",
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			hashType := "hash_type: " + name + "\n"
			s.write("minion", hashType+"master_finger: "+keystore.Fingerprint(s.text(otherKey())))
			s.write("minion", hashType+settingIn.FindStringSubmatch(s.onlyFault("master-finger").Fix)[1])
			assert.Equal(t, doctor.LevelOK, s.level("master-finger"))

			e := exam{}
			e.settings.FingerHash = name
			assert.Contains(t, e.fingerprints(text), start)
		})
	}
}

func TestAFingerprintOfTheWholeFileIsExplained(t *testing.T) {
	s := newSite(t)
	s.write("minion", "master_finger: "+strings.ReplaceAll(fmt.Sprintf("% x", sha256.Sum256([]byte(s.read("master.pub")))), " ", ":"))
	fault := s.onlyFault("master-finger")
	assert.Contains(t, fault.Cause, "Salt 3008")
	s.write("minion", settingIn.FindStringSubmatch(fault.Fix)[1])
	assert.Equal(t, doctor.LevelOK, s.level("master-finger"))
}

func TestAHashTypeThatSaltCannotUseIsAFault(t *testing.T) {
	for _, name := range []string{"SHA256", "sha-256", "shake_128", "null"} {
		s := newSite(t)
		finger := "\nmaster_finger: " + keystore.Fingerprint(s.read("master.pub"))
		s.write("minion", "hash_type: "+name+finger)
		s.write("minion", settingIn.FindStringSubmatch(s.onlyFault("hash-type").Fix)[1]+finger)
		assert.Empty(t, faults(s.diagnose()), name)
	}
}

func TestAMasterFingerThatWasNotCheckedIsNeverOK(t *testing.T) {
	for config, want := range map[string]doctor.Level{
		"":                                    doctor.LevelWarning,
		"id: web1":                            "",
		"master_finger: sdb://vault/finger":   doctor.LevelUnknown,
		"master_finger: ['aa:bb', 'cc:dd']":   doctor.LevelFault,
		"master_finger: x\nhash_type: sdb://": doctor.LevelUnknown,
	} {
		s := newSite(t)
		s.write("minion", config)
		assert.Equal(t, want, s.level("master-finger"), config)
	}
	s := newSite(t)
	s.configError = errors.New("it is not YAML")
	assert.Equal(t, doctor.LevelUnknown, s.onlyFault("master-finger").Level)
}

func TestAKeyThatIsClosedToUsIsUnknown(t *testing.T) {
	if os.Geteuid() <= 0 {
		t.Skip("no file mode keeps this user out")
	}
	s := newSite(t)
	require.NoError(t, os.Chmod(s.path("pki/minion.pem"), 0))
	assert.Equal(t, doctor.LevelUnknown, s.onlyFault("minion-key").Level)
}

func TestAdviceForAStockMasterHasTheFingerprintThatItShows(t *testing.T) {
	s := newSite(t)
	s.fake.State = saltwiretest.Pending
	s.write("minion", "hash_type: md5")
	fix := s.onlyFault("key-pending").Fix
	assert.Contains(t, fix, "--fingerprint "+keystore.Fingerprint(s.read("pki/minion.pub"))+" web1")
	assert.Regexp(t, `by hash_type md5, ([0-9a-f]{2}:){15}[0-9a-f]{2}\)`, fix)
}
