package replica

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

const (
	markFileName = "replica.mark"
	markFormat   = "crls %d revision %d\n"
)

// errBehindMark is damage in a stored copy, and a conflict in one just taken from the authority.
var errBehindMark = errkind.Conflict.Errorf("%w: it is older than what this frontend has served", bolt.ErrDamaged)

// mark is how far a frontend has served. It is kept outside the replica, an older
// copy of which is sound in itself, and would let revoked hosts back in.
type mark struct{ generation, revision uint64 }

// before goes by the CRLs first, since their generation grows even across a restore.
func (m mark) before(other mark) bool {
	return cmp.Or(cmp.Compare(m.generation, other.generation), cmp.Compare(m.revision, other.revision)) < 0
}

func (r *Replica) markPath() string { return filepath.Join(r.opts.Dir, markFileName) }

func (r *Replica) readMark() error {
	text, err := textfile.ReadRegular(r.markPath())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	var m mark
	if _, err := fmt.Sscanf(string(text), markFormat, &m.generation, &m.revision); err != nil {
		return fmt.Errorf("%s is %w, so the replica's age is unknown", r.markPath(), bolt.ErrDamaged)
	}
	r.mark = m
	return nil
}

// raiseMark comes before an update is served. Enrolments alone cost no further sync.
func (r *Replica) raiseMark(update Update) {
	next := mark{r.db.Trust().Generation, update.Revision}
	matters := update.Reset || next.generation != r.mark.generation || slices.ContainsFunc(update.Changes, touchesMinion)
	if !matters || !r.mark.before(next) {
		return
	}
	// A revocation is enforced even so.
	if err := durable.WriteFile(r.markPath(), fmt.Appendf(nil, markFormat, next.generation, next.revision), 0o600); err != nil {
		r.opts.Logger.Warn("cannot note how far the replica has come, so an older copy of it might go unnoticed", "cause", err)
		return
	}
	r.mark = next
}

func touchesMinion(change *pb.Change) bool {
	return slices.ContainsFunc(change.GetRecords(), func(record *pb.Record) bool { return record.GetMinion() != nil })
}
