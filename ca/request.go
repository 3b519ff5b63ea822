package ca

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	// MaxRequestSize is the most bytes that a request may have in PEM.
	MaxRequestSize = 64 << 10
	// MaxAltNames is the most alt names that a certificate may have.
	MaxAltNames = 100
)

var (
	// ErrInvalidName means that a certname or alt name is malformed.
	ErrInvalidName = errors.New("invalid name")
	// ErrInvalidRequest means that a request can never be signed.
	ErrInvalidRequest = errors.New("invalid certificate request")
	// ErrNotAllowed means that a sound request asks for more than a Policy grants.
	ErrNotAllowed = errors.New("not allowed")
)

var (
	oidCommonName        = asn1.ObjectIdentifier{2, 5, 4, 3}
	oidChallengePassword = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 9, 7}
)

// Request is a certificate request from a Puppet agent.
type Request struct {
	Subject
	// DER is the request as it was submitted.
	DER []byte
	// AutoRenew is set by agents that renew their own certificate.
	AutoRenew bool
	// ChallengePassword may be a secret. It never enters a certificate.
	ChallengePassword string

	csr *x509.CertificateRequest
}

// ParseRequest reads the PEM that was submitted for name, and refuses anything
// that no Policy could allow.
func ParseRequest(name string, text []byte) (*Request, error) {
	if err := CheckName(name); err != nil {
		return nil, err
	}
	if len(text) > MaxRequestSize {
		return nil, invalidRequest("it is over the limit of %d KiB; ask for fewer or shorter extensions", MaxRequestSize>>10)
	}
	block, rest := pem.Decode(textfile.Normalize(text))
	if block == nil || !strings.HasSuffix(block.Type, "CERTIFICATE REQUEST") {
		return nil, invalidRequest("no whole CERTIFICATE REQUEST block was found; send the request in PEM")
	}
	if second, _ := pem.Decode(rest); second != nil {
		return nil, invalidRequest("more than one PEM block was sent; send the request alone")
	}
	request, err := DecodeRequest(block.Bytes)
	if err != nil {
		return nil, err
	}
	if err := request.vet(name); err != nil {
		return nil, err
	}
	return request, nil
}

// DecodeRequest reads a request that ParseRequest has passed before. It checks nothing.
func DecodeRequest(der []byte) (*Request, error) {
	csr, err := x509.ParseCertificateRequest(der)
	if err != nil {
		cause := err.Error()
		// The decoder's own errors are dumps of its structures.
		if strings.HasPrefix(cause, "asn1:") {
			cause = "not PKCS#10"
		}
		return nil, invalidRequest("it cannot be decoded (%s); make a new one, for an agent with `puppet ssl clean`", cause)
	}
	attributes := textAttributes(csr.Raw)
	return &Request{
		Subject: Subject{
			Name:       csr.Subject.CommonName,
			PublicKey:  csr.PublicKey,
			AltNames:   AltNames{csr.DNSNames, csr.IPAddresses},
			Extensions: puppetExtensions(csr.Extensions),
		},
		DER:               csr.Raw,
		AutoRenew:         attributes[oidAutoRenew.String()] == "true",
		ChallengePassword: attributes[oidChallengePassword.String()],
		csr:               csr,
	}, nil
}

// ParseKeyRequest reads a request in DER of which only the key matters, and
// checks that its sender holds that key.
func ParseKeyRequest(der []byte) (*x509.CertificateRequest, error) {
	request, err := DecodeRequest(der)
	if err != nil {
		return nil, err
	}
	if err := request.vetKey(); err != nil {
		return nil, err
	}
	return request.csr, nil
}

func invalidRequest(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalidRequest, fmt.Sprintf(format, args...))
}

func (r *Request) vet(name string) error {
	commonNames := 0
	for _, part := range r.csr.Subject.Names {
		if part.Type.Equal(oidCommonName) {
			commonNames++
		}
	}
	if commonNames != 1 || r.Name != name {
		return invalidRequest("it was sent for %q but its subject is %.300q; make one whose only CN is the certname", name, r.csr.Subject.String())
	}
	if err := r.vetExtensions(); err != nil {
		return err
	}
	return r.vetKey()
}

