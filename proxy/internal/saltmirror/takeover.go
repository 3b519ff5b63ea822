package saltmirror

import (
	"context"
	"fmt"
	"strings"

	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/keystore"
)

const maxExamples = 3

// takeOver makes the pki_dir the mirror's to write. The first time, it refuses
// one whose minions the authority would lock out merely by not knowing them.
func (m *Mirror) takeOver(ctx context.Context) error {
	keys := m.opts.Master.keys
	taken, err := m.ledger.get(ctx, pkiDirKey)
	if err != nil {
		return err
	}
	if taken == keys.Path() {
		return keys.Prepare()
	}
	if err := m.checkImported(ctx); err != nil {
		return err
	}
	if err := keys.Prepare(); err != nil {
		return err
	}
	return m.ledger.update(ctx, func(w store.Writer) { w.Put(pkiDirKey, []byte(keys.Path())) })
}

func (m *Mirror) checkImported(ctx context.Context) error {
	keys := m.opts.Master.keys
	var examples []string
	lacking := 0
	for id, err := range keys.IDs(keystore.Accepted) {
		if err != nil {
			return err
		}
		lacks, err := m.authorityLacks(ctx, id)
		if err != nil {
			return err
		}
		if !lacks {
			continue
		}
		if lacking++; lacking <= maxExamples {
			examples = append(examples, fmt.Sprintf("%q", id))
		}
	}
	if lacking == 0 {
		return nil
	}
	return fmt.Errorf("%s holds accepted keys that the authority lacks (%d, such as %s), and mirroring would lock those minions out; "+
		"if they are still wanted (`fleetpki show ID` tells whether one was cleaned), run `fleetpki import salt %[1]s`, or else move them away; then start the frontend again: it has joined and needs no new token",
		keys.Path(), lacking, strings.Join(examples, ", "))
}

// authorityLacks reports whether the authority has never heard of an accepted file's key.
// One that it holds in another state, as after an import of rival keys, is an admin's to settle.
func (m *Mirror) authorityLacks(ctx context.Context, id string) (lacks bool, err error) {
	file, err := m.opts.Master.read(keystore.Accepted, id)
	if err != nil || file == nil {
		return false, err
	}
	key, err := file.key()
	if err != nil {
		// A link, or a file closed to us, may well be a minion's working key. Text that is no key is not.
		return file.unreadable != nil, nil //nolint:nilerr // The error is the answer.
	}
	err = m.opts.Replica.View(ctx, func(v *state.View) error {
		lacks = state.FindKey(v.Minion(id), key.Identity) == nil
		return nil
	})
	return lacks, err
}
