package authority

import (
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/skim"
)

// listing applies a request's filters and limit to the entries of one kind, in order of name.
type listing struct {
	caller  Caller
	request *pb.ListRequest
	send    func([]*pb.Entry) error
	names   uint32 // how many have been sent
}

func (l *listing) wants(name string) bool {
	pattern := l.request.GetPattern()
	return name > l.request.GetAfter() && l.caller.Covers(name) && (pattern == "" || name == pattern || glob.Match(pattern, name))
}

// emit sends the entries that match, and returns errPageFull once the limit is reached.
func (l *listing) emit(entries []*pb.Entry) error {
	entries = l.withinLimit(slices.DeleteFunc(entries, l.excludes))
	if len(entries) == 0 {
		return nil
	}
	for _, e := range entries {
		if l.request.GetNamesOnly() {
			*e = pb.Entry{Name: e.GetName(), Kind: e.GetKind(), State: e.GetState()}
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
	return len(l.request.GetStates()) > 0 && !slices.Contains(l.request.GetStates(), e.GetState())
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
