package authority

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/hierarchy"
	"github.com/fleetpki/fleetpki/internal/authority/presence"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/skim"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	listPage   = 200
	maxHistory = 200
)

var statesOfKind = map[pb.Kind][]pb.State{
	pb.Kind_KIND_PUPPET: {pb.State_STATE_REQUESTED, pb.State_STATE_SIGNED, pb.State_STATE_REVOKED},
	pb.Kind_KIND_SALT:   {pb.State_STATE_PENDING, pb.State_STATE_ACCEPTED, pb.State_STATE_REJECTED, pb.State_STATE_DENIED},
}

// errPageFull ends the listing of a kind that has reached the request's limit.
var errPageFull = errors.New("page full")

// List sends the matching entries a page at a time. No transaction is open during send.
// With not_seen it also sends the hosts that it passes over, which have Unknown set.
func (a *Authority) List(ctx context.Context, c Caller, r *pb.ListRequest, send func([]*pb.Entry) error) error {
	if err := c.RequireReader(); err != nil {
		return err
	}
	if r.GetAfter() != "" && r.GetKind() == pb.Kind_KIND_UNSPECIFIED {
		return errkind.Invalid.Errorf("each kind is listed in an order of its own; give the kind in which to go on after a name")
	}
	r, watch, err := a.prepareFilters(ctx, r)
	if err != nil {
		return err
	}
	judge, err := state.Read(ctx, a.db, a.ca.Judge)
	if err != nil {
		return err
	}
	sight := func(entries []*pb.Entry) ([]*pb.Entry, error) {
		if len(entries) == 0 || r.GetNamesOnly() && watch == nil && r.GetIssuer() == "" && len(r.GetReadiness()) == 0 {
			return entries, nil
		}
		return state.Read(ctx, a.db, func(v *state.View) []*pb.Entry {
			if entries = withSightings(v, entries, r, watch); len(entries) > 0 && entries[0].GetKind() == pb.Kind_KIND_PUPPET {
				addStandings(v, judge, entries)
			}
			return slices.DeleteFunc(entries, func(e *pb.Entry) bool { return standsOtherwise(e, r) })
		})
	}
	for _, kind := range hostKinds(r.GetKind()) {
		l := &listing{caller: c, request: r, sight: sight, send: send}
		err := a.listKind(ctx, kind, l)
		if err == nil && r.GetWithLost() && statesOfKind[kind] != nil {
			err = a.listLost(ctx, kind, l)
		}
		if err != nil && !errors.Is(err, errPageFull) {
			return err
		}
	}
	return nil
}

func (a *Authority) listKind(ctx context.Context, kind pb.Kind, l *listing) error {
	span, possible := rangeOf(kind, l.request)
	describeHost, describeMinion := a.hostEntry, minionEntries
	if l.request.GetNamesOnly() && l.request.GetExpiresBefore() == nil && len(l.request.GetExtensions()) == 0 {
		describeHost, describeMinion = bareHostEntry, bareMinionEntries
	}
	switch {
	case !possible:
		return nil
	case kind == pb.Kind_KIND_PUPPET:
		read := func(v *state.View, r state.Range) []state.Certname { return v.Certnames(r, a.now()) }
		return eachPage(ctx, a.db, span, read, func(n state.Certname) string { return n.Name }, l.wants, func(names []state.Certname) error {
			return l.emit(flatMap(slices.DeleteFunc(names, l.endsLater), func(n state.Certname) []*pb.Entry { return certnameEntries(n, describeHost) }))
		})
	case kind == pb.Kind_KIND_SALT:
		return eachPage(ctx, a.db, span, (*state.View).Minions, (*pb.Minion).GetId, l.wants, func(minions []*pb.Minion) error {
			return l.emit(flatMap(minions, describeMinion))
		})
	default:
		return a.listMembers(ctx, kind, l)
	}
}

// rangeOf narrows a listing to what the indexes can find, and reports whether a kind can match at all.
func rangeOf(kind pb.Kind, r *pb.ListRequest) (state.Range, bool) {
	span := state.Range{Prefix: glob.Prefix(r.GetPattern()), After: r.GetAfter(), Limit: listPage}
	for _, s := range statesOfKind[kind] {
		if slices.Contains(r.GetStates(), s) {
			span.States = append(span.States, s)
		}
	}
	if kind == pb.Kind_KIND_SALT && r.GetExpiresBefore() != nil || kind != pb.Kind_KIND_PUPPET && len(r.GetReadiness()) > 0 {
		return span, false
	}
	return span, len(r.GetStates()) == 0 || len(span.States) > 0 || statesOfKind[kind] == nil
}

