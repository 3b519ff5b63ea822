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

// Bar enforces lost revocations at a frontend, each until a view has it settled. It never changes once made.
type Bar struct {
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

// NewBar returns the bar for the revocations among losses.
func NewBar(losses []*pb.Loss) *Bar {
	b := &Bar{map[string]*pb.Loss{}, map[string][]*pb.Loss{}, map[holder][]*pb.Loss{}}
	for _, loss := range losses {
		switch i := loss.GetIssuance(); {
		case !IsRevocation(loss):
		case i == nil:
			key := minionPrefix + loss.GetMinionId()
			b.keys[key] = append(b.keys[key], loss)
		default:
			b.certificates[serialKey(i.GetIssuerId(), i.GetSerial())] = loss
			if loss.GetOnRecord() {
				// The restored authority would renew it, which must not lift the bar.
				b.holders[holderOf(i)] = append(b.holders[holderOf(i)], loss)
			}
		}
	}
	return b
}

// Check refuses a peer of db whose certificate is barred.
func (b *Bar) Check(ctx context.Context, db *DB, peer Peer) error {
	if peer.Certificate == nil {
		return nil
	}
	losses := slices.Clone(b.holders[holderOf(peer.Issuance)])
	for _, id := range db.Trust().issuerIDs() {
		if loss := b.certificates[serialKey(id, peer.Certificate.SerialNumber.Bytes())]; loss != nil {
			losses = append(losses, loss)
		}
	}
	if len(losses) == 0 {
		return nil
	}
	return db.View(ctx, func(v *View) error {
		if !slices.ContainsFunc(losses, func(loss *pb.Loss) bool { return !v.Settled(loss, time.Time{}) }) {
			return nil
		}
		return errkind.Unauthenticated.Errorf("the certificate of %q was revoked before the authority was restored from a backup; ask an admin to let it enrol again", peer.Certificate.Subject.CommonName)
	})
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
	plain := &View{r: r.Reader}
	for _, loss := range barred {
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