func (r *Request) vetKey() error {
	// The size comes first: it bounds the cost of checking the signature.
	if err := checkPublicKey(r.PublicKey); err != nil {
		return invalidRequest("%v", err)
	}
	if r.csr.SignatureAlgorithm == x509.MD5WithRSA {
		return invalidRequest("it is signed with MD5; make one signed with SHA-256")
	}
	if r.csr.CheckSignature() != nil {
		return invalidRequest("its signature does not verify with its own key; make a new one, for an agent with `puppet ssl clean`")
	}
	return nil
}

func (r *Request) vetExtensions() error {
	for _, extension := range r.csr.Extensions {
		switch {
		case extension.Id.Equal(oidSubjectAltName):
			if err := r.vetAltNames(extension.Value); err != nil {
				return err
			}
		case extension.Id.Equal(oidCLIAuth):
			return invalidRequest("it asks for pp_cli_auth, which would make it an admin; use `fleetpki token create --role admin` for that")
		case !isPuppetExtension(extension.Id):
			return invalidRequest("it asks for extension %.100s, which is not Puppet's; remove it from csr_attributes.yaml", extension.Id.String())
		case !utf8.ValidString(extensionText(extension.Value)):
			return invalidRequest("extension %.100s is not UTF-8 text; correct it in csr_attributes.yaml", extension.Id.String())
		}
	}
	return nil
}

func (r *Request) vetAltNames(der []byte) error {
	var all []asn1.RawValue
	if _, err := asn1.Unmarshal(der, &all); err != nil || len(all) != len(r.AltNames.DNS)+len(r.AltNames.IPs) {
		return invalidRequest("it has an alt name that is neither a DNS name nor an IP address; remove it from dns_alt_names")
	}
	if len(all) > MaxAltNames {
		return invalidRequest("it has %d alt names and the limit is %d; shorten dns_alt_names", len(all), MaxAltNames)
	}
	for _, name := range r.AltNames.DNS {
		if err := checkDNSName(name); err != nil {
			return invalidRequest("dns_alt_names has an %v", err)
		}
	}
	return nil
}

// rawRequest is PKCS#10 with the attributes within reach, which crypto/x509 neither reads nor writes as text.
type rawRequest struct {
	Info struct {
		Version, Subject, PublicKey asn1.RawValue
		Attributes                  []asn1.RawValue `asn1:"tag:0"`
	}
	Algorithm asn1.RawValue
	Signature asn1.BitString
}

// textAttributes returns the first value of each attribute, by dotted OID. Go's
// own parser drops these, as agents tag them PrintableString whatever they hold.
func textAttributes(der []byte) map[string]string {
	var request rawRequest
	if _, err := asn1.Unmarshal(der, &request); err != nil {
		return nil
	}
	found := map[string]string{}
	for _, raw := range slices.Backward(request.Info.Attributes) {
		var attribute struct {
			Type   asn1.ObjectIdentifier
			Values []asn1.RawValue `asn1:"set"`
		}
		if _, err := asn1.Unmarshal(raw.FullBytes, &attribute); err == nil && len(attribute.Values) > 0 {
			found[attribute.Type.String()] = string(attribute.Values[0].Bytes)
		}
	}
	return found
}

// Policy says which of the risky parts of a request may be signed. The zero
// Policy allows none.
type Policy struct {
	// AltNames let a certificate pass for other servers, such as "puppet".
	AltNames bool
	// AuthorizationExtensions can match rules in Puppet's auth.conf.
	AuthorizationExtensions bool
}

