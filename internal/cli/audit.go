package cli

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state/locate"
)

type auditJSON struct {
	Name string `json:"name"`
	historyJSON
}

func auditCommand() *cli.Command {
	return &cli.Command{
		Name:      "audit",
		Usage:     "show who did what, when, from where and through which frontend",
		ArgsUsage: "[NAME]",
		Description: `NAME may be a glob. With --json, each event is one line. For a host that is
named verify, write '[v]erify'.

Examples:
  fleetpki audit web1.example.com
  fleetpki audit --since 7d --by alice
  fleetpki audit --follow --json --after 1041`,
		Flags: []cli.Flag{
			cmdline.ChoiceFlag("kind", "", "only this `KIND`", "puppet", "salt", "frontend", "admin"),
			cmdline.Flag("since", "", "only from `TIME` on: a date, an RFC 3339 time, or a duration ago", parseMoment),
			cmdline.Flag("until", "", "only before `TIME`", parseMoment),
			&cli.StringFlag{Name: "by", Usage: "only what the admin, frontend or user `NAME` did"},
			&cli.Uint64Flag{Name: "after", Usage: "only the changes after `REVISION`, to resume"},
			&cli.BoolFlag{Name: "follow", Usage: "go on with new events, also after an outage"},
		},
		Subcommands: []*cli.Command{auditVerifyCommand()},
		Action:      audit,
	}
}

// parseMoment reads a date as its start in UTC, the zone in which times are printed.
func parseMoment(text string) (time.Time, error) {
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if t, err := time.Parse(layout, text); err == nil {
			return t, nil
		}
	}
	ago, err := display.ParseDuration(text)
	if err != nil {
		return time.Time{}, errors.New("write a date such as 2026-01-31, a time such as 2026-01-31T09:00:00Z, or a duration such as 7d")
	}
	return time.Now().Add(-ago), nil
}

func audit(c *cli.Context) error {
	if c.NArg() > 1 {
		return cmdline.Usagef("give one name, or a glob in quotes")
	}
	moment := func(flag string) *timestamppb.Timestamp {
		if !c.IsSet(flag) {
			return nil
		}
		return timestamppb.New(cmdline.Value[time.Time](c, flag))
	}
	request := &pb.TrailRequest{
		Pattern: c.Args().First(), Kind: chosenKind(c), Since: moment("since"), Until: moment("until"),
		Actor: c.String("by"), AfterRevision: c.Uint64("after"), Follow: c.Bool("follow"),
	}
	return connectAsAdmin(c, func(conn grpc.ClientConnInterface) error {
		trail := pb.NewAuditServiceClient(conn)
		if !request.GetFollow() {
			return printTrail(c.Context, c, trail, request)
		}
		return untilSignal(c.Context, func(ctx context.Context) error { return followTrail(ctx, c, trail, request) })
	})
}

func followTrail(ctx context.Context, c *cli.Context, trail pb.AuditServiceClient, request *pb.TrailRequest) error {
	for told := ""; ; {
		err := printTrail(ctx, c, trail, request)
		if ctx.Err() == nil && errkind.Of(err) != errkind.Unavailable {
			return err
		}
		if ctx.Err() == nil && err.Error() != told {
			told = err.Error()
			ui.Notef(c, "warning: %s", told)
		}
		if !flow.Sleep(ctx, time.Second) {
			return ctx.Err()
		}
	}
}

// printTrail also moves the request on past what it has printed, so that a retry resumes there.
func printTrail(ctx context.Context, c *cli.Context, trail pb.AuditServiceClient, request *pb.TrailRequest) error {
	stream, err := trail.Trail(ctx, request)
	if err != nil {
		return err
	}
	return rpc.EachPage(stream, func(page *pb.TrailResponse) error {
		for _, item := range page.GetItems() {
			if err := printAudited(c, auditJSON{item.GetEvent().GetName(), newHistoryJSON(item)}); err != nil {
				return err
			}
			request.AfterRevision = item.GetRevision()
		}
		return nil
	})
}

// printAudited writes a line that stands alone, since no table can be laid out for a stream.
func printAudited(c *cli.Context, item auditJSON) error {
	var by string
	// An agent or a minion that asks for the first time has proved no name.
	if item.Actor.Role != "" || item.Actor.Name != "" {
		by = "by " + item.Actor.label()
	}
	return ui.Resultf(c, item, "%s  %d  %s  %s  %s  %s\n", item.Time, item.Revision, item.Action, nameCell(item.Kind), nameCell(item.Name), clauses(
		by, labelled("through", item.Actor.Frontend), labelled("from", item.Actor.Source), item.details()))
}

type verifyJSON struct {
	OK          bool   `json:"ok"`
	Revision    uint64 `json:"revision"`
	Anchor      string `json:"anchor"`
	Fault       string `json:"fault,omitempty"`
	BadRevision uint64 `json:"bad_revision,omitempty"`
}

func auditVerifyCommand() *cli.Command {
	return &cli.Command{
		Name:  "verify",
		Usage: "check the log's hash chain and the store's invariants",
		Description: `It works while the authority serves, and on its data directory while it does not.
Keep the anchor that it prints somewhere else: only that shows a rewritten log.

Examples:
  fleetpki audit verify
  fleetpki audit verify --anchor "$(cat last-anchor)"`,
		Flags:  []cli.Flag{cmdline.Flag("anchor", "", "also check that the log still holds `ANCHOR`, from an earlier check", parseAnchor)},
		Action: auditVerify,
	}
}

func parseAnchor(text string) (*pb.Position, error) {
	number, digest, _ := strings.Cut(strings.TrimSpace(text), ":")
	revision, numberErr := strconv.ParseUint(number, 10, 64)
	hash, hashErr := hex.DecodeString(digest)
	if numberErr != nil || hashErr != nil || len(hash) != sha256.Size {
		return nil, errors.New("write the REVISION:HASH that `fleetpki audit verify` printed")
	}
	return &pb.Position{Revision: revision, Hash: hash}, nil
}

func auditVerify(c *cli.Context) error {
	anchor := cmdline.Value[*pb.Position](c, "anchor")
	var reply *pb.VerifyResponse
	err := connectAsAdmin(c, func(conn grpc.ClientConnInterface) (err error) {
		reply, err = pb.NewAuditServiceClient(conn).Verify(c.Context, &pb.VerifyRequest{Anchor: anchor})
		return err
	})
	if kind := errkind.Of(err); err != nil && kind != errkind.Forbidden && kind != errkind.Exhausted {
		if isAuthority, _ := locate.Initialized(dataDir(c)); isAuthority {
			var localErr error
			if reply, localErr = offline.VerifyStopped(c.Context, dataDir(c), anchor); localErr == nil {
				err = nil
			}
			err = errors.Join(localErr, err)
		}
	}
	if err != nil {
		return err
	}
	head := reply.GetHead()
	result := verifyJSON{reply.GetFault() == "", head.GetRevision(), fmt.Sprintf("%d:%x", head.GetRevision(), head.GetHash()), reply.GetFault(), reply.GetBadRevision()}
	if !result.OK {
		return errors.Join(fmt.Errorf("%s; keep a copy of the store as evidence, and put a sound one back with `fleetpki restore`", result.Fault), ui.JSON(c, result))
	}
	return ui.Resultf(c, result, "The log's %d entries are sound, and the store is what they make of it.\nAnchor: %s\n", result.Revision, result.Anchor)
}
