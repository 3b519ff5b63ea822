package catalog

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"unique"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

// row is what one name holds of one kind. A million of them must fit beside an authority, so it has only what differs from host to host.
type row struct {
	// text is the name, after its lower-case form if that differs. It is empty in a row that is free.
	text  string
	parts nameSketch
	// These are Unix times. end is that of the latest unrevoked certificate, and never if there is none.
	start, end, seen int64
	shared           unique.Handle[traits]
}

// traits are what most hosts have in common with many others, and so are kept once.
type traits struct {
	// Each of these is a set, as join writes it. A fact is NAME=VALUE.
	issuers, masters, facts unique.Handle[string]
	members                 memberSketch
	// crlEnd is a Unix time.
	crlEnd int64
	// nameAt is where the name begins in a row's text.
	nameAt int
	// states has a bit for each state of an entry.
	states, waiting uint16
	kind, readiness uint8
	// serialOnly is for a name that is listed only until its certificates end.
	serialOnly bool
	unmoved    bool
}

func (r *row) name() string { return r.text[r.shared.Value().nameAt:] }

func (r *row) isSignedHost() bool {
	return r.shared.Value().states == signed && !r.shared.Value().serialOnly
}

// folded returns the name in lower case.
func (r *row) folded() string {
	if end := r.shared.Value().nameAt; end > 0 {
		return r.text[:end]
	}
	return r.text
}

const never = math.MaxInt64

var waitingStates = maskOf(rpc.WaitingStates()...)

var signed = maskOf(pb.State_STATE_SIGNED)

func maskOf[T ~int32](values ...T) (mask uint16) {
	for _, value := range values {
		mask |= 1 << (value & 15)
	}
	return mask
}

// separator is no part of any text, since texts are UTF-8.
const separator = "\xff"

func join(set []string) unique.Handle[string] {
	set = slices.DeleteFunc(set, func(text string) bool { return text == "" })
	if slices.Sort(set); len(set) == 0 {
		return unique.Make("")
	}
	return unique.Make(separator + strings.Join(slices.Compact(set), separator) + separator)
}

func newRow(entries []*pb.Entry) row {
	first := entries[0]
	r := row{text: strings.Clone(first.GetName()), end: never}
	t := traits{kind: uint8(first.GetKind()), serialOnly: first.GetSerialOnly()} //nolint:gosec // It is small.
	folded := strings.ToLower(r.text)
	if r.parts.add(folded); folded != r.text {
		r.text, t.nameAt = folded+r.text, len(folded)
	}
	var issuers, masters, facts []string
	for _, e := range entries {
		if t.states |= maskOf(e.GetState()); maskOf(e.GetState())&waitingStates != 0 {
			t.waiting++
		}
		// A certificate that cannot be read counts as ended.
		if end := e.GetNotAfter().GetSeconds(); e.GetState() == pb.State_STATE_SIGNED && (r.end == never || end > r.end) {
			r.start, r.end = e.GetNotBefore().GetSeconds(), end
		}
		t.unmoved, t.crlEnd = t.unmoved || e.GetUnmoved(), max(t.crlEnd, CRLEnd(e.GetHolding()))
		// Only signed entries have one, and a request or a revoked host may come before them.
		t.readiness = max(t.readiness, uint8(e.GetReadiness())) //nolint:gosec // It is small.
		r.seen = max(r.seen, e.GetLastSeen().GetSeconds())
		issuers = append(issuers, e.GetIssuer())
		masters = append(append(masters, e.GetSeenBy()...), e.GetSeenAt())
		for name, value := range e.GetExtensions() {
			facts = append(facts, name+"="+value)
			t.members.add(name)
		}
	}
	t.members.add(slices.Concat(issuers, masters, facts)...)
	t.issuers, t.masters, t.facts = join(issuers), join(masters), join(facts)
	r.shared = unique.Make(t)
	return r
}

// newRows takes entries of which those of one name and kind come together.
func newRows(entries []*pb.Entry) (rows []row) {
	for len(entries) > 0 {
		n := 1
		for n < len(entries) && entries[n].GetName() == entries[0].GetName() && entries[n].GetKind() == entries[0].GetKind() {
			n++
		}
		rows, entries = append(rows, newRow(entries[:n])), entries[n:]
	}
	return rows
}

// ordering is what a list of rows is sorted by. The zero one is by name.
type ordering struct {
	by   pb.Order
	fact string
}

// text returns the value that a row is sorted by, where that is no number.
func (o ordering) text(r *row) string {
	switch o.by {
	case pb.Order_ORDER_ISSUER:
		return strings.TrimSuffix(r.shared.Value().issuers.Value(), separator)
	case pb.Order_ORDER_MASTER:
		return strings.TrimSuffix(r.shared.Value().masters.Value(), separator)
	case pb.Order_ORDER_FACT:
		_, rest, _ := strings.Cut(r.shared.Value().facts.Value(), separator+o.fact+"=")
		value, _, _ := strings.Cut(rest, separator)
		return value
	default:
		return ""
	}
}

// stateOrder puts what needs an admin first.
var stateOrder = []uint16{waitingStates, maskOf(pb.State_STATE_SIGNED, pb.State_STATE_ACCEPTED)}

func (o ordering) number(r *row) int64 {
	switch o.by {
	case pb.Order_ORDER_STATE:
		has := r.shared.Value().states
		rank := slices.IndexFunc(stateOrder, func(states uint16) bool { return has&states != 0 })
		return int64(cmp.Or(rank+1, len(stateOrder)+1))<<16 | int64(has)
	case pb.Order_ORDER_END:
		return r.end
	case pb.Order_ORDER_LAST_SEEN:
		return r.seen
	case pb.Order_ORDER_UNSPECIFIED:
		return 0
	default:
		if o.text(r) == "" {
			return never
		}
		return 0
	}
}

func (o ordering) compare(x, y *row) int {
	if order := cmp.Compare(o.number(x), o.number(y)); order != 0 {
		return order
	}
	if order := strings.Compare(o.text(x), o.text(y)); order != 0 {
		return order
	}
	if order := strings.Compare(x.folded(), y.folded()); order != 0 {
		return order
	}
	return cmp.Or(strings.Compare(x.name(), y.name()), cmp.Compare(x.shared.Value().kind, y.shared.Value().kind))
}
