package ca

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/hex"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// Subject is what a certificate says about its holder.
type Subject struct {
	// Name is the common name.
	Name       string
	PublicKey  crypto.PublicKey
	AltNames   AltNames
	Extensions []Extension
	// URI names a role of fleetpki's own. No request can ask for one.
	URI *url.URL
	// OCSPURL, if set, is where others may ask whether the certificate still holds.
	OCSPURL string
	// CRLURL, if set, is where others may fetch the CRL of the certificate's issuer.
	CRLURL string
}

// SubjectOf returns the subject that a renewal of cert would have. It leaves
// out the URI: a role is granted afresh, never copied.
func SubjectOf(cert *x509.Certificate) Subject {
	return Subject{
		Name:       cert.Subject.CommonName,
		PublicKey:  cert.PublicKey,
		AltNames:   AltNames{cert.DNSNames, cert.IPAddresses},
		Extensions: puppetExtensions(cert.Extensions),
	}
}

// HasCLIAuth reports whether s carries pp_cli_auth with the value "true".
func (s Subject) HasCLIAuth() bool {
	return slices.ContainsFunc(s.Extensions, func(e Extension) bool { return e.OID.Equal(oidCLIAuth) && e.Value == "true" })
}

// Fingerprint returns the SHA-256 of a certificate or request as Puppet prints it.
func Fingerprint(der []byte) string {
	sum := sha256.Sum256(der)
	return FormatDigest(sum[:])
}

// FormatDigest returns upper-case hex pairs joined by colons.
func FormatDigest(digest []byte) string {
	return strings.ReplaceAll(fmt.Sprintf("% X", digest), " ", ":")
}

// SameFingerprint compares fingerprints as people paste them: in either case,
// with or without colons and the label that Puppet or OpenSSL puts first.
func SameFingerprint(a, b string) bool {
	digestA, err := hex.DecodeString(textfile.BareDigest(a))
	return err == nil && len(digestA) > 0 && textfile.BareDigest(a) == textfile.BareDigest(b)
}

var (
	puppetArc        = asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1}
	registeredArc    = under(puppetArc, 1)
	privateArc       = under(puppetArc, 2)
	authorizationArc = under(puppetArc, 3)

	oidAutoRenew      = under(authorizationArc, 2)
	oidCLIAuth        = under(authorizationArc, 39)
	oidSubjectAltName = asn1.ObjectIdentifier{2, 5, 29, 17}
)

// registeredNames are the members of registeredArc, from 1.
var registeredNames = []string{
	"uuid", "instance_id", "image_name", "preshared_key", "cost_center", "product", "project",
	"application", "service", "employee", "created_by", "environment", "role", "software_version",
	"department", "cluster", "provisioner", "region", "datacenter", "zone", "network",
	"securitypolicy", "cloudplatform", "apptier", "hostname", "owner",
}

var authorizationNames = map[int]string{1: "authorization", 2: "auth_auto_renew", 13: "auth_role", 39: "cli_auth"}

func under(arc asn1.ObjectIdentifier, member int) asn1.ObjectIdentifier {
	return append(slices.Clip(arc), member)
}

func isUnder(oid, arc asn1.ObjectIdentifier) bool {
	return len(oid) > len(arc) && oid[:len(arc)].Equal(arc)
}

// Extension is one of Puppet's certificate extensions: a trusted fact.
type Extension struct {
	OID   asn1.ObjectIdentifier
	Value string
}

// CLIAuth is the extension that makes its holder an admin of the Puppet CA API.
func CLIAuth() Extension { return Extension{oidCLIAuth, "true"} }

// MaxExtensionValue bounds, in bytes, a value that NewExtension takes.
const MaxExtensionValue = 1024

// NewExtension returns the extension that has one of Puppet's short names, or a dotted OID under
// Puppet's arcs. It refuses pp_cli_auth, which would make an admin of a host.
func NewExtension(name, value string) (Extension, error) {
	e := Extension{Value: value}
	if oid, err := x509.ParseOID(name); err == nil {
		der, _ := oid.MarshalBinary() // It cannot fail.
		der, _ = asn1.Marshal(asn1.RawValue{Tag: asn1.TagOID, Bytes: der})
		_, _ = asn1.Unmarshal(der, &e.OID) // One that is too large stays nil, and is refused below.
	}
	short, _ := strings.CutPrefix(name, "pp_")
	if i := slices.Index(registeredNames, short); i >= 0 && short != name {
		e.OID = under(registeredArc, i+1)
	}
	for member, known := range authorizationNames {
		if "pp_"+known == name {
			e.OID = under(authorizationArc, member)
		}
	}
	switch {
	case !isPuppetExtension(e.OID):
		return e, fmt.Errorf("%.80q is no Puppet extension; use a short name such as pp_role, or an OID under %s", name, privateArc)
	case e.OID.Equal(oidCLIAuth):
		return e, errors.New("pp_cli_auth would make an admin of a host; use `fleetpki token create --role admin` for that")
	case len(value) > MaxExtensionValue || !utf8.ValidString(value) || strings.ContainsFunc(value, unicode.IsControl):
		return e, fmt.Errorf("the value of %s must be UTF-8 text of up to %d bytes, without control characters", e.Name(), MaxExtensionValue)
	}
	return e, nil
}

