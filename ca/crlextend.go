package ca

import (
	"bytes"
	"crypto/x509"
	"time"

	"golang.org/x/crypto/cryptobyte"
	tags "golang.org/x/crypto/cryptobyte/asn1"
)

// CRLExtendable reports whether a list from now may be made by [Issuer.ExtendCRL]. The first of each day
// is not, so that entries which have expired drop out, and those which were dated back get their true dates.
func CRLExtendable(previous *x509.RevocationList, now time.Time) bool {
	const day = 24 * time.Hour
	thisUpdate := now.Add(-Backdate)
	return !thisUpdate.Before(previous.ThisUpdate) && thisUpdate.Truncate(day).Equal(previous.ThisUpdate.Truncate(day))
}

// ExtendCRL signs a list that has the entries of previous as they are, and then those of revoked that it lacks or
// has with another reason. So most of a long list's bytes stay where they were. Only the number, the dates and
// Raw of previous are read, and the caller vouches that this CA signed it. A zero nextUpdate gives SignCRL's lifetime.
func (i *Issuer) ExtendCRL(revoked []Revoked, previous *x509.RevocationList, now, nextUpdate time.Time) ([]byte, error) {
	if nextUpdate.IsZero() {
		nextUpdate = i.usualCRLEnd(now)
	}
	thisUpdate := now.Add(-Backdate)
	_, _, held, ok := splitCRL(previous.Raw)
	if !ok {
		return nil, errMalformedCRL
	}
	added, err := encodeEntries(crlEntries(revoked, previous, thisUpdate))
	if err != nil {
		return nil, err
	}
	entries, ok := mergeEntries(held, added)
	if !ok {
		return nil, errMalformedCRL
	}
	return i.signList(unsignedCRL{nextNumber(previous, now), thisUpdate, nextUpdate, entries})
}

// mergeEntries returns the stretches of held and of added that make up the next list. Both are entries in DER.
func mergeEntries(held, added cryptobyte.String) (stretches [][]byte, ok bool) {
	var entry, serial, extensions cryptobyte.String
	wanted := map[string][]byte{} // the extensions, which hold the reason, by serial
	var endsIn [256]bool          // spares the map nearly all entries of a long list
	for rest := added; !rest.Empty(); {
		if !readEntry(&rest, &entry, &serial) || !readReason(entry, &extensions) {
			return nil, false
		}
		wanted[string(serial)], endsIn[serial[len(serial)-1]] = extensions, true
	}
	for rest := held; !rest.Empty(); {
		before := len(held) - len(rest)
		if !readEntry(&rest, &entry, &serial) {
			return nil, false
		}
		if !endsIn[serial[len(serial)-1]] {
			continue
		}
		switch reason, isWanted := wanted[string(serial)]; {
		case !isWanted:
		case readReason(entry, &extensions) && bytes.Equal(extensions, reason):
			delete(wanted, string(serial))
		default:
			stretches, held = append(stretches, held[:before]), rest
		}
	}
	stretches = append(stretches, held)
	for rest := added; readEntry(&rest, &entry, &serial); added = rest {
		if _, isWanted := wanted[string(serial)]; isWanted {
			stretches = append(stretches, added[:len(added)-len(rest)])
		}
	}
	return stretches, true
}

// readEntry reads the serial of the next entry, and leaves what follows that in fields.
func readEntry(entries, fields, serial *cryptobyte.String) bool {
	return entries.ReadASN1(fields, tags.SEQUENCE) && fields.ReadASN1(serial, tags.INTEGER) && !serial.Empty()
}

// readReason finds the extensions among the fields after a serial, of which the first is the date.
func readReason(fields cryptobyte.String, extensions *cryptobyte.String) bool {
	var date cryptobyte.String
	var tag tags.Tag
	ok := fields.ReadAnyASN1(&date, &tag)
	*extensions = fields
	return ok
}
