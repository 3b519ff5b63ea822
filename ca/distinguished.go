package ca

import (
	"bytes"
	"encoding/asn1"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
)

const tagVisibleString, tagUniversalString = 26, 28

// stringTypes are the encodings of ASN.1's strings, by tag.
var stringTypes = map[int]encoding.Encoding{
	asn1.TagUTF8String: encoding.Nop, asn1.TagPrintableString: encoding.Nop, asn1.TagIA5String: encoding.Nop,
	asn1.TagNumericString: encoding.Nop, asn1.TagGeneralString: encoding.Nop, tagVisibleString: encoding.Nop,
	asn1.TagT61String:  charmap.ISO8859_1,
	asn1.TagBMPString:  unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM),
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
	return lowerASCII(strings.Join(words, " "))
}
