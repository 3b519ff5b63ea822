package state

import (
	"encoding/hex"
	"fmt"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// maxLapses is how many lapsed records each new one clears away, which is enough to keep up.
const maxLapses = 16

func sessionKey(digest []byte) string { return fmt.Sprintf("%s%x", sessionPrefix, digest) }

// Session returns the salt-api session whose token has this digest. It may have expired.
func (v *View) Session(digest []byte) *pb.Session { return get[pb.Session](v, sessionKey(digest)) }

// PutSession stores a session, outside the log.
func (tx *Tx) PutSession(digest []byte, session *pb.Session) {
	tx.put(sessionKey(digest), session)
	tx.lapseAt(sessionKey(digest), session.GetExpires().AsTime())
}

// DeleteSession ends a session.
func (tx *Tx) DeleteSession(digest []byte) { tx.w.Delete(sessionKey(digest)) }

// Sessions returns the digests of the sessions whose login is wanted.
func (v *View) Sessions(wanted func(*pb.Login) bool) (digests [][]byte) {
	for key, value := range v.r.Scan(sessionPrefix, sessionPrefix) {
		digest, err := hex.DecodeString(strings.TrimPrefix(key, sessionPrefix))
		if err == nil && wanted(decode[pb.Session](v, key, value).GetLogin()) {
			digests = append(digests, digest)
		}
	}
	return digests
}

// JobOwner returns who started a Salt job through the salt-api.
func (v *View) JobOwner(jid string) *pb.Login { return get[pb.Login](v, jobPrefix+jid) }

// PutJobOwner stores who started a job, outside the log, until at least a time.
func (tx *Tx) PutJobOwner(jid string, owner *pb.Login, until time.Time) {
	tx.put(jobPrefix+jid, owner)
	tx.lapseAt(jobPrefix+jid, until)
}

// lapseAt has a key deleted some time after t, and deletes some whose time has come.
func (tx *Tx) lapseAt(key string, t time.Time) {
	stamp := func(t time.Time) string { return fmt.Sprintf("%016x", t.Unix()) }
	for _, entry := range tx.page(lapsePrefix, Range{Limit: maxLapses}) {
		if due, lapsed, _ := strings.Cut(entry, "/"); due < stamp(tx.now) {
			tx.w.Delete(lapsed)
			tx.w.Delete(lapsePrefix + entry)
		}
	}
	tx.w.Put(lapsePrefix+stamp(t)+"/"+key, present)
}
