package cli

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/blocklist"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/keystore"
)

const blockPoll = 50 * time.Millisecond

type blockJSON struct {
	Name    string `json:"name"`
	Blocked bool   `json:"blocked"`
	// Puppet and Salt are in_force, pending or beyond. Each is left out where the host has nothing to be shut out of, or if nobody asked.
	Puppet string `json:"puppet,omitempty"`
	Salt   string `json:"salt,omitempty"`
}

func blockCommand() *cli.Command {
	return &cli.Command{
		Name:      "block",
		Usage:     "shut a host out of this frontend's compiler and Salt master, with no authority",
		ArgsUsage: "NAME",
		Description: `Run it on each frontend's machine while "fleetpki revoke" cannot be. It exits 0 once
the host is shut out of all that is behind this frontend. A compiler in mirror mode
is beyond it. The block lasts until "fleetpki unblock", or the real revocation.

Examples:
  fleetpki block web1.example.com
  fleetpki block web1.example.com --dir /var/lib/fleetpki-frontend --no-wait`,
		Flags:  []cli.Flag{&cli.BoolFlag{Name: "no-wait", Usage: "only record the block"}, timeoutFlag()},
		Action: block,
	}
}

func unblockCommand() *cli.Command {
	return &cli.Command{
		Name:      "unblock",
		Usage:     "end a block at this frontend",
		ArgsUsage: "NAME",
		Description: `A stock minion quits when it is refused, so start it again afterwards.

Examples:
  fleetpki unblock web1.example.com`,
		Flags:  []cli.Flag{timeoutFlag()},
		Action: unblock,
	}
}

func blockArguments(c *cli.Context) (dir datadir.Dir, name string, err error) {
	name, exact := glob.Unescape(c.Args().First())
	if c.NArg() != 1 || !exact {
		return "", "", cmdline.Usagef("give exactly one name, and no glob; for a minion whose id is web*, write 'web[*]'")
	}
	if keystore.CheckID(name) != nil {
		return "", "", cmdline.Usagef("%.300q is neither a certname nor a minion's id", name)
	}
	if dir = datadir.Dir(dataDir(c)); !durable.Exists(dir.Certificate(pb.Role_ROLE_FRONTEND)) {
		return "", "", fmt.Errorf("no frontend has joined in %s; run this on a frontend's machine, as root or its user, and give its --dir", dir)
	}
	return dir, name, nil
}

// awaitBlock asks the frontend until done, or until the time is over. It returns the last answer, whose block may be nil.
func awaitBlock(c *cli.Context, dir datadir.Dir, name string, done func(*pb.OwnStatus, *pb.BlockStatus) bool) (*pb.OwnStatus, *pb.BlockStatus, error) {
	for deadline := time.Now().Add(cmdline.Value[time.Duration](c, "timeout")); ; {
		own, failure := askFrontend(c, dir)
		if failure != nil {
			return nil, nil, errors.New(finding.Text(failure))
		}
		var status *pb.BlockStatus
		if i := slices.IndexFunc(own.GetBlocks(), func(b *pb.BlockStatus) bool { return b.GetName() == name }); i >= 0 {
			status = own.GetBlocks()[i]
		}
		if done(own, status) || time.Now().After(deadline) {
			return own, status, nil
		}
		if !flow.Sleep(c.Context, blockPoll) {
			return nil, nil, c.Err()
		}
	}
}

// obstacles returns what keeps a frontend's Salt master from enforcing, and whether waiting is of no use.
func obstacles(own *pb.OwnStatus) (texts []string, hopeless bool) {
	for _, problem := range own.GetReport().GetProblems() {
		if kind := problem.GetKind(); problem.GetHold() != pb.Hold_HOLD_UNSPECIFIED && (kind == pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR || kind == pb.ProblemKind_PROBLEM_KIND_SALT_MASTER) {
			texts, hopeless = append(texts, display.Text(problem.GetText())), hopeless || problem.GetHold() == finding.Blocks
		}
	}
	return texts, hopeless
}