// eachPage is [state.EachPage] for the records whose names are wanted.
func eachPage[T any](ctx context.Context, db *state.DB, span state.Range,
	read func(*state.View, state.Range) []T, name func(T) string, wanted func(string) bool, fn func([]T) error,
) error {
	return state.EachPage(ctx, db, span, read, name, func(page []T) error {
		return fn(slices.DeleteFunc(page, func(record T) bool { return !wanted(name(record)) }))
	})
}

func flatMap[T any](records []T, entries func(T) []*pb.Entry) []*pb.Entry {
	all := make([]*pb.Entry, 0, len(records))
	for _, record := range records {
		all = append(all, entries(record)...)
	}
	return all
}

func (a *Authority) listMembers(ctx context.Context, kind pb.Kind, l *listing) error {
	if err := l.caller.RequireFullReader(); err != nil {
		return err
	}
	entries, err := state.Read(ctx, a.db, func(v *state.View) []*pb.Entry {
		names := slices.DeleteFunc(v.Holders(memberRoles[kind]), func(name string) bool { return !l.wants(name) })
		return flatMap(names, func(name string) []*pb.Entry { return a.memberEntries(v, kind, name) })
	})
	if err != nil {
		return err
	}
	return l.emit(entries)
}

// Show returns what is held under a name, and what has happened to it.
func (a *Authority) Show(ctx context.Context, c Caller, r *pb.ShowRequest) (*pb.ShowResponse, error) {
	name, kinds := r.GetName(), hostKinds(r.GetKind())
	if err := cmp.Or(c.RequireReader(), mayReach(c, r.GetKind(), name)); err != nil {
		return nil, err
	}
	reply := &pb.ShowResponse{}
	err := a.db.View(ctx, func(v *state.View) error {
		describe := a.describer(v)
		reply.Entries = flatMap(kinds, func(kind pb.Kind) []*pb.Entry { return describe(kind, name) })
		history := slices.DeleteFunc(append(v.History(name, maxHistory), v.Refusals(name)...), func(item *pb.HistoryItem) bool {
			return !slices.Contains(kinds, item.GetEvent().GetKind())
		})
		slices.SortStableFunc(history, func(x, y *pb.HistoryItem) int { return x.GetTime().AsTime().Compare(y.GetTime().AsTime()) })
		reply.History = history[max(0, len(history)-maxHistory):]
		if len(reply.GetEntries())+len(history) == 0 {
			return errkind.NotFound.Errorf("%s", unknownName(v, c, kinds, name))
		}
		return nil
	})
	return reply, err
}

// describer returns what gives the entries of a name, with all that a listing says of them.
func (a *Authority) describer(v *state.View) func(pb.Kind, string) []*pb.Entry {
	judge := sync.OnceValue(func() hierarchy.Judge { return a.ca.Judge(v) })
	return func(kind pb.Kind, name string) []*pb.Entry {
		entries := a.entriesOf(v, kind, name)
		for _, e := range entries {
			presence.AddLastSeen(v, e)
		}
		addStandings(v, judge(), entries)
		return entries
	}
}

func (a *Authority) entriesOf(v *state.View, kind pb.Kind, name string) []*pb.Entry {
	switch kind {
	case pb.Kind_KIND_PUPPET:
		return certnameEntries(v.Certname(name, a.now()), a.hostEntry)
	case pb.Kind_KIND_SALT:
		return minionEntries(v.Minion(name))
	default:
		return a.memberEntries(v, kind, name)
	}
}

// AcceptedIDs returns the ids that have an accepted Salt key, in order.
func (a *Authority) AcceptedIDs(ctx context.Context) ([]string, error) {
	return state.Read(ctx, a.db, func(v *state.View) []string { return v.NamesIn(pb.State_STATE_ACCEPTED) })
}

// listing applies a request's filters and limit to the entries of one kind, in order of name.
type listing struct {
	caller  Caller
	request *pb.ListRequest
	sight   func([]*pb.Entry) ([]*pb.Entry, error)
	send    func([]*pb.Entry) error
	names   uint32 // how many have been sent
}

