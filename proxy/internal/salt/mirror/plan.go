package mirror

import (
	"slices"

	"github.com/fleetpki/fleetpki/keystore"
)

// plan compares the three accounts of one id.
type plan struct {
	id string
	// claims is what the authority holds, and want the file that follows from it.
	claims keystore.Claims
	want   entry
	// had is what was mirrored last, and begun what a run that was killed may have written since.
	had, begun entry
	// outside means that the id is not this master's. It then has no claims, and elsewhere is the file on its own masters.
	outside   bool
	elsewhere entry
	// blocked means that the operator has shut the id out here.
	blocked bool
	// files is what the disk has among the decided keys.
	files []*keyFile
	// revision is the replica's.
	revision uint64
	// granted means that want follows from the files, by the authority's leave. refusal says why it does not.
	granted bool
	refusal string
	// failure is why the files could not be changed.
	failure error
}

func (p *plan) file(state keystore.State) *keyFile {
	if i := slices.IndexFunc(p.files, func(f *keyFile) bool { return f.state == state }); i >= 0 {
		return p.files[i]
	}
	return nil
}

// ours reports whether f is what we wrote, or would write, as with keys that were imported.
func (p *plan) ours(f *keyFile) bool {
	return f.is(p.had) || f.is(p.begun) || f.is(p.want) || f.is(p.elsewhere)
}

// begunOnDisk reports whether the run that was killed got as far as writing its file.
func (p *plan) begunOnDisk() bool {
	return slices.ContainsFunc(p.files, func(f *keyFile) bool { return f.is(p.begun) })
}

func (p *plan) wantsAccepted(identity string) bool {
	return p.want.state == keystore.Accepted && p.want.identity == identity
}

// cutsOff reports whether a key that the master may have accepted is about to leave.
func (p *plan) cutsOff() bool {
	if p.had.state == keystore.Accepted && !p.wantsAccepted(p.had.identity) {
		return true
	}
	if p.begun.state == keystore.Accepted && p.begunOnDisk() && !p.wantsAccepted(p.begun.identity) {
		return true
	}
	f := p.file(keystore.Accepted)
	if f != nil && f.is(p.elsewhere) {
		return true
	}
	if f == nil || p.ours(f) || f.text == "" && f.unreadable == nil {
		return false
	}
	// Salt accepts some keys that we refuse, such as short ones.
	key, err := f.key()
	return err != nil || !p.wantsAccepted(key.Identity)
}

// acceptedLocally returns the text of a key that the master accepted on its own.
func (p *plan) acceptedLocally() (string, bool) {
	f := p.file(keystore.Accepted)
	if f == nil || p.ours(f) || p.outside {
		return "", false
	}
	key, err := f.key()
	return key.Text, err == nil && !p.wantsAccepted(key.Identity)
}

// unusable says why a key that the master had accepted can never be the authority's,
// which is why an import left it out. It is nil for a file that replaced one of ours.
func (p *plan) unusable() error {
	f := p.file(keystore.Accepted)
	if f == nil || p.ours(f) || p.had != (entry{}) || p.want != (entry{}) {
		return nil
	}
	_, err := f.key()
	return err
}

// drift describes a change that was made on the master, or is empty.
func (p *plan) drift() string {
	if _, local := p.acceptedLocally(); local {
		return "was accepted locally, and has been set aside and offered to the authority"
	}
	for _, f := range p.files {
		if !p.ours(f) && !p.granted {
			return "was written locally as " + string(f.state) + ", and has been set aside"
		}
	}
	if p.want != (entry{}) && p.had == p.want && p.file(p.want.state) == nil {
		return "was removed locally, and has been put back"
	}
	return ""
}
