package cli

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/keystore"
)

type signingRotationJSON struct {
	Changed     bool   `json:"changed"`
	Fingerprint string `json:"fingerprint"`
	// NextFingerprint is absent unless a rotation is under way.
	NextFingerprint string               `json:"next_fingerprint,omitempty"`
	Masters         []rotatingMasterJSON `json:"masters"`
	// Minions is absent if the key was never rotated.
	Minions *unmovedJSON `json:"minions,omitempty"`
}

type rotatingMasterJSON struct {
	Frontend string `json:"frontend"`
	// SignedBy is "current" or "next".
	SignedBy string `json:"signed_by"`
	// Sends is whether the running master sends that signature, or null if that is not known.
	Sends *bool `json:"sends"`
}

type unmovedJSON struct {
	Moved    int      `json:"moved"`
	NotMoved []string `json:"not_moved"`
	Unknown  []string `json:"unknown"`
}

type signingStateJSON struct {
	signingKeyJSON
	State string `json:"state"`
}

func rotateSigningCommand() *cli.Command {
	const description = `Replaces master_sign. Run "begin", apply the Salt state that "state" prints to all
minions, run "activate", and restart the masters. Each step may be repeated. Without
a step, it shows which minions and masters have moved, and what to do next.

Examples:
  fleetpki master rotate-signing-key begin
  fleetpki master rotate-signing-key state > /srv/salt/master_sign.sls
  fleetpki master rotate-signing-key
  fleetpki master rotate-signing-key activate
  fleetpki master rotate-signing-key abandon`
	step := func(step pb.SigningStep, done, already string) cli.ActionFunc {
		return adminAction(func(c *cli.Context, admin pb.AdminServiceClient) error {
			reply, err := admin.RotateSigning(c.Context, &pb.RotateSigningRequest{Step: step, Frontends: c.Args().Slice(), Force: c.Bool("force")})
			if err != nil {
				return err
			}
			ui.Printf(c, "%s\n\n", map[bool]string{true: done, false: already}[reply.GetChanged()])
			return showSigningRotation(c, admin, reply.GetChanged())
		})
	}
	return &cli.Command{
		Name: "rotate-signing-key", Usage: "move to a new master_sign key, in safe stages", Description: description,
		Action: adminAction(func(c *cli.Context, admin pb.AdminServiceClient) error { return showSigningRotation(c, admin, false) }),
		Subcommands: []*cli.Command{
			{
				Name: "begin", Usage: "make the new key, which signs nothing yet", Description: description,
				Action: step(pb.SigningStep_SIGNING_STEP_BEGIN, "Made a new master_sign key. The old one still signs.", "A new master_sign key has been made already."),
			},
			{Name: "state", Usage: "print a Salt state that gives a minion the newest key", Description: description, Action: withMasters(printSigningState)},
			{
				Name: "activate", Usage: "sign the keys of all masters with the new key, or of those that are named", Description: description, ArgsUsage: "[FRONTEND]...",
				Flags:  []cli.Flag{&cli.BoolFlag{Name: "force", Usage: "even if minions, frontends or other authorities are not known to be ready"}},
				Action: step(pb.SigningStep_SIGNING_STEP_ACTIVATE, "Signed with the new key. Each master sends that signature from its next start.", "No master is left to sign with a new key."),
			},
			{
				Name: "abandon", Usage: "give up a new key that does not yet sign for all masters", Description: description,
				Action: step(pb.SigningStep_SIGNING_STEP_ABANDON, "Gave the new key up. Minions that hold it need the old one back.", "No rotation is under way, so there is nothing to abandon."),
			},
		},
	}
}

func printSigningState(c *cli.Context, reply *pb.ListMastersResponse) error {
	key, err := keystore.ParseKey([]byte(cmp.Or(reply.GetSigning().GetNextKey(), reply.GetSigning().GetPublicKey())))
	if err != nil {
		return errNoSigningKey
	}
	state := saltwire.SigningState(key)
	return ui.Resultf(c, signingStateJSON{signingKeyJSON{key.Text, keystore.Fingerprint(key.Text)}, state}, "%s", state)
}

