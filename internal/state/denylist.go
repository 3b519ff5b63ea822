package state

import (
	"context"
	"crypto/x509"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// DenyList enforces at a frontend the revocations that a restore lost, each until the
// authority has resolved it. It never changes once made.
type DenyList struct {
	// Both are by the key that the certificate or the minion has in the store.
	certificates map[string]*pb.Loss
	keys         map[string][]*pb.Loss
	holders      map[holder][]*pb.Loss
}

type holder struct {
	role pb.Role
	name string
}

func holderOf(i *pb.Issuance) holder { return holder{i.GetGrant().GetRole(), i.GetGrant().GetName()} }

// NewDenyList returns the list of the revocations among losses.
func NewDenyList(losses []*pb.Loss) *DenyList {
	d := &DenyList{map[string]*pb.Loss{}, map[string][]*pb.Loss{}, map[holder][]*pb.Loss{}}
	for _, loss := range losses {
		switch i := loss.GetIssuance(); {
		case !IsRevocation(loss):
		case i == nil:
			key := minionPrefix + loss.GetMinionId()
			d.keys[key] = append(d.keys[key], loss)
		default:
			d.certificates[serialKey(i.GetIssuerId(), i.GetSerial())] = loss
			if loss.GetOnRecord() {
				// The restored authority would renew it, which must not get it off the list.
				d.holders[holderOf(i)] = append(d.holders[holderOf(i)], loss)
			}
		}
	}
	return d
}

// Check refuses a peer of db whose certificate is denied.
func (d *DenyList) Check(ctx context.Context, db *DB, peer Peer) error {
	if peer.Certificate == nil {
		return nil
	}
	losses := slices.Clone(d.holders[holderOf(peer.Issuance)])
	for _, id := range db.Trust().issuerIDs() {
		if loss := d.certificates[serialKey(id, peer.Certificate.SerialNumber.Bytes())]; loss != nil {
			losses = append(losses, loss)
		}
	}
	if len(losses) == 0 {
		return nil
	}
	return db.View(ctx, func(v *View) error {
		if !slices.ContainsFunc(losses, func(loss *pb.Loss) bool { return !v.Resolved(loss, time.Time{}) }) {
			return nil
		}
		return errkind.Unauthenticated.Errorf("the certificate of %q was revoked before the authority was restored from a backup; ask an admin to let it enrol again", peer.Certificate.Subject.CommonName)
	})
}

// Cover makes the denied Salt keys read as rejected in a view.
func (d *DenyList) Cover(v *View) {
	if len(d.keys) > 0 {
		v.r = denyingReader{v.r, d}
	}
}

type denyingReader struct {
	store.Reader
	list *DenyList
}

func (r denyingReader) Get(key string) []byte {
	value, denied, minion := r.Reader.Get(key), r.list.keys[key], &pb.Minion{}
	if value == nil || denied == nil || proto.Unmarshal(value, minion) != nil {
		return value
	}
	plain := &View{r: r.Reader}
	for _, loss := range denied {
		if k := FindKey(minion, loss.GetKey().GetIdentity()); k != nil && !plain.Waived(loss) {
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
	kept.Lists = maps.Clone(t.Lists)
	for _, cert := range t.Chain.Certificates() {
		id := ca.IssuerID(cert)
		if list := lists[id]; list != nil {
			kept.Lists[id] = &List{RevocationList: list, pages: cutPages(list.Raw, nil)}
			// Users tell by the generation that the CRLs have changed, so it must
			// differ from the one that they see once the kept list is let go.
			kept.Generation = t.Generation - 1
		}
	}
	kept.CRLs = textOf(&kept)
	return kept.datedFrom(previous, now)
}
