package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

// handOverWait is how long a frontend gets to report what it has and a restored authority lacks.
const handOverWait = time.Minute

type lossJSON struct {
	Name        string   `json:"name"`
	Kind        string   `json:"kind"`
	State       string   `json:"state"`
	Serial      string   `json:"serial,omitempty"`
	Fingerprint string   `json:"fingerprint,omitempty"`
	Frontends   []string `json:"frontends"`
}

func settleCommand() *cli.Command {
	return &cli.Command{
		Name:      "settle",
		Usage:     "list what a restore lost, and decide it again or let it stand",
		ArgsUsage: "[NAME...]",
		Description: `A restored authority reapplies by itself the revocations that a frontend's CRL
proves. This lists the rest: Salt keys that were revoked or accepted, and
certificates that were issued. The list is only what the frontends report,
so read it before you act on it. It exits 1 while a frontend has yet to report.

Examples:
  fleetpki settle
  fleetpki settle --redo --all
  fleetpki settle --let-stand web1.example.com`,
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "redo", Usage: "revoke, record or accept again"},
			&cli.BoolFlag{Name: "let-stand", Usage: "leave it as the backup has it, so that what was revoked works again"},
			&cli.BoolFlag{Name: "all", Usage: "settle every name"},
		},
		Action: settle,
	}
}

func settle(c *cli.Context) error {
	deciding := c.Bool("redo") || c.Bool("let-stand")
	switch {
	case c.Bool("redo") && c.Bool("let-stand"):
		return cmdline.Usagef("give --redo or --let-stand, not both")
	case deciding && c.Bool("all") == (c.NArg() > 0):
		return cmdline.Usagef("give either the names to settle or --all")
	}
	return connectAsAdmin(c, func(conn grpc.ClientConnInterface) error {
		s := &settlement{c: c, service: pb.NewBackupServiceClient(conn), deciding: deciding}
		incomplete, err := s.awaitHandOvers(pb.NewAdminServiceClient(conn))
		if err != nil {
			return err
		}
		for _, name := range slices.Compact(slices.Sorted(slices.Values(c.Args().Slice()))) {
			if name == "" {
				return cmdline.Usagef("a name cannot be empty")
			}
			err = cmp.Or(err, s.run(name))
		}
		if c.NArg() == 0 {
			err = s.run("")
		}
		if err = errors.Join(append(s.refusals, incomplete, err)...); err != nil && len(s.losses) == 0 {
			return err
		}
		err = errors.Join(printLosses(c, s.losses), err)
		if c.Bool("redo") && slices.ContainsFunc(s.losses, func(l *pb.ReportedLoss) bool { return l.GetState() == pb.State_STATE_ACCEPTED }) {
			ui.Notef(c, "A minion that was rejected meanwhile has exited, so start those that do not answer.")
		}
		return err
	})
}

// awaitHandOvers waits until the frontends have reported all that the restore lost, so that
// a part of the losses does not pass for all of them. incomplete says who has not.
func (s *settlement) awaitHandOvers(admin pb.AdminServiceClient) (incomplete, err error) {
	for began, told := time.Now(), false; ; time.Sleep(200 * time.Millisecond) {
		status, err := admin.Status(s.c.Context, &pb.StatusRequest{})
		if err != nil {
			return nil, err
		}
		var busy []string
		var stuck []error
		s.members = map[string]bool{}
		for _, f := range status.GetFrontends() {
			s.members[f.GetName()] = f.GetNotAfter() != nil
			problems := f.GetReport().GetProblems()
			disk := slices.IndexFunc(problems, func(p *pb.Problem) bool { return p.GetKind() == pb.ProblemKind_PROBLEM_KIND_DISK })
			unheard := slices.IndexFunc(problems, func(p *pb.Problem) bool {
				return p.GetFinding().GetCode() == finding.HandOver || p.GetFinding().GetCode() == finding.Forgotten
			})
			why := -1
			switch {
			case !f.GetConnected() && f.GetLastSeen() != nil && status.GetTime().AsTime().Sub(f.GetLastSeen().AsTime()).Abs() < time.Second:
				// A frontend calls anew for each attempt to store the new epoch.
				busy = append(busy, f.GetName())
			case !f.GetConnected(), f.GetReport().GetMoreLosses() == 0:
				why = unheard
			case disk >= 0:
				why = disk
			default:
				busy = append(busy, f.GetName())
			}
			if why >= 0 {
				stuck = append(stuck, fmt.Errorf("%s has yet to hand over all that it remembers, so repeat this once it has: %s", display.Name(f.GetName()), display.Text(problems[why].GetText())))
			}
		}
		if waited := time.Since(began); len(busy) > 0 && waited < handOverWait {
			if !told && waited > 2*time.Second {
				ui.Notef(s.c, "Waiting up to a minute for the hand-over of %s.", display.Names(busy))
				told = true
			}
			continue
		}
		if len(busy) > 0 {
			incomplete = fmt.Errorf("%s has yet to hand over all that it remembers; `fleetpki doctor` says why, so repeat this after that is cured", display.Names(busy))
		}
		return errors.Join(append(stuck, incomplete)...), nil
	}
}