func (l *listing) wants(name string) bool {
	pattern := l.request.GetPattern()
	return name > l.request.GetAfter() && l.caller.Covers(name) && (pattern == "" || name == pattern || glob.Match(pattern, name))
}

// emit sends the entries that match, and returns errPageFull once the limit is reached.
func (l *listing) emit(entries []*pb.Entry) error {
	entries, err := l.sight(slices.DeleteFunc(entries, l.excludes))
	if entries = l.withinLimit(entries); len(entries) == 0 {
		return err
	}
	for _, e := range entries {
		if l.request.GetNamesOnly() {
			*e = pb.Entry{Name: e.GetName(), Kind: e.GetKind(), State: e.GetState(), Unknown: e.GetUnknown()}
		} else if !l.request.GetWithPem() {
			e.Pem = ""
		}
	}
	if err := l.send(entries); err != nil || !l.full() {
		return err
	}
	return errPageFull
}

// endsLater spares a search by expiry from parsing every certificate.
func (l *listing) endsLater(n state.Certname) bool {
	limit := l.request.GetExpiresBefore()
	if limit == nil || len(n.SerialOnly) > 0 {
		return false
	}
	end, ok := skim.NotAfter(n.Host.GetCertificate())
	return ok && !end.Before(limit.AsTime())
}

func (l *listing) excludes(e *pb.Entry) bool {
	if end := l.request.GetExpiresBefore(); end != nil && (e.GetState() != pb.State_STATE_SIGNED || !e.GetNotAfter().AsTime().Before(end.AsTime())) {
		return true
	}
	return lacksTraits(e, l.request) || len(l.request.GetStates()) > 0 && !slices.Contains(l.request.GetStates(), e.GetState())
}

// withinLimit counts the names of entries, and cuts off those past the limit.
func (l *listing) withinLimit(entries []*pb.Entry) []*pb.Entry {
	for i, e := range entries {
		if i > 0 && e.GetName() == entries[i-1].GetName() {
			continue
		}
		if l.full() {
			return entries[:i]
		}
		l.names++
	}
	return entries
}

func (l *listing) full() bool { return l.request.GetLimit() > 0 && l.names == l.request.GetLimit() }

// bareHostEntry and bareMinionEntries parse nothing, for a listing of names and states.
func bareHostEntry(host *pb.Host) *pb.Entry {
	return &pb.Entry{Name: host.GetName(), Kind: pb.Kind_KIND_PUPPET, State: state.HostState(host)}
}

func bareMinionEntries(minion *pb.Minion) []*pb.Entry {
	var entries []*pb.Entry
	for _, key := range minion.GetKeys() {
		entries = append(entries, &pb.Entry{Name: minion.GetId(), Kind: pb.Kind_KIND_SALT, State: key.GetState()})
	}
	return entries
}

// certnameEntries describes a name's host, and then each certificate that has none.
func certnameEntries(n state.Certname, describe func(*pb.Host) *pb.Entry) []*pb.Entry {
	var entries []*pb.Entry
	if n.Host != nil {
		entries = append(entries, describe(n.Host))
	}
	for _, issuance := range n.SerialOnly {
		entries = append(entries, &pb.Entry{
			Name: n.Name, Kind: pb.Kind_KIND_PUPPET, State: pb.State_STATE_SIGNED, Serial: state.FormatSerial(issuance.GetSerial()), SerialOnly: true, Issuer: issuance.GetIssuerId(),
			Since: issuance.GetNotBefore(), NotBefore: issuance.GetNotBefore(), NotAfter: issuance.GetNotAfter(),
			Note: "only its serial is on record",
		})
	}
	return entries
}

// hostEntry describes a host. One that cannot be parsed is still listed, so that it can be cleaned.
func (a *Authority) hostEntry(host *pb.Host) *pb.Entry {
	e := &pb.Entry{
		Name: host.GetName(), Kind: pb.Kind_KIND_PUPPET, State: state.HostState(host),
		Fingerprint: state.HostFingerprint(host), Since: host.GetSince(),
	}
	subject, err := a.describeDER(e, host)
	if err != nil {
		e.Note = "it cannot be read: " + err.Error()
		return e
	}
	e.AltNames, e.Extensions = subject.AltNames.Besides(host.GetName()).Labelled(), state.ExtensionValues(subject)
	return e
}

