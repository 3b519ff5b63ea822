package ca

import (
	"encoding/asn1"
	"slices"
)

// RedactRequest returns a request in DER without its challengePassword, and
// reports whether it had one. Fleets keep shared secrets there, while a waiting
// request is public.
//
// The signature is zeroed too, because it would let anyone test guesses at the
// password. So the result passes [DecodeRequest], but no longer [ParseRequest].
// A request without a password, or that cannot be decoded, is returned as it is.
func RedactRequest(der []byte) (redacted []byte, changed bool) {
	var request struct {
		Info struct {
			Version, Subject, PublicKey asn1.RawValue
			Attributes                  []asn1.RawValue `asn1:"tag:0"`
		}
		Algorithm asn1.RawValue
		Signature asn1.BitString
	}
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
