package state

import (
	"bytes"
	"crypto/x509"
	"maps"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state/skim"
)

// Holder is a certname with every certificate that it has on record.
type Holder struct {
	Name string
	// Host is nil if the name is free, or only serials are on record.
	Host   *pb.Host
	Issued []*pb.Issuance
	// Served is the one of Issued that the Host has, or nil. Its CA may have been retired.
	Served *pb.Issuance
	// Seen is the latest sighting of the host's key, or nil.
	Seen *pb.LastSeen
}

// Holder returns the holder of one certname.
func (v *View) Holder(name string) Holder {
	return v.holder(name, v.IssuedTo(pb.Role_ROLE_AGENT, name))
}

func (v *View) holder(name string, issued []*pb.Issuance) Holder {
	h := Holder{Name: name, Host: v.Host(name), Issued: issued}
	h.Seen = v.LastSeen(pb.Kind_KIND_PUPPET, name, HostIdentity(h.Host))
	var cert x509.Certificate
	if skim.Certificate(h.Host.GetCertificate(), &cert) {
		serial := cert.SerialNumber.Bytes()
		if i := slices.IndexFunc(issued, func(i *pb.Issuance) bool { return bytes.Equal(i.GetSerial(), serial) }); i >= 0 {
			h.Served = issued[i]
		}
	}
	return h
}

// HostHolders returns, in order, a page of the certnames that have had a certificate. r.States does not apply.
func (v *View) HostHolders(r Range) []Holder {
	serials := v.serialsByName(r, "")
	return v.holders(slices.Sorted(maps.Keys(serials)), serials)
}

// HoldersOf returns the holders of some certnames. Where those are in order and close
// together, as in a listing, one scan finds their certificates, which spares a shared store a query for each.
func (v *View) HoldersOf(names []string) []Holder {
	if len(names) == 0 {
		return nil
	}
	serials := v.serialsByName(Range{After: names[0], Limit: len(names)}, "")
	maps.DeleteFunc(serials, func(name string, _ []string) bool { return !slices.Contains(names, name) })
	for _, name := range names {
		if serials[name] == nil {
			serials[name] = v.issuanceKeys(pb.Role_ROLE_AGENT, name, "")
		}
	}
	return v.holders(names, serials)
}

func (v *View) holders(names []string, serials map[string][]string) []Holder {
	v.prefetch(slices.Concat(slices.Collect(maps.Values(serials))...))
	v.PrefetchSeen(pb.Kind_KIND_PUPPET, names)
	page := make([]Holder, len(names))
	for i, name := range names {
		page[i] = v.holder(name, v.issuances(serials[name]))
	}
	return page
}

// CutOffPending reports whether a CA other than the only issuer may have hosts that are still on record
// as signed. That holds of a store in which an earlier release retired one, too.
func (v *View) CutOffPending(issuerID string) bool {
	if v.r.Get(cutOffDoneKey) != nil {
		return false
	}
	// Issuances are in the order of their CAs, so another's would come first, or after all of this one's.
	for _, after := range []string{"", issuerID + "/~"} {
		if first := v.page(issuancePrefix, Range{After: after, Limit: 1}); len(first) > 0 && !strings.HasPrefix(first[0], issuerID) {
			return true
		}
	}
	return false
}

// PutCutOffPending stores that, outside the log.
func (tx *Tx) PutCutOffPending(pending bool) {
	if pending {
		tx.w.Delete(cutOffDoneKey)
	} else {
		tx.w.Put(cutOffDoneKey, present)
	}
}
