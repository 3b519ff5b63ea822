package bootstrap

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"maps"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

// newRequest returns in DER the request that an agent would make.
func newRequest(name string, altNames []string, a attributes, key crypto.Signer) ([]byte, error) {
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: name}, SignatureAlgorithm: x509.ECDSAWithSHA256}
	if _, isRSA := key.Public().(*rsa.PublicKey); isRSA {
		template.SignatureAlgorithm = x509.SHA256WithRSA
	}
	if len(altNames) > 0 {
		names := ca.SortAltNames(append(slices.Clip(altNames), name))
		template.DNSNames, template.IPAddresses = names.DNS, names.IPs
	}
	for _, extension := range a.extensions {
		value, err := asn1.MarshalWithParams(extension.Value, "utf8")
		if err != nil {
			return nil, err
		}
		template.ExtraExtensions = append(template.ExtraExtensions, pkix.Extension{Id: extension.OID, Value: value})
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, template, key)
	if err != nil {
		return nil, fmt.Errorf("make a request with the host's key, which must be RSA or ECDSA: %w", err)
	}
	custom := a.custom
	if a.password != "" {
		custom = append(slices.Clip(custom), ca.Extension{OID: oidChallengePassword, Value: a.password})
	}
	return ca.AddAttributes(der, custom, key)
}

var (
	oidChallengePassword = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 9, 7}
	oidExtensionRequest  = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 9, 14}

	dottedOID   = regexp.MustCompile(`^[0-2](\.\d{1,9})+$`)
	rubyInteger = regexp.MustCompile(`^[-+]?(0b[01_,]+|0[0-7_,]+|0x[\da-fA-F_,]+|0|[1-9]([_,]?\d)*)$`)
	rubyFloat   = regexp.MustCompile(`^[-+]?\d+\.\d+$`)
)

// attributes are the content of csr_attributes.yaml.
type attributes struct {
	password           string
	custom, extensions []ca.Extension
}

func readAttributes(path string) (attributes, error) {
	if path == "" {
		return attributes{}, nil
	}
	text, err := textfile.ReadUTF8(path, ca.MaxRequestSize)
	if err != nil {
		return attributes{}, err
	}
	a, err := parseAttributes(text)
	if err != nil {
		return a, fmt.Errorf("%s: %w", path, err)
	}
	return a, nil
}

func parseAttributes(text []byte) (a attributes, err error) {
	var sections map[string]map[string]yaml.Node
	if err := yaml.Unmarshal(text, &sections); err != nil {
		// A type error quotes the value, which may be a secret.
		if _, quotes := errors.AsType[*yaml.TypeError](err); quotes {
			err = errors.New("write custom_attributes and extension_requests as maps, with each name once")
		}
		return a, err
	}
	for name, section := range sections {
		switch name {
		case "custom_attributes":
			a.custom, err = parseSection(section)
		case "extension_requests":
			a.extensions, err = parseSection(section)
		default:
			err = fmt.Errorf("%.40q is neither custom_attributes nor extension_requests; remove or indent it", name)
		}
		if err != nil {
			return a, err
		}
	}
	a.custom = slices.DeleteFunc(a.custom, func(e ca.Extension) bool {
		if e.OID.Equal(oidChallengePassword) {
			a.password = e.Value
		}
		return e.OID.Equal(oidChallengePassword)
	})
	if slices.ContainsFunc(slices.Concat(a.custom, a.extensions), func(e ca.Extension) bool { return token.Within(e.Value) }) {
		return a, errors.New("it holds a token that a request would publish; remove it, and use --token-file")
	}
	return a, nil
}

// parseSection sorts the entries, so that a repeated run makes the same request.
func parseSection(section map[string]yaml.Node) ([]ca.Extension, error) {
	var entries []ca.Extension
	for _, name := range slices.Sorted(maps.Keys(section)) {
		oid, value := parseOID(name), section[name]
		if value.Kind == yaml.AliasNode {
			value = *value.Alias
		}
		switch {
		case oid == nil:
			return nil, fmt.Errorf("%.40q is not a name that Puppet knows; write one such as pp_role, or a dotted OID", name)
		case oid.Equal(oidExtensionRequest):
			return nil, fmt.Errorf("%s is the attribute that carries extensions; list them under extension_requests", name)
		case value.Kind != yaml.ScalarNode:
			return nil, fmt.Errorf("%s holds a list or map; give it one value", name)
		}
		entries = append(entries, ca.Extension{OID: oid, Value: agentText(value)})
	}
	return entries, nil
}

// parseOID returns nil for an unknown name.
func parseOID(name string) (oid asn1.ObjectIdentifier) {
	if name == "challengePassword" {
		return oidChallengePassword
	}
	if dottedOID.MatchString(name) {
		for part := range strings.SplitSeq(name, ".") {
			number, _ := strconv.Atoi(part)
			oid = append(oid, number)
		}
		return oid
	}
	// What a host asks for is the authority's to refuse, so pp_cli_auth passes here.
	if extension, _ := ca.NewExtension(name, ""); strings.HasPrefix(name, "pp_") {
		return extension.OID
	}
	return nil
}

// agentText returns what an agent makes of a value: it reads YAML 1.1 and prints
// the result, so that a bare yes becomes true, and 1.10 becomes 1.1.
func agentText(node yaml.Node) string {
	text := node.Value
	if node.Style != 0 {
		return text
	}
	switch strings.ToLower(text) {
	case "yes", "true", "on":
		return "true"
	case "no", "false", "off":
		return "false"
	case "~", "null":
		return ""
	}
	if whole, ok := new(big.Int).SetString(strings.NewReplacer("_", "", ",", "").Replace(text), 0); ok && rubyInteger.MatchString(text) {
		return whole.String()
	}
	if number, err := strconv.ParseFloat(text, 64); err == nil && rubyFloat.MatchString(text) {
		if text = strconv.FormatFloat(number, 'f', -1, 64); !strings.Contains(text, ".") {
			text += ".0"
		}
	}
	return text
}
