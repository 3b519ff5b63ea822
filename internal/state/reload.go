package state

import pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"

// ReloadQueue returns the frontends that want to reload their compiler.
func (v *View) ReloadQueue() *pb.ReloadQueue { return get[pb.ReloadQueue](v, reloadQueueKey) }

// PutReloadQueue stores that queue, outside the log.
func (tx *Tx) PutReloadQueue(queue *pb.ReloadQueue) {
	if len(queue.GetPlaces()) == 0 {
		tx.w.Delete(reloadQueueKey)
		return
	}
	tx.put(reloadQueueKey, queue)
}
