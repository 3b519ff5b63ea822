package ca

import (
	"bytes"
	"encoding/asn1"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	utf16 "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"

	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

// maxNameLength keeps NAME.pem, and Puppet's temporary names for it, a valid file name.
const maxNameLength = 242

// CheckName reports whether name can be a certname. Puppet's rule is looser than
// that of DNS: underscores, one label, digits alone and long labels all work.
func CheckName(name string) error {
	if name == "ca" {
		return fmt.Errorf("%w: \"ca\" stands for the CA itself; set another certname", ErrInvalidName)
	}
	return checkLabels(name)
}

// CanHaveName reports whether a host may come in under name from another CA. Puppet Server
// signs names that [CheckName] refuses, such as one with a final dot, and keeps each in a file of that name.
func CanHaveName(name string) bool {
	unfit := func(r rune) bool { return !unicode.IsPrint(r) || r == utf8.RuneError || r == '/' || r == '\\' }
	return name != "ca" && strings.Trim(name, ".") != "" && len(name) <= maxNameLength && !strings.ContainsFunc(name, unfit)
}

// CheckAltName reports whether name is an IP address or a DNS name without wildcards.
func CheckAltName(name string) error {
	if net.ParseIP(name) != nil {
		return nil
	}
	return checkDNSName(name)
}

func checkDNSName(name string) error { return checkLabels(netaddr.FoldCase(name)) }

func checkLabels(name string) error {
	if len(name) > maxNameLength {
		return fmt.Errorf("%w: it has %d bytes and the limit is %d; use a shorter one", ErrInvalidName, len(name), maxNameLength)
	}
	if problem := labelProblem(name); problem != "" {
		return fmt.Errorf("%w: %q %s; use labels of a-z, 0-9, _ and -, joined by dots", ErrInvalidName, name, problem)
	}
	return nil
}

func labelProblem(name string) string {
	for _, r := range name {
		switch {
		case 'A' <= r && r <= 'Z':
			return "has upper-case letters"
		case !strings.ContainsRune("abcdefghijklmnopqrstuvwxyz0123456789_-.", r):
			return fmt.Sprintf("holds %q", r)
		}
	}
	if strings.HasPrefix(name, "-") {
		return "starts with a hyphen"
	}
	for label := range strings.SplitSeq(name, ".") {
		if label == "" {
			return "has an empty label"
		}
		if strings.HasSuffix(label, "-") {
			return "has a label that ends in a hyphen"
		}
	}
	return ""
}

// AltNames are the DNS names and addresses of a subject.
type AltNames struct {
	DNS []string
	IPs []net.IP
}

// SortAltNames splits names into addresses and DNS names, and drops repeats.
func SortAltNames(names []string) AltNames {
	var sorted AltNames
	seen := map[string]bool{}
	for _, name := range names {
		name = strings.ToLower(name)
		ip := net.ParseIP(name)
		if ip != nil {
			name = ip.String()
		}
		switch {
		case seen[name]:
		case ip != nil:
			sorted.IPs = append(sorted.IPs, ip)
		default:
			sorted.DNS = append(sorted.DNS, name)
		}
		seen[name] = true
	}
	return sorted
}

// Plain returns every name and address as bare text.
func (a AltNames) Plain() []string { return a.format("", "") }

// Labelled returns the names as Puppet prints them: "DNS:puppet", "IP:192.0.2.1".
func (a AltNames) Labelled() []string { return a.format("DNS:", "IP:") }

func (a AltNames) format(dnsLabel, ipLabel string) []string {
	names := make([]string, 0, len(a.DNS)+len(a.IPs))
	for _, name := range a.DNS {
		names = append(names, dnsLabel+name)
	}
	for _, ip := range a.IPs {
		names = append(names, ipLabel+ip.String())
	}
	return names
}

// Besides returns the names other than the DNS name own.
func (a AltNames) Besides(own string) AltNames {
	others := AltNames{IPs: a.IPs}
	for _, name := range a.DNS {
		if !strings.EqualFold(name, own) {
			others.DNS = append(others.DNS, name)
		}
	}
	return others
}

// with returns the names and the DNS name own, each once.
func (a AltNames) with(own string) AltNames {
	var all AltNames
	for _, name := range append(slices.Clip(a.DNS), own) {
		if !slices.ContainsFunc(all.DNS, func(kept string) bool { return strings.EqualFold(kept, name) }) {
			all.DNS = append(all.DNS, name)
		}
	}
	for _, ip := range a.IPs {
		if !slices.ContainsFunc(all.IPs, ip.Equal) {
			all.IPs = append(all.IPs, ip)
		}
	}
	return all
}

const tagVisibleString, tagUniversalString = 26, 28

// stringTypes are the encodings of ASN.1's strings, by tag.
var stringTypes = map[int]encoding.Encoding{
	asn1.TagUTF8String: encoding.Nop, asn1.TagPrintableString: encoding.Nop, asn1.TagIA5String: encoding.Nop,
	asn1.TagNumericString: encoding.Nop, asn1.TagGeneralString: encoding.Nop, tagVisibleString: encoding.Nop,
	asn1.TagT61String:  charmap.ISO8859_1,
	asn1.TagBMPString:  utf16.UTF16(utf16.BigEndian, utf16.IgnoreBOM),
	tagUniversalString: utf32.UTF32(utf32.BigEndian, utf32.IgnoreBOM),
}

// decodeString returns the text of an ASN.1 string of any type.
func decodeString(value asn1.RawValue) (string, bool) {
	decoder := stringTypes[value.Tag]
	if decoder == nil || value.Class != asn1.ClassUniversal || value.IsCompound {
		return "", false
	}
	text, err := decoder.NewDecoder().Bytes(value.Bytes)
	return string(text), err == nil
}

// SameName reports whether two distinguished names in DER are equal to OpenSSL. As RFC 5280
// asks, it ignores the type of each string, the case of its ASCII letters and extra spaces.
// Puppet Server writes its CA's name anew into each certificate, always in UTF-8.
func SameName(a, b []byte) bool {
	if bytes.Equal(a, b) {
		return true
	}
	first := canonicalName(a)
	return first != nil && slices.Equal(first, canonicalName(b))
}

// The name's ending tells encoding/asn1 that it is a set.
type attributeSET []struct {
	Type  asn1.ObjectIdentifier
	Value asn1.RawValue
}

// canonicalName returns a text for each part of a name, or nil if the name is malformed.
func canonicalName(der []byte) (parts []string) {
	var name []attributeSET
	if _, err := asn1.Unmarshal(der, &name); err != nil {
		return nil
	}
	for _, part := range name {
		var attributes []string
		for _, attribute := range part {
			value := "#" + string(attribute.Value.FullBytes)
			if text, ok := decodeString(attribute.Value); ok {
				value = "=" + foldASCII(text)
			}
			attributes = append(attributes, attribute.Type.String()+strconv.Quote(value))
		}
		slices.Sort(attributes)
		parts = append(parts, strings.Join(attributes, "+"))
	}
	return parts
}

func foldASCII(text string) string {
	words := strings.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune(" \t\n\v\f\r", r) })
	return netaddr.FoldCase(strings.Join(words, " "))
}
