package state

import (
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// Master returns the key of the Salt master beside a frontend.
func (v *View) Master(frontend string) *pb.Master { return get[pb.Master](v, masterPrefix+frontend) }

// MasterSigning returns the public half of the key that signs the keys of masters.
func (v *View) MasterSigning() *pb.MasterSigning { return get[pb.MasterSigning](v, masterSigningKey) }

// SigningForMinions returns the signing key that a new minion is to verify by, or nil. It is
// nil too while the masters cannot have a signature by it, since such a minion would refuse them.
func (v *View) SigningForMinions(now time.Time) *pb.MasterSigning {
	signing := v.MasterSigning()
	if signing.GetGenerated() && !signing.GetUsed() && len(v.LiveMasters(now)) > 0 {
		return nil
	}
	return signing
}

// PutMaster replaces a frontend's master. One without text removes it.
func (tx *Tx) PutMaster(master *pb.Master) {
	tx.record(&pb.Record{Value: &pb.Record_Master{Master: master}})
}

// PutMasterSigning replaces the public half of the key that signs the keys of masters.
func (tx *Tx) PutMasterSigning(signing *pb.MasterSigning) {
	tx.record(&pb.Record{Value: &pb.Record_MasterSigning{MasterSigning: signing}})
}

func (tx *Tx) applyMaster(master *pb.Master) {
	if master.GetText() == "" {
		tx.w.Delete(masterPrefix + master.GetFrontend())
		return
	}
	tx.put(masterPrefix+master.GetFrontend(), master)
}

// LiveMasters returns the masters beside the frontends that can still call.
func (v *View) LiveMasters(now time.Time) (masters []*pb.Master) {
	for _, name := range v.Holders(pb.Role_ROLE_FRONTEND) {
		master := v.Master(name)
		if master != nil && slices.ContainsFunc(v.IssuedTo(pb.Role_ROLE_FRONTEND, name), func(i *pb.Issuance) bool { return IsLive(i, now) }) {
			masters = append(masters, master)
		}
	}
	return masters
}

// SoleMaster returns the master whose key a new minion can be told to expect. It is
// nil unless all live masters have one and the same key.
func (v *View) SoleMaster(now time.Time) (sole *pb.Master) {
	for _, master := range v.LiveMasters(now) {
		if sole != nil && sole.GetIdentity() != master.GetIdentity() {
			return nil
		}
		if sole.GetCertificate() == nil {
			sole = master
		}
	}
	return sole
}