func block(c *cli.Context) error {
	dir, name, err := blockArguments(c)
	if err != nil {
		return err
	}
	if err := blocklist.Add(dir, name); err != nil {
		return fmt.Errorf("cannot record the block: %w", err)
	}
	result := blockJSON{Name: name, Blocked: true}
	if c.Bool("no-wait") {
		ui.Printf(c, "The block of %s is recorded.\n", display.Name(name))
		return ui.JSON(c, result)
	}
	told := false
	own, status, err := awaitBlock(c, dir, name, func(own *pb.OwnStatus, status *pb.BlockStatus) bool {
		_, hopeless := obstacles(own)
		waits := status.GetSalt() == pb.Reach_REACH_PENDING && !hopeless
		if waits && !told {
			ui.Notef(c, "Waiting for the Salt master to change its session key.")
			told = true
		}
		return status != nil && !waits
	})
	if err == nil {
		result.Puppet, result.Salt = display.Word(status.GetPuppet()), display.Word(status.GetSalt())
		err = judgeBlock(c, name, own, status)
	}
	if err != nil {
		err = errors.Join(errors.New("the block is recorded, but it is not in force on all that is behind this frontend"), err)
	}
	return errors.Join(err, ui.JSON(c, result))
}

// judgeBlock prints where a block is in force, and returns where it is not.
func judgeBlock(c *cli.Context, name string, own *pb.OwnStatus, status *pb.BlockStatus) error {
	shown := display.Name(name)
	var errs []error
	for _, id := range status.GetOtherIds() {
		errs = append(errs, fmt.Errorf("the Salt master still lets in %s, which differs only in letter case; if that is this machine, run `%s`", display.Name(id), decisionLine(c, glob.Escape(id), "block")))
	}
	switch {
	case status == nil:
		return fmt.Errorf("the frontend has not taken it up; see `%s`, and restart it if it has been upgraded since it started", commandLine(c, "status"))
	case errs != nil:
	case !status.GetKnown():
		return fmt.Errorf("this frontend knows no live certificate and no accepted key of %s; if the name is wrong or revoked already, run `%s`", shown, decisionLine(c, glob.Escape(name), "unblock"))
	case status.GetPuppet() == pb.Reach_REACH_UNSPECIFIED && status.GetSalt() == pb.Reach_REACH_UNSPECIFIED:
		return fmt.Errorf("no compiler or Salt master that serves %s is behind this frontend; run the command beside those", shown)
	}
	switch status.GetPuppet() {
	case pb.Reach_REACH_IN_FORCE:
		ui.Printf(c, "%s is shut out of the compiler.\n", shown)
	case pb.Reach_REACH_BEYOND:
		errs = append(errs, fmt.Errorf("the compiler still serves %s: in mirror mode it goes by the CRL, which only the authority can sign; keep the host out with a firewall, or a deny rule in the compiler's auth.conf", shown))
	default:
	}
	switch status.GetSalt() {
	case pb.Reach_REACH_IN_FORCE:
		ui.Printf(c, "%s is cut off from the Salt master.\n", shown)
	case pb.Reach_REACH_PENDING:
		causes, _ := obstacles(own)
		if causes == nil {
			causes = []string{"it has yet to change its session key; run the command again to go on waiting"}
		}
		errs = append(errs, fmt.Errorf("the Salt master may still send jobs to %s: %s", shown, strings.Join(causes, "; ")))
	default:
	}
	ui.Notef(c, "This holds at %s only. Block the host at each other frontend, and run `%s` once the authority is back.", display.Name(own.GetName()), display.Shell(display.EndingIn(glob.Escape(name), "fleetpki", "revoke")...))
	return errors.Join(errs...)
}

func unblock(c *cli.Context) error {
	dir, name, err := blockArguments(c)
	if err != nil {
		return err
	}
	if err := blocklist.Remove(dir, name); err != nil {
		return fmt.Errorf("cannot end the block: %w", err)
	}
	own, status, err := awaitBlock(c, dir, name, func(_ *pb.OwnStatus, status *pb.BlockStatus) bool { return status == nil })
	if err == nil && status != nil {
		err = fmt.Errorf("see `%s`", commandLine(c, "status"))
	}
	if err != nil {
		return fmt.Errorf("the block is off the record, but the frontend has not lifted it: %w", err)
	}
	for _, other := range own.GetBlocks() {
		if netaddr.FoldCase(other.GetName()) == netaddr.FoldCase(name) {
			return fmt.Errorf("%s is blocked under that spelling; run `%s`", display.Name(other.GetName()), decisionLine(c, glob.Escape(other.GetName()), "unblock"))
		}
	}
	ui.Printf(c, "%s is not blocked at %s.\n", display.Name(name), display.Name(own.GetName()))
	if own.GetReport().GetSaltMaster() != nil {
		ui.Notef(c, "A stock minion quits when it is refused, so start it again if it has.")
	}
	return ui.JSON(c, blockJSON{Name: name})
}