// Name returns Puppet's short name for the extension, or else its dotted OID.
func (e Extension) Name() string {
	if len(e.OID) == len(registeredArc)+1 {
		member := e.OID[len(e.OID)-1]
		if isUnder(e.OID, registeredArc) && member >= 1 && member <= len(registeredNames) {
			return "pp_" + registeredNames[member-1]
		}
		if name, ok := authorizationNames[member]; ok && e.IsAuthorization() {
			return "pp_" + name
		}
	}
	return e.OID.String()
}

// IsAuthorization reports whether Puppet's auth.conf may grant rights by this extension.
func (e Extension) IsAuthorization() bool { return isUnder(e.OID, authorizationArc) }

func (e Extension) encode() (pkix.Extension, error) {
	value, err := asn1.Marshal(asn1.RawValue{Tag: asn1.TagUTF8String, Bytes: []byte(e.Value)})
	return pkix.Extension{Id: e.OID, Value: value}, err
}

func isPuppetExtension(oid asn1.ObjectIdentifier) bool {
	return isUnder(oid, registeredArc) || isUnder(oid, privateArc) || isUnder(oid, authorizationArc)
}

func puppetExtensions(all []pkix.Extension) []Extension {
	var found []Extension
	for _, extension := range all {
		if isPuppetExtension(extension.Id) {
			found = append(found, Extension{extension.Id, extensionText(extension.Value)})
		}
	}
	return found
}

// extensionText unwraps a string of any type, as Puppet does. Anything else is Puppet 3's form: the bare text.
func extensionText(value []byte) string {
	var wrapped asn1.RawValue
	if rest, err := asn1.Unmarshal(value, &wrapped); err == nil && len(rest) == 0 {
		if text, ok := decodeString(wrapped); ok {
			return text
		}
	}
	return string(value)
}

// KeyType is an algorithm and a size.
type KeyType string

// The key types that a CA can be made with.
const (
	ECP256  KeyType = "ec-p256"
	ECP384  KeyType = "ec-p384"
	RSA2048 KeyType = "rsa-2048"
	RSA3072 KeyType = "rsa-3072"
	RSA4096 KeyType = "rsa-4096"

	// DefaultKeyType is RSA because Puppet Server cannot take an ECDSA CA back.
	DefaultKeyType = RSA3072
)

const minRSABits, maxRSABits = 2048, 8192

var (
	curves  = map[KeyType]elliptic.Curve{ECP256: elliptic.P256(), ECP384: elliptic.P384()}
	rsaBits = map[KeyType]int{RSA2048: 2048, RSA3072: 3072, RSA4096: 4096}
)

// ParseKeyType reads the name of a key type, in any letter case.
func ParseKeyType(name string) (KeyType, error) {
	t := KeyType(strings.ToLower(name))
	if curves[t] == nil && rsaBits[t] == 0 {
		return "", fmt.Errorf("unknown key type %q; use %s, %s, %s, %s or %s", name, ECP256, ECP384, RSA2048, RSA3072, RSA4096)
	}
	return t, nil
}

// Generate makes a private key of this type.
func (t KeyType) Generate() (crypto.Signer, error) {
	t, err := ParseKeyType(string(t))
	if err != nil {
		return nil, err
	}
	if curve := curves[t]; curve != nil {
		return ecdsa.GenerateKey(curve, rand.Reader)
	}
	return rsa.GenerateKey(rand.Reader, rsaBits[t])
}

// KeyTypeOf names the type of a key, which need not be one that Generate makes.
func KeyTypeOf(key crypto.PublicKey) KeyType {
	switch key := key.(type) {
	case *rsa.PublicKey:
		return KeyType(fmt.Sprintf("rsa-%d", key.N.BitLen()))
	case *ecdsa.PublicKey:
		return KeyType(fmt.Sprintf("ec-p%d", key.Params().BitSize))
	default:
		return "unknown"
	}
}

// SameKey reports whether a and b are the same public key.
func SameKey(a, b crypto.PublicKey) bool {
	key, ok := a.(interface{ Equal(crypto.PublicKey) bool })
	return ok && key.Equal(b)
}

func checkPublicKey(key crypto.PublicKey) error {
	switch key := key.(type) {
	case *rsa.PublicKey:
		if bits := key.N.BitLen(); bits < minRSABits || bits > maxRSABits {
			return fmt.Errorf("its RSA key has %d bits; make one of %d to %d", bits, minRSABits, maxRSABits)
		}
	case *ecdsa.PublicKey:
		if !slices.Contains([]elliptic.Curve{elliptic.P256(), elliptic.P384(), elliptic.P521()}, key.Curve) {
			return fmt.Errorf("its key is on curve %s; use P-256, P-384 or P-521", key.Params().Name)
		}
	default:
		return errors.New("its key is neither RSA nor ECDSA; make one of those")
	}
	return nil
}