// Check returns an ErrNotAllowed if s asks for more than p grants.
func (p Policy) Check(s Subject) error {
	if others := s.AltNames.Besides(s.Name).Labelled(); len(others) > 0 && !p.AltNames {
		return fmt.Errorf("%w: %s asks for the alt names %s, with which it could pass for those servers; if that is right, run `fleetpki sign --allow-alt-names %[2]s`",
			ErrNotAllowed, s.Name, strings.Join(others, ", "))
	}
	for _, extension := range s.Extensions {
		if extension.IsAuthorization() && !p.AuthorizationExtensions {
			return fmt.Errorf("%w: %s asks for the authorization extension %s; reject it, or start the authority with --allow-authorization-extensions",
				ErrNotAllowed, s.Name, extension.Name())
		}
	}
	return nil
}

// RedactRequest returns a request in DER without its challengePassword, and
// reports whether it had one. Fleets keep shared secrets there, while a waiting
// request is public.
//
// The signature is zeroed too, because it would let anyone test guesses at the
// password. So the result passes [DecodeRequest], but no longer [ParseRequest].
// A request without a password, or that cannot be decoded, is returned as it is.
func RedactRequest(der []byte) (redacted []byte, changed bool) {
	var request rawRequest
	if _, err := asn1.Unmarshal(der, &request); err != nil {
		return der, false
	}
	count := len(request.Info.Attributes)
	request.Info.Attributes = slices.DeleteFunc(request.Info.Attributes, func(raw asn1.RawValue) bool {
		var attribute struct{ Type asn1.ObjectIdentifier }
		_, err := asn1.Unmarshal(raw.FullBytes, &attribute)
		return err == nil && attribute.Type.Equal(oidChallengePassword)
	})
	if len(request.Info.Attributes) == count {
		return der, false
	}
	request.Signature.Bytes = make([]byte, len(request.Signature.Bytes))
	redacted, _ = asn1.Marshal(request) // Raw values and a bit string always encode.
	return redacted, true
}

// ParseWaitingRequest reads the PEM that a CA serves as the waiting request of
// name. If that was redacted, it looks for the original among copies, which are
// the host's own, in PEM. signed says that the result is the request as its
// sender signed it. Otherwise nothing proves it, and its fingerprint is not the one on record.
func ParseWaitingRequest(name string, served []byte, copies ...[]byte) (request *Request, signed bool, err error) {
	if request, err = ParseRequest(name, served); err == nil {
		return request, true, nil
	}
	block, _ := pem.Decode(served)
	if block == nil {
		return nil, false, err
	}
	for _, text := range copies {
		if own, err := ParseRequest(name, text); err == nil {
			if der, _ := RedactRequest(own.DER); bytes.Equal(der, block.Bytes) {
				return own, true, nil
			}
		}
	}
	if request, _ = DecodeRequest(block.Bytes); request == nil || request.Name != name || len(bytes.Trim(request.csr.Signature, "\x00")) > 0 {
		return nil, false, err
	}
	return request, false, nil
}

// AddAttributes adds text attributes, such as a challengePassword, to a request in DER.
// It signs the request again with key, so the request must name SHA-256.
func AddAttributes(der []byte, attributes []Extension, key crypto.Signer) ([]byte, error) {
	var request rawRequest
	if _, err := asn1.Unmarshal(der, &request); err != nil {
		return nil, err
	}
	for _, attribute := range attributes {
		encoded, err := asn1.Marshal(struct {
			Type   asn1.ObjectIdentifier
			Values []string `asn1:"set"`
		}{attribute.OID, []string{attribute.Value}})
		if err != nil {
			return nil, err
		}
		request.Info.Attributes = append(request.Info.Attributes, asn1.RawValue{FullBytes: encoded})
	}
	// DER orders a set, and a verifier may encode it afresh.
	slices.SortFunc(request.Info.Attributes, func(a, b asn1.RawValue) int { return bytes.Compare(a.FullBytes, b.FullBytes) })
	info, err := asn1.Marshal(request.Info)
	if err != nil {
		return nil, err
	}
	signature, err := crypto.SignMessage(key, rand.Reader, info, crypto.SHA256)
	if err != nil {
		return nil, err
	}
	request.Signature = asn1.BitString{Bytes: signature, BitLength: 8 * len(signature)}
	return asn1.Marshal(request)
}