// settlement is one run of the command.
type settlement struct {
	c        *cli.Context
	service  pb.BackupServiceClient
	deciding bool
	// members are the frontends that have a certificate on record which is not revoked.
	members map[string]bool

	// losses are those that were listed, or else settled.
	losses   []*pb.ReportedLoss
	refusals []error
}

// run goes through the losses of one name, or through all, a page at a time.
func (s *settlement) run(name string) error {
	for request := (&pb.ListLossesRequest{Name: name}); ; {
		page, err := s.service.ListLosses(s.c.Context, request)
		losses := page.GetLosses()
		switch {
		case err != nil:
			return err
		case !s.deciding:
			s.losses = append(s.losses, losses...)
		case len(losses) > 0:
			err = s.decide(losses)
		case name == "" || request.GetAfter() != "":
		case !page.GetSettledBefore():
			s.refuse("no frontend reports a loss for %s; `fleetpki settle` lists the names", name)
		case s.c.Bool("let-stand"):
			s.refuse("%s is settled already, and a certificate's revocation is final; `fleetpki show` has its history", name)
		default:
			ui.Notef(s.c, "%s is settled already.", display.Name(name))
		}
		if err != nil || page.GetMore() == 0 || len(losses) == 0 {
			return err
		}
		request.After = losses[len(losses)-1].GetId()
	}
}

func (s *settlement) decide(losses []*pb.ReportedLoss) error {
	request := &pb.SettleRequest{LetStand: s.c.Bool("let-stand")}
	for _, l := range losses {
		switch blindly := s.c.Bool("redo") && s.c.Bool("all"); {
		case blindly && l.GetKind() != pb.Kind_KIND_SALT && l.GetState() == pb.State_STATE_REVOKED:
			// The authority has reapplied every certificate's revocation that a CRL proves.
			s.refuse("no CRL proves that the certificate of %s was revoked; if it was, give its name to --redo, and otherwise to --let-stand", l.GetName())
		case blindly && !slices.ContainsFunc(l.GetFrontends(), func(name string) bool { return s.members[name] }):
			// A stolen frontend whose revocation the restore lost can report false losses, until another frontend proves that revocation.
			s.refuse("only a frontend that has been revoked tells of a loss for %s; if you believe it, give that name to --redo, and otherwise to --let-stand", l.GetName())
		default:
			request.Ids = append(request.Ids, l.GetId())
		}
	}
	reply, err := s.service.Settle(s.c.Context, request)
	s.losses = append(s.losses, reply.GetSettled()...)
	s.refusals = append(s.refusals, ui.Map(reply.GetRefusals(), errors.New)...)
	return err
}

func (s *settlement) refuse(format, name string) {
	s.refusals = append(s.refusals, fmt.Errorf(format, display.Name(name)))
}

func printLosses(c *cli.Context, losses []*pb.ReportedLoss) error {
	rows := ui.Map(losses, func(l *pb.ReportedLoss) lossJSON {
		return lossJSON{l.GetName(), display.Word(l.GetKind()), display.Word(l.GetState()), l.GetSerial(), l.GetFingerprint(), l.GetFrontends()}
	})
	outcome := "unsettled"
	if c.Bool("redo") {
		outcome = "decided again"
	} else if c.Bool("let-stand") {
		outcome = "let stand"
	}
	columns := []string{"NAME", "KIND", "WAS", "NOW", "REPORTED BY", "SERIAL OR FINGERPRINT"}
	return ui.List(c, rows, "No frontend reports anything to settle.", columns, func(l lossJSON) []string {
		return []string{display.Name(l.Name), nameCell(l.Kind), l.State, outcome, display.Names(l.Frontends), cmp.Or(l.Serial, l.Fingerprint)}
	})
}
