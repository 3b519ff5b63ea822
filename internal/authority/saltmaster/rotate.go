package saltmaster

import (
	"context"
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

const rotateCommand = "rotate-signing-key"

var rotationCheck = finding.Check{
	Code: "salt-signing-rotation", Level: finding.Warning,
	Fix: "`" + command(rotateCommand) + "` shows what is left to do",
}

// Findings tells of a rotation that is under way.
func Findings(v *state.View) []*pb.HealthFinding {
	if v.MasterSigning().GetNextKey() == "" {
		return nil
	}
	return []*pb.HealthFinding{rotationCheck.Foundf(commit.OwnSubject, "the master_sign key is being replaced, and until that is done a minion may be unable to fail over")}
}

// keys is all that a step of a rotation goes by, and may change.
type keys struct {
	signing *pb.MasterSigning
	masters []*pb.Master
}

func (m *Masters) keysIn(v *state.View) keys {
	return keys{v.MasterSigning(), v.LiveMasters(m.clock.Now())}
}

func (k keys) equal(other keys) bool {
	return proto.Equal(k.signing, other.signing) && slices.EqualFunc(k.masters, other.masters, func(x, y *pb.Master) bool { return proto.Equal(x, y) })
}

// step is a change that has been checked. It is made in one commit, so a kill leaves all of it or none.
type step struct {
	// detail is empty if there is nothing to do.
	detail string
	// subject is the new master_sign key, and resign has the masters to be signed by signWith.
	subject, signWith string
	resign            []*pb.Master
}

// Rotate takes one step of replacing the master_sign key.
func (m *Masters) Rotate(ctx context.Context, c commit.Caller, r *pb.RotateSigningRequest) (*pb.RotateSigningResponse, error) {
	if err := c.RequireFullAdmin(); err != nil {
		return nil, err
	}
	m.feed.AwaitRedials(ctx)
	var before, after keys
	var s step
	if err := m.db.View(ctx, func(v *state.View) (err error) {
		before, after = m.keysIn(v), m.keysIn(v)
		switch {
		case before.signing == nil:
			err = errkind.Conflict.Errorf("there is no master_sign key to replace; `%s` makes the first", command("sign", "NAME"))
		case r.GetStep() == pb.SigningStep_SIGNING_STEP_BEGIN:
			s, err = m.begin(after)
		case r.GetStep() == pb.SigningStep_SIGNING_STEP_ACTIVATE:
			s, err = m.activate(v, after, r)
		case r.GetStep() == pb.SigningStep_SIGNING_STEP_ABANDON:
			s = m.abandon(after)
		default:
			err = errkind.Invalid.Errorf("this authority does not know that step; upgrade it")
		}
		return err
	}); err != nil || s.detail == "" {
		return &pb.RotateSigningResponse{}, err
	}
	if r.GetStep() == pb.SigningStep_SIGNING_STEP_BEGIN {
		next, err := m.generate()
		if err != nil {
			return nil, err
		}
		after.signing.NextKey, s.subject = next.Text, next.Text
	}
	if r.GetStep() == pb.SigningStep_SIGNING_STEP_ACTIVATE {
		// Not even force makes a key that is lost the fleet's.
		if _, err := m.keys.MasterSigningKey(s.signWith); err != nil {
			return nil, errkind.Conflict.Wrap(err)
		}
	}
	for _, master := range s.resign {
		if err := m.sign(master, s.signWith); err != nil {
			return nil, err
		}
	}
	if _, err := m.commit.Change(ctx, c, func(tx *state.Tx) error {
		if !before.equal(m.keysIn(&tx.View)) {
			return errMeanwhile
		}
		s.record(tx, before, after)
		return nil
	}); err != nil {
		return nil, err
	}
	m.signer.CheckKeys(ctx)
	return &pb.RotateSigningResponse{Changed: true}, errors.Join(m.signer.RefreshCRLs(ctx), m.KeepEndorsement(ctx))
}

func (s step) record(tx *state.Tx, before, after keys) {
	if after.signing.GetPublicKey() != before.signing.GetPublicKey() {
		tx.RevokeAll(pb.Role_ROLE_AUTHORITY, endorsementHolder, state.ReasonSuperseded)
	}
	tx.PutMasterSigning(after.signing)
	tx.Log(&pb.Event{Action: pb.Action_ACTION_SIGNING_KEY_ROTATED, Kind: pb.Kind_KIND_SALT, Fingerprint: keystore.Fingerprint(s.subject), Detail: s.detail})
	for i, master := range after.masters {
		if !proto.Equal(master, before.masters[i]) {
			tx.PutMaster(master)
		}
	}
	for _, master := range s.resign {
		tx.Log(&pb.Event{
			Action: pb.Action_ACTION_MASTER_SIGNED, Kind: pb.Kind_KIND_FRONTEND, Name: master.GetFrontend(),
			Fingerprint: keystore.Fingerprint(master.GetText()), Detail: "by the master_sign key " + keystore.Fingerprint(s.signWith),
		})
	}
}

func (m *Masters) begin(k keys) (step, error) {
	if k.signing.GetNextKey() != "" {
		return step{}, nil
	}
	for _, master := range k.masters {
		if master.GetNext() != nil || master.GetOrder() == rekeyOrder {
			return step{}, errkind.Conflict.Errorf("the master beside %s has yet to take its new key, and would then lock out the minions that have moved; restart it first, or call that off with `%s`",
				display.Name(master.GetFrontend()), command("sign", master.GetFrontend()))
		}
	}
	k.signing.Rotated = timestamppb.New(m.clock.Now())
	return step{detail: "begun"}, nil
}

func (m *Masters) activate(v *state.View, k keys, r *pb.RotateSigningRequest) (step, error) {
	named := r.GetFrontends()
	for _, name := range named {
		if !slices.ContainsFunc(k.masters, func(master *pb.Master) bool { return master.GetFrontend() == name && isSigned(master) }) {
			return step{}, errkind.NotFound.Errorf("no master with a signed key is beside a frontend named %s; `%s` shows them", display.Name(name), command("list"))
		}
	}
	if k.signing.GetNextKey() == "" {
		if k.signing.GetRotated() == nil {
			return step{}, errkind.Conflict.Errorf("there is no new master_sign key yet; run `%s`", command(rotateCommand, "begin"))
		}
		return step{}, nil
	}
	s, last := step{detail: "activated", subject: k.signing.GetNextKey(), signWith: k.signing.GetNextKey()}, true
	for _, master := range k.masters {
		switch {
		case !isSigned(master) || master.GetMoved():
		case len(named) == 0 || slices.Contains(named, master.GetFrontend()):
			master.Moved, s.resign = true, append(s.resign, master)
		default:
			last = false
		}
	}
	if !last && len(s.resign) == 0 {
		return step{}, nil
	}
	if !r.GetForce() {
		if err := m.checkActivate(v, k, s.resign, last); err != nil {
			return step{}, err
		}
	}
	if !last {
		s.detail = "activated for some masters"
		return s, nil
	}
	k.end(k.signing.GetNextKey(), k.signing.GetPublicKey())
	k.signing.Certificate = nil
	return s, nil
}

// checkActivate fails unless all who depend on the new signatures are known to be ready for them.
func (m *Masters) checkActivate(v *state.View, k keys, moving []*pb.Master, last bool) error {
	name := signer.MasterSigningName(k.signing.GetNextKey())
	for _, note := range m.cluster.Notes() {
		if !slices.Contains(note.GetSignsFor(), name) {
			return errkind.Conflict.Errorf("the authority %s cannot sign with the new key; copy %s there from the authority that made it, or pass --force", note.GetName(), custody.Path("", name))
		}
	}
	if unknown := m.cluster.Unknown(v); len(unknown) > 0 {
		return errkind.Conflict.Errorf("the authority %s may lack the new key: %s; or pass --force", unknown[0].GetSubject(), finding.Text(unknown[0]))
	}
	var scopes []idlist.Scope
	for _, master := range moving {
		seen, err := m.reachable(v, master.GetFrontend())
		if err != nil {
			return errkind.Conflict.Errorf("a master would not get its new signature: %w; or pass --force", err)
		}
		scopes = append(scopes, seen.GetScope())
	}
	for _, master := range k.masters {
		seen := m.status(v, master.GetFrontend()).GetReport().GetSaltMaster()
		if last && !isSigned(master) && (seen == nil || seen.Signing == nil) {
			return errkind.Conflict.Errorf("the master beside %s may send a signature that the authority did not make, and so cannot replace; run `%s`, or pass --force",
				display.Name(master.GetFrontend()), command("sign", master.GetFrontend()))
		}
	}
	return checkMoved(v, scopes, "they would refuse a master that they fail over to")
}

func (m *Masters) abandon(k keys) step {
	if k.signing.GetNextKey() == "" {
		return step{}
	}
	s := step{detail: "abandoned", subject: k.signing.GetNextKey(), signWith: k.signing.GetPublicKey()}
	s.resign = slices.DeleteFunc(slices.Clone(k.masters), func(master *pb.Master) bool { return !master.GetMoved() })
	k.end(k.signing.GetPublicKey(), k.signing.GetNextKey())
	k.signing.Rotated = timestamppb.New(m.clock.Now())
	return s
}

// end leaves one of the two keys of a rotation.
func (k keys) end(kept, dropped string) {
	k.signing.PublicKey, k.signing.NextKey, k.signing.FormerKeys = kept, "", append(k.signing.FormerKeys, dropped)
	for _, master := range k.masters {
		master.Moved = false
	}
}
