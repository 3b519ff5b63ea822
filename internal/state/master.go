package state

import pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"

// Master returns the key of the Salt master beside a frontend.
func (v *View) Master(frontend string) *pb.Master { return get[pb.Master](v, masterPrefix+frontend) }

// MasterSigning returns the public half of the key that signs the keys of masters.
func (v *View) MasterSigning() *pb.MasterSigning { return get[pb.MasterSigning](v, masterSigningKey) }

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
