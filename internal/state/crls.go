package state

import (
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"iter"
	"math/big"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// The record under crlsKey is a CRLSet, in which a long list has the digests of its pages in place of
// its DER. Format 1 has every list in DER, which is read as it is, and cut when the set is next written.

func crlPageKey(issuerID string, n int) string {
	return fmt.Sprintf("%s%s/%06x", crlPagePrefix, issuerID, n)
}

// StoredCRLs returns the set of CRLs without the pages of the long ones.
func (v *View) StoredCRLs() *pb.CRLSet { return get[pb.CRLSet](v, crlsKey) }

// CRLs returns the latest CRLs, each in DER.
func (v *View) CRLs() *pb.CRLSet {
	set := v.StoredCRLs()
	for _, crl := range set.GetCrls() {
		if crl.GetPages() != nil {
			crl.Der, crl.Pages = (&List{pages: v.pages(crl)}).Raw(), nil
		}
	}
	return set
}

func findCRL(crls []*pb.CRL, issuerID string) *pb.CRL {
	if i := slices.IndexFunc(crls, func(crl *pb.CRL) bool { return crl.GetIssuerId() == issuerID }); i >= 0 {
		return crls[i]
	}
	return nil
}

func pageCount(crl *pb.CRL) int { return len(crl.GetPages().GetDigests()) / sha256.Size }

// pageDigest is zero for a page that the list does not have.
func pageDigest(crl *pb.CRL, n int) (digest [sha256.Size]byte) {
	if n < pageCount(crl) {
		copy(digest[:], crl.GetPages().GetDigests()[n*sha256.Size:])
	}
	return digest
}

// changedPages yields the numbers of the pages of a list that a set does not have in their places.
func changedPages(crl *pb.CRL, held *pb.CRLSet) iter.Seq[int] {
	old := findCRL(held.GetCrls(), crl.GetIssuerId())
	return func(yield func(int) bool) {
		for n := range pageCount(crl) {
			if pageDigest(crl, n) != pageDigest(old, n) && !yield(n) {
				return
			}
		}
	}
}

// knownList returns the list of an issuer that is in memory, or nil. It may be older or newer than the view.
func (v *View) knownList(issuerID string) *List {
	if v.known == nil {
		return nil
	}
	return v.known.Lists[issuerID]
}

// pages returns those of a stored list, or none if one is damaged. It reads only what is not in memory.
func (v *View) pages(crl *pb.CRL) []*page {
	pages, known := make([]*page, pageCount(crl)), v.knownList(crl.GetIssuerId())
	var lacking []int
	for n := range pages {
		if pages[n] = known.page(n); pages[n] == nil || pages[n].digest != pageDigest(crl, n) {
			lacking = append(lacking, n)
		}
	}
	for some := range slices.Chunk(lacking, changesAtOnce) {
		keys := make([]string, len(some))
		for i, n := range some {
			keys[i] = crlPageKey(crl.GetIssuerId(), n)
		}
		v.prefetch(keys)
		for i, n := range some {
			if pages[n] = newPage(v.r.Get(keys[i])); pages[n].digest != pageDigest(crl, n) {
				v.fail(fmt.Errorf("%w %q: it is not the page that was signed", ErrDamaged, keys[i]))
				return nil
			}
		}
	}
	return pages
}

// list returns a stored CRL, ready to serve.
func (v *View) list(crl *pb.CRL) (list *List, err error) {
	if crl.GetPages() == nil {
		list, err = cutList(crl.GetDer(), v.knownList(crl.GetIssuerId()))
	} else {
		list = &List{Revoked: int(crl.GetPages().GetEntries()), pages: v.pages(crl)}
		list.RevocationList, err = outlineOf(crl)
	}
	if err != nil {
		return nil, err
	}
	list.Revision, list.TTL = crl.GetRevision(), crl.GetTtl().AsDuration()
	return list, nil
}

// outlineOf returns the number and the dates of a CRL, with or without pages.
func outlineOf(crl *pb.CRL) (*x509.RevocationList, error) {
	paged := crl.GetPages()
	if paged == nil {
		outline, _, err := ca.OutlineCRL(crl.GetDer())
		return outline, err
	}
	outline := &x509.RevocationList{ThisUpdate: paged.GetThisUpdate().AsTime(), NextUpdate: paged.GetNextUpdate().AsTime()}
	sound := len(paged.GetDigests()) > 0 && len(paged.GetDigests())%sha256.Size == 0
	if sound && paged.GetNumber() != "" {
		outline.Number, sound = new(big.Int).SetString(paged.GetNumber(), 10)
	}
	if !sound {
		return nil, errors.New("the record of a CRL's pages is malformed")
	}
	return outline, nil
}

// PutCRLs replaces the CRLs of their issuers, and keeps the others. It makes no log entry.
func (tx *Tx) PutCRLs(crls ...*pb.CRL) {
	old := tx.StoredCRLs()
	kept := slices.DeleteFunc(old.GetCrls(), func(crl *pb.CRL) bool { return findCRL(crls, crl.GetIssuerId()) != nil })
	generation := max(old.GetGeneration()+1, uint64(max(tx.now.UnixMilli(), 0)))
	tx.putCRLSet(&pb.CRLSet{Generation: generation, Crls: append(kept, crls...)}, newPages{})
}

// KeepCRLsOf drops the CRLs of the CAs that have left the chain.
func (tx *Tx) KeepCRLsOf(chain *ca.Chain) {
	set := tx.StoredCRLs()
	set.Crls = slices.DeleteFunc(set.GetCrls(), func(crl *pb.CRL) bool { return chain.Find(crl.GetIssuerId()) == nil })
	set.Generation++
	tx.putCRLSet(set, newPages{})
}

// newPages are those that may have to be stored, by their digests.
type newPages map[[sha256.Size]byte][]byte

// cut returns the CRLs as they are stored. It adds the pages of those that it cuts to pages.
func (tx *Tx) cut(crls []*pb.CRL, pages newPages) []*pb.CRL {
	crls = slices.Clone(crls)
	for i, crl := range crls {
		if len(crl.GetDer()) <= firstPageBytes {
			continue
		}
		list, err := cutList(crl.GetDer(), tx.knownList(crl.GetIssuerId()))
		if err != nil {
			continue // It is stored as it is, and whoever reads it says what is wrong.
		}
		paged := &pb.CRLPages{
			Digests: make([]byte, 0, len(list.pages)*sha256.Size), Entries: uint32(list.Revoked), //nolint:gosec // The length of a list that fits in memory.
			ThisUpdate: timestamppb.New(list.ThisUpdate), NextUpdate: timestamppb.New(list.NextUpdate),
		}
		if list.Number != nil {
			paged.Number = list.Number.String()
		}
		for _, p := range list.pages {
			paged.Digests, pages[p.digest] = append(paged.Digests, p.digest[:]...), p.der
		}
		crls[i] = &pb.CRL{IssuerId: crl.GetIssuerId(), Revision: crl.GetRevision(), Ttl: crl.GetTtl(), Pages: paged}
	}
	return crls
}

// errPageLacking ends a frontend's stream. With its next one the frontend says what it holds, and gets all the rest.
var errPageLacking = errors.New("the authority sent a CRL without all of its new pages, so that was not taken and is asked for again")

// putCRLSet replaces the set. Each page of its lists must be stored in its place already, or be among pages.
func (tx *Tx) putCRLSet(set *pb.CRLSet, pages newPages) {
	tx.touchTrust()
	old := tx.StoredCRLs()
	set = &pb.CRLSet{Generation: set.GetGeneration(), Crls: tx.cut(set.GetCrls(), pages), Text: set.GetText()}
	if tx.basis != nil {
		tx.checkLater(tx.cut(old.GetCrls(), pages), set.GetCrls())
	}
	for _, crl := range set.GetCrls() {
		for n := range changedPages(crl, old) {
			der := pages[pageDigest(crl, n)]
			if len(der) == 0 {
				tx.fail(errPageLacking)
				return
			}
			tx.w.Put(crlPageKey(crl.GetIssuerId(), n), der)
		}
	}
	for _, crl := range old.GetCrls() {
		for n := pageCount(findCRL(set.GetCrls(), crl.GetIssuerId())); n < pageCount(crl); n++ {
			tx.w.Delete(crlPageKey(crl.GetIssuerId(), n))
		}
	}
	tx.put(crlsKey, set)
}

// HeldCRLs returns what a replica tells the authority of its CRLs, which is the pages that it need not be sent.
func (v *View) HeldCRLs() *pb.CRLSet {
	return &pb.CRLSet{Crls: slices.DeleteFunc(v.StoredCRLs().GetCrls(), func(crl *pb.CRL) bool { return crl.GetPages() == nil })}
}

// CRLsFor returns the latest CRLs as they are stored, and those of their pages that the holder of another set lacks.
// The pages must not be changed.
func (v *View) CRLsFor(held *pb.CRLSet) (set *pb.CRLSet, lacking [][]byte) {
	set = v.StoredCRLs()
	for _, crl := range set.GetCrls() {
		pages := v.pages(crl)
		if v.err != nil {
			return nil, nil
		}
		for n := range changedPages(crl, held) {
			lacking = append(lacking, pages[n].der)
		}
	}
	if t := v.known; t != nil && set != nil && t.Generation == set.GetGeneration() {
		set.Text = &pb.CRLTextDigest{BundleDigest: t.Bundle.Digest(), Digest: t.CRLs.Digest()}
	}
	return set, lacking
}

func (tx *Tx) followCRLs(next *pb.CRLSet, sent [][]byte) error {
	if next == nil {
		return nil
	}
	held := tx.StoredCRLs()
	// An earlier release stored its lists whole, and the authority counts on the pages that it has sent.
	unpaged := func(crl *pb.CRL) bool {
		return crl.GetPages() != nil && findCRL(held.GetCrls(), crl.GetIssuerId()).GetPages() == nil
	}
	if next.GetGeneration() == held.GetGeneration() && !slices.ContainsFunc(next.GetCrls(), unpaged) {
		return nil
	}
	if next.GetGeneration() < held.GetGeneration() {
		return errkind.Conflict.Errorf("the authority sent older CRLs than this replica holds")
	}
	// Stored, an unreadable list would keep the replica from opening again.
	for _, crl := range next.GetCrls() {
		if _, err := outlineOf(crl); err != nil {
			return fmt.Errorf("the authority sent an unreadable CRL: %w", err)
		}
	}
	pages := newPages{}
	for _, der := range sent {
		pages[sha256.Sum256(der)] = der
	}
	tx.putCRLSet(next, pages)
	return nil
}
