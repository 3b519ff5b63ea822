package cli

import (
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
)

// reasonCodes are those of RFC 5280 that fit an end entity and are final.
var reasonCodes = map[string]int32{
	"unspecified":            0,
	"key-compromise":         1,
	"affiliation-changed":    3,
	"superseded":             4,
	"cessation-of-operation": 5,
	"privilege-withdrawn":    9,
}

func signCommand() *cli.Command {
	return verb{
		done:    "signed",
		kind:    pb.Kind_KIND_PUPPET,
		changes: []pb.State{pb.State_STATE_REQUESTED},
		holds:   []pb.State{pb.State_STATE_SIGNED},
		call: func(c *cli.Context, admin pb.AdminServiceClient, selection *pb.Selection) (decided, error) {
			request := &pb.SignRequest{Selection: selection, AllowAltNames: c.Bool("allow-alt-names")}
			if c.IsSet("ttl") {
				request.Ttl = durationpb.New(cmdline.Value[time.Duration](c, "ttl"))
			}
			return admin.Sign(c.Context, request)
		},
	}.command(&cli.Command{
		Name:      "sign",
		Usage:     "issue certificates for Puppet requests",
		ArgsUsage: "NAME... | --all",
		Description: `Compare the fingerprint with "puppet agent --fingerprint" on the host.

Examples:
  fleetpki sign web1.example.com --fingerprint 5C:1F:...
  fleetpki sign compiler1.example.com --allow-alt-names --ttl 2y
  fleetpki sign --all --dry-run`,
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "all", Usage: "sign every request that waits"},
			&cli.BoolFlag{Name: "allow-alt-names", Usage: "approve the alt names that the requests ask for"},
			cmdline.Flag("ttl", "", "the certificates' `DURATION`, in place of the authority's --cert-ttl", cmdline.ParseDuration),
		},
	})
}

func acceptCommand() *cli.Command {
	return verb{
		done:        "accepted",
		kind:        pb.Kind_KIND_SALT,
		changes:     []pb.State{pb.State_STATE_PENDING},
		holds:       []pb.State{pb.State_STATE_ACCEPTED},
		picksWinner: true,
		call: func(c *cli.Context, admin pb.AdminServiceClient, selection *pb.Selection) (decided, error) {
			return admin.Accept(c.Context, &pb.AcceptRequest{Selection: selection})
		},
	}.command(&cli.Command{
		Name:      "accept",
		Usage:     "admit Salt keys on every master",
		ArgsUsage: "ID... | --all",
		Description: `Compare the fingerprint with "salt-call --local key.finger" on the minion. When
rival keys claim an id, or its key was rejected, only --fingerprint accepts one.

Examples:
  fleetpki accept web1.example.com --wait
  fleetpki accept web1.example.com --fingerprint 5c:1f:...
  fleetpki accept --all`,
		Flags: []cli.Flag{&cli.BoolFlag{Name: "all", Usage: "accept every pending key that has no rival"}},
	})
}

func rejectCommand() *cli.Command {
	return verb{
		done:    "rejected",
		changes: waitingStates,
		holds:   []pb.State{pb.State_STATE_REJECTED},
		call: func(c *cli.Context, admin pb.AdminServiceClient, selection *pb.Selection) (decided, error) {
			return admin.Reject(c.Context, &pb.RejectRequest{Selection: selection})
		},
	}.command(&cli.Command{
		Name:      "reject",
		Usage:     "refuse Puppet requests and Salt keys that wait",
		ArgsUsage: "NAME...",
		Description: `Certificates and accepted keys are left alone; "fleetpki revoke" withdraws those.

Examples:
  fleetpki reject stranger.example.com
  fleetpki reject web1.example.com --kind salt --fingerprint 5c:1f:...`,
		Flags: []cli.Flag{kindFlag()},
	})
}

func revokeCommand() *cli.Command {
	return verb{
		done:      "revoked",
		changes:   []pb.State{pb.State_STATE_SIGNED, pb.State_STATE_ACCEPTED},
		holds:     []pb.State{pb.State_STATE_REVOKED, pb.State_STATE_REJECTED},
		withdraws: true,
		call: func(c *cli.Context, admin pb.AdminServiceClient, selection *pb.Selection) (decided, error) {
			return admin.Revoke(c.Context, &pb.RevokeRequest{Selection: selection, Reason: reasonCodes[cmdline.Value[string](c, "reason")]})
		},
	}.command(&cli.Command{
		Name:      "revoke",
		Usage:     "revoke a host's certificates and reject its Salt key, everywhere",
		ArgsUsage: "NAME...",
		Description: `The name stays taken; "fleetpki clean" frees it. An exact name also reaches its
Salt id in another letter case, and a frontend of that name. What may still let
the machine in, such as a clone with its key, is named with the command to end it.

Examples:
  fleetpki revoke web1.example.com --reason key-compromise
  fleetpki revoke '*.lab.example.com' --dry-run
  fleetpki revoke alice --kind admin`,
		Flags: []cli.Flag{
			kindFlag(),
			cmdline.ChoiceFlag("reason", "unspecified", "the `REASON` in the CRL",
				"unspecified", "key-compromise", "affiliation-changed", "superseded", "cessation-of-operation", "privilege-withdrawn"),
		},
	})
}

func cleanCommand() *cli.Command {
	return verb{
		done: "cleaned",
		changes: []pb.State{
			pb.State_STATE_REQUESTED, pb.State_STATE_SIGNED, pb.State_STATE_REVOKED,
			pb.State_STATE_PENDING, pb.State_STATE_ACCEPTED, pb.State_STATE_REJECTED, pb.State_STATE_DENIED,
		},
		withdraws: true,
		call: func(c *cli.Context, admin pb.AdminServiceClient, selection *pb.Selection) (decided, error) {
			return admin.Clean(c.Context, &pb.CleanRequest{Selection: selection})
		},
	}.command(&cli.Command{
		Name:      "clean",
		Usage:     "revoke a host, then free its name",
		ArgsUsage: "NAME...",
		Description: `Use it before a host is rebuilt, so that its new keys can enrol. The history stays.

Examples:
  fleetpki clean web1.example.com
  fleetpki clean 'ci-*' --kind salt --yes --no-wait`,
		Flags: []cli.Flag{kindFlag()},
	})
}
