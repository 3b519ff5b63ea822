package peerid

import (
	"crypto/sha256"
	"crypto/x509"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

const scheme = "fleetpki"

// Authority is the name that only an authority's certificate has. A host name
// would prove nothing, since any node certificate can front a server.
func Authority() *url.URL { return &url.URL{Scheme: scheme, Host: "authority"} }

// MasterSign is the name in the certificate that vouches for Salt's master_sign key.
func MasterSign() *url.URL { return &url.URL{Scheme: scheme, Host: "master-sign"} }

// SaltMaster is the name in the certificate that vouches for the key of a fleet's only Salt master.
func SaltMaster() *url.URL { return &url.URL{Scheme: scheme, Host: "salt-master"} }

// Successor is the name in the certificate by which a CA vouches for the one that takes its place.
func Successor() *url.URL { return &url.URL{Scheme: scheme, Host: "successor"} }

// Member is the name in the certificate of an admin or a frontend.
func Member(role, name string) *url.URL {
	return &url.URL{Scheme: scheme, Host: role, Path: "/" + name}
}

// MemberName returns the name that [Member] was given for the holder of cert.
func MemberName(cert *x509.Certificate) string {
	if len(cert.URIs) == 0 {
		return cert.Subject.CommonName
	}
	return strings.TrimPrefix(Plain(cert.URIs[0]).Path, "/")
}

// IdentityAdmin is the name of an admin that an identity of the policy vouches for. No token can give
// a name with a colon, and no identity has one, so such an admin passes for nobody else.
func IdentityAdmin(identity, user string) string { return identity + ":" + user }

// IsIdentityAdmin reports whether an admin's name is of that form. Its certificates are never renewed.
func IsIdentityAdmin(name string) bool { return strings.Contains(name, ":") }

// OfIdentityAdmin reports whether cert is such an admin's.
func OfIdentityAdmin(cert *x509.Certificate) bool {
	return slices.ContainsFunc(cert.URIs, func(uri *url.URL) bool { return Reserved(uri) && IsIdentityAdmin(Plain(uri).Path) })
}

// Reserved reports whether uri has the scheme of these names.
func Reserved(uri *url.URL) bool { return uri.Scheme == scheme }

// Plain returns the name that uri stands for. Under a CA that may certify
// only other hosts in a URI, a certificate has that name in the fragment.
func Plain(uri *url.URL) *url.URL {
	if !Reserved(uri) || uri.Fragment == "" {
		return uri
	}
	host, _, _ := strings.Cut(uri.Fragment, "/")
	return &url.URL{Scheme: scheme, Host: host, Path: uri.Fragment[len(host):]}
}

// Has reports whether cert bears name.
func Has(cert *x509.Certificate, name *url.URL) bool {
	return slices.ContainsFunc(cert.URIs, func(uri *url.URL) bool { return Plain(uri).String() == name.String() })
}

// Pin names a CA and its successors.
type Pin = [sha256.Size]byte

// WantsSuccession is the ALPN name by which a client asks to be shown the succession in the handshake. It is never
// negotiated. A client of an earlier release refuses a server that shows a retired CA's key anywhere, so it must get none.
const WantsSuccession = "fleetpki-succession"

// linkTTL only has to be positive, since nobody looks at a link's dates.
const linkTTL = 24 * time.Hour

// fleetRoot matches the names that fleetpki and Puppet give a root which they make for
// one CA. The root signs that name into each CA under it, so none of them can change the outcome.
var fleetRoot = regexp.MustCompile(`^(fleetpki root [a-z2-7]{8}|Puppet (Enterprise )?Root CA: .+|Puppet CA: .+|Puppet Enterprise CA generated .+)$`)

// GuestName is the name that `init --csr` asks for, given the id of the new key. It identifies
// a CA whose root is somebody else's, even if that root is another fleet's.
func GuestName(issuerID string) string { return "fleetpki issuer " + issuerID[:8] }

func ownsRoot(root, issuer *x509.Certificate) bool {
	return ca.KeyHash(issuer) == ca.KeyHash(root) ||
		fleetRoot.MatchString(root.Subject.CommonName) && issuer.Subject.CommonName != GuestName(ca.IssuerID(issuer))
}

// PinOf returns the pin that names issuer, and whichever CAs succeed it under root.
func PinOf(root, issuer *x509.Certificate) Pin {
	if ownsRoot(root, issuer) {
		return ca.KeyHash(root)
	}
	return ofPair(root, issuer)
}

func ofPair(root, issuer *x509.Certificate) Pin {
	return sha256.Sum256(slices.Concat([]byte("fleetpki pin 1\n"), root.RawSubjectPublicKeyInfo, issuer.RawSubjectPublicKeyInfo))
}

// Link has the CA that steps down vouch for the one that takes over. The link has no
// host name and is no CA's certificate, so it is good for nothing else.
func Link(old *ca.Issuer, next *x509.Certificate, now time.Time) (*x509.Certificate, error) {
	return old.Issue(ca.Subject{Name: "fleetpki successor", PublicKey: next.PublicKey, URI: Successor()}, ca.Server, now, linkTTL)
}

// PinNames reports whether p names issuer, a CA that the caller has seen to lead to root.
// shown are certificates from an unverified server, among which is the succession in its order.
func PinNames(p Pin, root, issuer *x509.Certificate, shown []*x509.Certificate) bool {
	if PinOf(root, issuer) == p || ofPair(root, issuer) == p {
		return true
	}
	// Only the keys of these count: any other field could be made up.
	var line []*x509.Certificate
	if ca.KeyHash(root) == p {
		line = append(line, root)
	}
	for _, cert := range shown {
		// A CA is no link, whatever name it asked its parent for.
		isLink := !cert.IsCA && Has(cert, Successor())
		if ofPair(root, cert) == p || isLink && len(line) > 0 && ca.SignedBy(cert, line[len(line)-1]) {
			line = append(line, cert)
		}
	}
	return slices.ContainsFunc(line, func(cert *x509.Certificate) bool { return ca.KeyHash(cert) == ca.KeyHash(issuer) })
}

// Pins returns each pin by which a host can know a fleet with these issuers. One that was
// taken before a rotation is among them, as is one that was worked out from a later CA.
func Pins(root *x509.Certificate, issuers, succession []*x509.Certificate) []Pin {
	var pins []Pin
	if slices.ContainsFunc(issuers, func(issuer *x509.Certificate) bool { return PinNames(ca.KeyHash(root), root, issuer, succession) }) {
		pins = append(pins, ca.KeyHash(root))
	}
	for _, cert := range slices.Concat(issuers, succession) {
		if pin := ofPair(root, cert); !slices.Contains(pins, pin) {
			pins = append(pins, pin)
		}
	}
	return pins
}
