package state

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"slices"
	"sync"
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

// A long CRL is kept, sent and served in pages, each known by its SHA-256. The signer adds new
// entries at the end, so one list differs from the next in its first page and its last few, and
// only those are written, sent, checked and encoded again. Nothing here relies on that, though:
// any list can follow any other.
const (
	// lineBytes is how much of a CRL one line of PEM holds. Pages are whole lines, so that each has a text of its own.
	lineBytes = 48
	// The first page changes with each list, so it is small. A list that fits into it is stored without pages.
	firstPageBytes = 64 * lineBytes
	// The text of a page fills one TLS record.
	pageBytes = 252 * lineBytes

	crlBegins, crlEnds = "-----BEGIN X509 CRL-----\n", "-----END X509 CRL-----\n"
)

// page is a stretch of a CRL in DER. Lists that have it in common share it.
type page struct {
	der    []byte
	digest [sha256.Size]byte
	// text returns its lines of PEM.
	text func() []byte
}

// newPage copies der, since a page may long outlive the list that it came with.
func newPage(der []byte) *page {
	der = slices.Clone(der)
	return &page{der, sha256.Sum256(der), sync.OnceValue(func() []byte {
		text := make([]byte, 0, base64.StdEncoding.EncodedLen(len(der))+len(der)/lineBytes+1)
		for line := range slices.Chunk(der, lineBytes) {
			text = append(base64.StdEncoding.AppendEncode(text, line), '\n')
		}
		return text
	})}
}

// List is the latest CRL of a CA. It never changes once made.
type List struct {
	// RevocationList has only the number and the dates.
	*x509.RevocationList
	Revoked int
	// Revision is how far into the log the list reaches.
	Revision uint64
	// TTL is the --crl-ttl that it was signed for, or zero.
	TTL time.Duration

	pages []*page
}

// cutList returns the list of a CRL in DER. It takes the pages that have not changed from previous, which may be nil.
func cutList(der []byte, previous *List) (*List, error) {
	outline, entries, err := ca.OutlineCRL(der)
	if err != nil {
		return nil, err
	}
	outline.Raw = nil
	return &List{RevocationList: outline, Revoked: entries, pages: cutPages(der, previous)}, nil
}

func cutPages(der []byte, previous *List) (pages []*page) {
	for size := firstPageBytes; len(der) > 0; size = pageBytes {
		part := der[:min(size, len(der))]
		p := previous.page(len(pages))
		if p == nil || !bytes.Equal(p.der, part) {
			p = newPage(part)
		}
		pages, der = append(pages, p), der[len(part):]
	}
	return pages
}

// page returns nil if there is no such page, or no list.
func (l *List) page(n int) *page {
	if l == nil || n >= len(l.pages) {
		return nil
	}
	return l.pages[n]
}

// Raw returns a copy of the CRL in DER.
func (l *List) Raw() []byte {
	parts := make([][]byte, len(l.pages))
	for n, p := range l.pages {
		parts[n] = p.der
	}
	return bytes.Join(parts, nil)
}

// WithRaw returns the number and the dates with a copy of the CRL in DER.
func (l *List) WithRaw() *x509.RevocationList {
	return &x509.RevocationList{Raw: l.Raw(), Number: l.Number, ThisUpdate: l.ThisUpdate, NextUpdate: l.NextUpdate}
}

// EndsSoon reports whether the list is so near its end that someone must act. That is early, because agents
// must fetch a successor in time. A short list is replaced after a quarter of its life, so it is late at half.
func (l *List) EndsSoon(now time.Time) bool {
	horizon := 365 * 24 * time.Hour
	if l.TTL > 0 {
		horizon = min(horizon, l.TTL/2)
	}
	return !l.NextUpdate.IsZero() && l.NextUpdate.Sub(now) < horizon
}

// CRLText is the CRLs of a chain in PEM, with the time from which this process served them.
type CRLText struct {
	Since time.Time

	lists  [][]*page
	digest func() []byte
}

// textOf returns the text of a Trust's lists, in the order of its bundle.
func textOf(t *Trust) CRLText {
	var text CRLText
	for _, cert := range t.Chain.Certificates() {
		text.lists = append(text.lists, t.Lists[ca.IssuerID(cert)].pages)
	}
	text.digest = sync.OnceValue(func() []byte {
		hash := sha256.New()
		for _, part := range text.Parts() {
			hash.Write(part)
		}
		return hash.Sum(nil)
	})
	return text
}

// Parts returns the text in pieces, which must not be changed.
func (t CRLText) Parts() (parts [][]byte) {
	for _, pages := range t.lists {
		parts = append(slices.Grow(parts, len(pages)+2), []byte(crlBegins))
		for _, p := range pages {
			parts = append(parts, p.text())
		}
		parts = append(parts, []byte(crlEnds))
	}
	return parts
}

// PEM returns a copy of the text.
func (t CRLText) PEM() []byte { return bytes.Join(t.Parts(), nil) }

// Size returns the length of the text.
func (t CRLText) Size() (size int) {
	for _, part := range t.Parts() {
		size += len(part)
	}
	return size
}

// Digest returns the SHA-256 of the text.
func (t CRLText) Digest() []byte { return t.digest() }

// after readies the text to be served from now on, unless it is the same as previous.
func (t CRLText) after(previous CRLText, now time.Time) CRLText {
	if slices.EqualFunc(t.lists, previous.lists, func(a, b []*page) bool {
		return slices.EqualFunc(a, b, func(p, q *page) bool { return p.digest == q.digest })
	}) {
		return previous
	}
	t.Since = now
	return t
}
