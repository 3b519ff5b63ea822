package cli

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
)

type outcomeJSON struct {
	Name        string `json:"name"`
	Kind        string `json:"kind,omitempty"`
	Result      string `json:"result"`
	Message     string `json:"message,omitempty"`
	Fingerprint string `json:"fingerprint,omitempty"`
	Serial      string `json:"serial,omitempty"`
	// Remains is what may still let the same machine in, and MoreRemain says that the list was cut.
	Remains    []remainderJSON `json:"remains,omitempty"`
	MoreRemain bool            `json:"more_remain,omitempty"`
}

func succeeded(o *pb.Outcome) bool {
	return o.GetResult() == pb.Result_RESULT_CHANGED || o.GetResult() == pb.Result_RESULT_UNCHANGED
}

func failures(outcomes []*pb.Outcome) error {
	var errs []error
	for _, o := range outcomes {
		if !succeeded(o) {
			subject := display.Name(o.GetName())
			if o.GetKind() != pb.Kind_KIND_UNSPECIFIED {
				subject += " (" + display.Word(o.GetKind()) + ")"
			}
			errs = append(errs, fmt.Errorf("%s: %s", subject, display.Text(cmp.Or(o.GetMessage(), display.Word(o.GetResult())))))
		}
	}
	return errors.Join(errs...)
}

func (v verb) printOutcomes(c *cli.Context, outcomes []*pb.Outcome) {
	if len(outcomes) == 0 {
		notef(c, "Nothing waits to be %s.", v.done)
	}
	var table display.Table
	for _, o := range outcomes {
		result := v.done
		switch {
		case !succeeded(o):
			continue
		case o.GetResult() == pb.Result_RESULT_UNCHANGED:
			result = "already " + v.done
		case c.Bool("dry-run"):
			result = "would " + c.Command.Name
		}
		subject := cmp.Or(labelled("serial", o.GetSerial()), o.GetFingerprint())
		table.Row(result, display.Word(o.GetKind()), display.Name(o.GetName()), clauses(subject, o.GetMessage()))
	}
	printf(c, "%s", &table)
	printRemains(c, outcomes)
}

func outcomesJSON(c *cli.Context, outcomes []*pb.Outcome) []outcomeJSON {
	return convert(outcomes, func(o *pb.Outcome) outcomeJSON {
		return outcomeJSON{
			Name: o.GetName(), Kind: display.Word(o.GetKind()), Result: display.Word(o.GetResult()),
			Message: o.GetMessage(), Fingerprint: o.GetFingerprint(), Serial: o.GetSerial(),
			Remains: remaindersJSON(c, o), MoreRemain: o.GetMoreRemain(),
		}
	})
}