func describeSigningRotation(c *cli.Context, admin pb.AdminServiceClient) (r signingRotationJSON, err error) {
	keys, err := admin.ListMasters(c.Context, &pb.ListMastersRequest{})
	if err != nil {
		return r, err
	}
	signing := keys.GetSigning()
	if signing == nil {
		return r, errNoSigningKey
	}
	status, err := admin.Status(c.Context, &pb.StatusRequest{})
	if err != nil {
		return r, err
	}
	r.Fingerprint, r.Masters = keystore.Fingerprint(signing.GetPublicKey()), []rotatingMasterJSON{}
	if signing.GetNextKey() != "" {
		r.NextFingerprint = keystore.Fingerprint(signing.GetNextKey())
	}
	for _, master := range keys.GetMasters() {
		row, by := rotatingMasterJSON{Frontend: master.GetFrontend(), SignedBy: "current"}, r.Fingerprint
		if master.GetMoved() {
			row.SignedBy, by = "next", r.NextFingerprint
		}
		for _, f := range status.GetFrontends() {
			// A frontend that has yet to write the new signature speaks of the old one.
			if seen := f.GetReport().GetSaltMaster(); f.GetName() == row.Frontend && f.GetConnected() && seen.GetSigningKey() == by {
				row.Sends = seen.Signing
			}
		}
		if master.GetSignatureSha1() != "" {
			r.Masters = append(r.Masters, row)
		}
	}
	if signing.GetRotated() == nil {
		return r, nil
	}
	r.Minions = &unmovedJSON{NotMoved: []string{}, Unknown: []string{}}
	for after, more := "", true; more; more = after != "" {
		page, err := admin.ListUnmoved(c.Context, &pb.ListUnmovedRequest{After: after})
		if err != nil {
			return r, err
		}
		r.Minions.Moved += int(page.GetMoved())
		r.Minions.NotMoved = append(r.Minions.NotMoved, page.GetNotMoved()...)
		r.Minions.Unknown = append(r.Minions.Unknown, page.GetUnknown()...)
		after = page.GetNext()
	}
	return r, nil
}

func showSigningRotation(c *cli.Context, admin pb.AdminServiceClient, changed bool) error {
	r, err := describeSigningRotation(c, admin)
	if err != nil {
		return err
	}
	r.Changed = changed
	facts := ui.Facts{{"Current", r.Fingerprint}, {"Next", r.NextFingerprint}}
	if m := r.Minions; m != nil {
		facts.Add("Minions", fmt.Sprintf("%d moved, %d not moved, %d unknown", m.Moved, len(m.NotMoved), len(m.Unknown)))
	}
	ui.Printf(c, "master_sign key\n%s", facts)
	ui.Section(c, "Masters", r.Masters, []string{"FRONTEND", "SIGNED BY", "SENDS THAT SIGNATURE"}, func(m rotatingMasterJSON) []string {
		return []string{display.Name(m.Frontend), m.SignedBy, yesNoUnknown(m.Sends)}
	})
	if m := r.Minions; m != nil {
		ui.Lines(c, "Not moved", display.Few(m.NotMoved, minionsShown, len(m.NotMoved)))
		ui.Lines(c, "Unknown, as they have not returned the state", display.Few(m.Unknown, minionsShown, len(m.Unknown)))
		if max(len(m.NotMoved), len(m.Unknown)) > minionsShown {
			ui.Notef(c, "--json lists them all.")
		}
	}
	ui.Lines(c, "Next", r.advice(c))
	return ui.JSON(c, r)
}

const minionsShown = 20

func (r signingRotationJSON) advice(c *cli.Context) (lines []string) {
	step := func(name string) string { return commandLine(c, "master", "rotate-signing-key", name) }
	if r.Minions == nil {
		return []string{"To replace the key, run `" + step("begin") + "`."}
	}
	if len(r.Minions.NotMoved)+len(r.Minions.Unknown) > 0 {
		lines = append(lines, "Save what `"+step("state")+"` prints as /srv/salt/master_sign.sls on each master.", "There, run `salt '*' state.apply master_sign`.")
	}
	if slices.ContainsFunc(r.Masters, func(m rotatingMasterJSON) bool {
		return (m.SignedBy == "next" || r.NextFingerprint == "") && (m.Sends == nil || !*m.Sends)
	}) {
		lines = append(lines, "Restart each salt-master that does not send its signature. If that does not help, `"+commandLine(c, "status")+"` says why.")
	}
	if r.NextFingerprint != "" {
		lines = append(lines, "Once the minions have moved, run `"+step("activate")+"`.")
	}
	return lines
}
