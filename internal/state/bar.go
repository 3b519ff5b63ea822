package state

import (
	"crypto/x509"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/store"
)

// Bar enforces revocations that a replica lacks. It never changes once made.
type Bar struct {
	issuers map[string][]string // by serial
	holders map[holder]bool
	keys    map[string][]string // identities, by the minion's key in the store
}

type holder struct {
	role pb.Role
	name string
}

func holderOf(i *pb.Issuance) holder { return holder{i.GetGrant().GetRole(), i.GetGrant().GetName()} }

// NewBar returns the bar for the revocations among losses.
func NewBar(losses []*pb.Loss) *Bar {
	b := &Bar{issuers: map[string][]string{}, holders: map[holder]bool{}, keys: map[string][]string{}}
	for _, loss := range losses {
		switch i := loss.GetIssuance(); {
		case !IsRevocation(loss):
		case i == nil:
			key := minionPrefix + loss.GetMinionId()
			b.keys[key] = append(b.keys[key], loss.GetKey().GetIdentity())
		default:
			b.issuers[string(i.GetSerial())] = append(b.issuers[string(i.GetSerial())], i.GetIssuerId())
			// The restored authority would renew it, which must not lift the bar.
			b.holders[holderOf(i)] = b.holders[holderOf(i)] || loss.GetOnRecord()
		}
	}
	return b
}

// Check refuses a peer whose certificate is barred.
func (b *Bar) Check(peer Peer, chain *ca.Chain) error {
	if peer.Certificate == nil {
		return nil
	}
	barred := peer.Issuance != nil && b.holders[holderOf(peer.Issuance)]
	if ids := b.issuers[string(peer.Certificate.SerialNumber.Bytes())]; len(ids) > 0 && !barred {
		issuer := chain.IssuerOf(peer.Certificate)
		barred = issuer == nil || slices.Contains(ids, ca.IssuerID(issuer))
	}
	if !barred {
		return nil
	}
	return errkind.Unauthenticated.Errorf("the certificate of %q was revoked before the authority was restored from a backup; ask an admin to run `fleetpki settle`", peer.Certificate.Subject.CommonName)
}

// Cover makes the barred Salt keys read as rejected in a view.
func (b *Bar) Cover(v *View) {
	if len(b.keys) > 0 {
		v.r = barredReader{v.r, b}
	}
}

type barredReader struct {
	store.Reader
	bar *Bar
}

func (r barredReader) Get(key string) []byte {
	value, barred, minion := r.Reader.Get(key), r.bar.keys[key], &pb.Minion{}
	if value == nil || barred == nil || proto.Unmarshal(value, minion) != nil {
		return value
	}
	for _, k := range minion.GetKeys() {
		if slices.Contains(barred, k.GetIdentity()) {
			k.State = pb.State_STATE_REJECTED
		}
	}
	value, _ = proto.Marshal(minion) // It has just been decoded.
	return value
}

// Keeping returns t with these lists, by issuer id, in place of its own. It is
// to be served after previous, which may be nil.
func (t *Trust) Keeping(lists map[string]*x509.RevocationList, previous *Trust, now time.Time) *Trust {
	kept := *t
	kept.Lists, kept.CRLs = maps.Clone(t.Lists), Document{}
	for _, cert := range t.Chain.Certificates() {
		id := ca.IssuerID(cert)
		if list := lists[id]; list != nil {
			kept.Lists[id] = &List{RevocationList: list}
			// So that letting go of the list counts as a change.
			kept.Generation = t.Generation - 1
		}
		kept.CRLs.PEM = append(kept.CRLs.PEM, ca.EncodeCRL(kept.Lists[id].Raw)...)
	}
	return kept.datedFrom(previous, now)
}
