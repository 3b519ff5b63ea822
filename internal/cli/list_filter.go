package cli

import (
	"errors"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

// goneFlags are the filters that list and clean share.
func goneFlags() []cli.Flag {
	return []cli.Flag{
		cmdline.Flag("not-seen", "", "only hosts that are known to have been silent for `DURATION`, in Puppet and in Salt", display.ParseDuration),
		&cli.BoolFlag{Name: "expired", Usage: "only unrevoked certificates that have ended"},
	}
}

func selectsGone(c *cli.Context) bool { return c.IsSet("not-seen") || c.Bool("expired") }

// notSeen is nil without the flag.
func notSeen(c *cli.Context) *durationpb.Duration {
	if !c.IsSet("not-seen") {
		return nil
	}
	return durationpb.New(cmdline.Value[time.Duration](c, "not-seen"))
}

var issuerIDStart = regexp.MustCompile(`^[0-9a-f]{8,32}$`)

func parseIssuerID(text string) (string, error) {
	if text = strings.ToLower(text); !issuerIDStart.MatchString(text) {
		return "", errors.New("give a CA's id as `fleetpki ca show` prints it, or at least its first 8 hex digits")
	}
	return text, nil
}

// wantedExtensions names each extension as entries do, whether it was given by name or by OID.
func wantedExtensions(c *cli.Context) (map[string]string, error) {
	wanted := map[string]string{}
	for _, pair := range c.StringSlice("extension") {
		name, value, ok := strings.Cut(pair, "=")
		if !ok {
			return nil, cmdline.Usagef("invalid value %q for --extension: write KEY=VALUE, such as pp_role=web", pair)
		}
		extension, err := ca.NewExtension(name, value)
		if err != nil {
			return nil, cmdline.Usagef("invalid value %q for --extension: %w", pair, err)
		}
		if other, twice := wanted[extension.Name()]; twice && other != value {
			return nil, cmdline.Usagef("--extension gives %s two values, and a certificate has only one", extension.Name())
		}
		wanted[extension.Name()] = value
	}
	return wanted, nil
}

func isFiltered(r *pb.ListRequest) bool {
	return r.GetNotSeen() != nil || r.GetExpired() || r.GetIssuer() != "" || len(r.GetExtensions()) > 0
}

// eachSelected is eachEntry for a request that may have filters. It says how many hosts were passed over, and why.
func eachSelected(c *cli.Context, admin pb.AdminServiceClient, request *pb.ListRequest, visit func(*pb.Entry) error) error {
	stream, err := admin.List(c.Context, request)
	if err != nil {
		return err
	}
	unknown := map[string]map[string]bool{}
	err = rpc.EachPage(stream, func(page *pb.ListResponse) error {
		unjudged := len(request.GetReadiness()) > 0 && slices.ContainsFunc(page.GetEntries(), func(e *pb.Entry) bool { return e.GetReadiness() == pb.Readiness_READINESS_UNSPECIFIED })
		if isFiltered(request) && !page.GetFiltered() || unjudged {
			return errors.New("the authority's release does not know these filters; upgrade it")
		}
		for _, e := range page.GetPassedOver() {
			if unknown[e.GetUnknown()] == nil {
				unknown[e.GetUnknown()] = map[string]bool{}
			}
			unknown[e.GetUnknown()][e.GetName()] = true
		}
		for _, e := range page.GetEntries() {
			if err := visit(e); err != nil {
				return err
			}
		}
		return nil
	})
	for _, why := range slices.Sorted(maps.Keys(unknown)) {
		ui.Notef(c, "Passed over %s as unknown: %s.", ui.Plural(len(unknown[why]), "host"), display.Text(why))
	}
	return err
}

// resolveGone is resolve with --not-seen or --expired. Names and globs only narrow what those select.
func (v verb) resolveGone(c *cli.Context, admin pb.AdminServiceClient) (*plan, error) {
	p, patterns := &plan{seen: map[targetKey]bool{}}, c.Args().Slice()
	if len(patterns) == 0 {
		patterns = []string{""}
	}
	var matches []*pb.Entry
	for _, pattern := range patterns {
		request := &pb.ListRequest{Pattern: pattern, Kind: chosenKind(c), NotSeen: notSeen(c), Expired: c.Bool("expired")}
		if err := eachSelected(c, admin, request, func(e *pb.Entry) error {
			if !glob.IsPattern(pattern) || glob.Match(pattern, e.GetName()) {
				matches = append(matches, e)
			}
			return nil
		}); err != nil {
			return nil, err
		}
	}
	v.addMatches(p, matches)
	return p, nil
}

// withoutMissing takes a name that is free already for a success, and drops a glob that matches nothing.
func withoutMissing(decided, unmatched []*pb.Outcome) []*pb.Outcome {
	for _, o := range decided {
		if o.GetResult() == pb.Result_RESULT_NOT_FOUND {
			o.Result, o.Message = pb.Result_RESULT_UNCHANGED, "nothing has this name"
		}
	}
	return slices.DeleteFunc(unmatched, func(o *pb.Outcome) bool { return o.GetResult() == pb.Result_RESULT_NOT_FOUND })
}