func (a *Authority) describeDER(e *pb.Entry, host *pb.Host) (ca.Subject, error) {
	if waiting := host.GetRequest(); waiting != nil {
		request, err := ca.DecodeRequest(waiting.GetDer())
		if err != nil {
			return ca.Subject{}, err
		}
		e.Source, e.Note, e.Pem = waiting.GetSource(), waiting.GetHeldBecause(), string(ca.EncodeRequest(request.DER))
		if waiting.GetFrontend() != "" {
			e.SeenBy = []string{waiting.GetFrontend()}
		}
		if err := a.settings().Allows().Check(request.Subject); err != nil && e.GetNote() == "" {
			e.Note = err.Error()
		}
		return request.Subject, nil
	}
	cert, err := x509.ParseCertificate(host.GetCertificate())
	if err != nil {
		return ca.Subject{}, err
	}
	e.Serial, e.Pem = state.FormatSerial(cert.SerialNumber.Bytes()), string(ca.EncodeCertificate(cert.Raw))
	e.NotBefore, e.NotAfter = timestamppb.New(cert.NotBefore), timestamppb.New(cert.NotAfter)
	if e.Expired = !host.GetRevoked() && a.now().After(cert.NotAfter); e.GetExpired() {
		e.Note = "expired"
	}
	return ca.SubjectOf(cert), nil
}

func minionEntries(minion *pb.Minion) []*pb.Entry {
	conflict := state.Claims(minion).Conflict()
	var entries []*pb.Entry
	for _, key := range minion.GetKeys() {
		e := &pb.Entry{
			Name: minion.GetId(), Kind: pb.Kind_KIND_SALT, State: key.GetState(), Fingerprint: keystore.Fingerprint(key.GetText()),
			Since: key.GetSince(), SeenBy: key.GetSeenBy(), Conflict: conflict, Identity: key.GetIdentity(), Pem: key.GetText(),
		}
		if parsed, err := keystore.ParseKey([]byte(key.GetText())); err == nil {
			e.Note = parsed.Warning()
		}
		if key.GetCompromised() {
			e.Note = "this key was revoked as compromised, for good; give the minion a new one, and clean this"
		}
		entries = append(entries, e)
	}
	return entries
}

// memberEntries describes each live client certificate of a frontend or admin, or else its last one.
func (a *Authority) memberEntries(v *state.View, kind pb.Kind, name string) []*pb.Entry {
	all := slices.DeleteFunc(v.IssuedTo(memberRoles[kind], name), (*pb.Issuance).GetListener)
	slices.SortFunc(all, func(x, y *pb.Issuance) int { return x.GetNotBefore().AsTime().Compare(y.GetNotBefore().AsTime()) })
	var entries []*pb.Entry
	for i, issuance := range all {
		if !state.IsLive(issuance, a.now()) && (i < len(all)-1 || len(entries) > 0) {
			continue
		}
		grant := issuance.GetGrant()
		e := &pb.Entry{
			Name: name, Kind: kind, State: pb.State_STATE_SIGNED, Serial: state.FormatSerial(issuance.GetSerial()), Issuer: issuance.GetIssuerId(),
			Since:     timestamppb.New(ca.SignedAt(issuance.GetNotBefore().AsTime())),
			NotBefore: issuance.GetNotBefore(), NotAfter: issuance.GetNotAfter(), AltNames: ca.SortAltNames(grant.GetAltNames()).Labelled(),
		}
		if revocation := issuance.GetRevocation(); revocation != nil {
			e.State, e.Since = pb.State_STATE_REVOKED, revocation.GetTime()
		}
		switch {
		case issuance.GetLeft() && grant.GetPool() != nil:
			e.Note = "left its pool"
		case a.now().After(issuance.GetNotAfter().AsTime()):
			e.Note = "expired"
		case len(grant.GetPatterns()) > 0:
			e.Note = "limited to " + strings.Join(grant.GetPatterns(), " ")
		}
		if grant.GetRole() == pb.Role_ROLE_VIEWER {
			e.Note = strings.TrimSuffix("viewer, "+e.GetNote(), ", ")
		}
		entries = append(entries, e)
	}
	return entries
}
