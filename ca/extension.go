package ca

import (
	"crypto/x509/pkix"
	"encoding/asn1"
	"slices"
)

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
