package saltkey

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

// Authority is the part of the admin API that this package calls, on behalf of one caller.
type Authority interface {
	// List sends entries a page at a time, with those of one name together.
	List(ctx context.Context, request *pb.ListRequest, send func([]*pb.Entry) error) error
	Masters(ctx context.Context) (*pb.ListMastersResponse, error)
	Accept(ctx context.Context, selection *pb.Selection) (*pb.Decision, error)
	Reject(ctx context.Context, selection *pb.Selection) (*pb.Decision, error)
	Revoke(ctx context.Context, selection *pb.Selection) (*pb.Decision, error)
	Clean(ctx context.Context, selection *pb.Selection) (*pb.Decision, error)
}

// Remote returns the authority behind a gRPC client.
func Remote(admin pb.AdminServiceClient) Authority { return remote{admin} }

type remote struct{ admin pb.AdminServiceClient }

func (r remote) List(ctx context.Context, request *pb.ListRequest, send func([]*pb.Entry) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := r.admin.List(ctx, request)
	if err != nil {
		return err
	}
	return rpc.EachPage(stream, func(page *pb.ListResponse) error { return send(page.GetEntries()) })
}

func (r remote) Masters(ctx context.Context) (*pb.ListMastersResponse, error) {
	return r.admin.ListMasters(ctx, &pb.ListMastersRequest{})
}

func (r remote) Accept(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	reply, err := r.admin.Accept(ctx, &pb.AcceptRequest{Selection: selection})
	return reply.GetDecision(), err
}

func (r remote) Reject(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	reply, err := r.admin.Reject(ctx, &pb.RejectRequest{Selection: selection})
	return reply.GetDecision(), err
}

func (r remote) Revoke(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	reply, err := r.admin.Revoke(ctx, &pb.RevokeRequest{Selection: selection})
	return reply.GetDecision(), err
}

func (r remote) Clean(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	reply, err := r.admin.Clean(ctx, &pb.CleanRequest{Selection: selection})
	return reply.GetDecision(), err
}

var dirsOfWord = map[string][]Dir{
	"acc": {Accepted}, "pre": {Pending}, "un": {Pending}, "rej": {Rejected}, "den": {Denied}, "all": minionDirs,
}

// DirsNamed returns the minions' directories that a word such as "accepted",
// "un" or "all" stands for, and none for a word that Salt does not know.
func DirsNamed(word string) []Dir {
	for prefix, dirs := range dirsOfWord {
		if strings.HasPrefix(word, prefix) {
			return slices.Clone(dirs)
		}
	}
	return nil
}

// List returns the ids in each of the minions' directories named, even an empty one.
func List(ctx context.Context, a Authority, dirs []Dir) (Listing, error) {
	request := &pb.ListRequest{NamesOnly: true}
	// Whether a rejected key is shown depends on the other keys of its id.
	for state, dir := range dirOfState {
		if slices.Contains(dirs, dir) && !slices.Contains(dirs, Rejected) {
			request.States = append(request.States, state)
		}
	}
	minions, err := Selector{selects: func(string, Dir) bool { return true }}.read(ctx, a, request)
	return arrange(minions, dirs), err
}

// Print returns the text of the selected minions' keys, in the directories that have any.
func Print(ctx context.Context, a Authority, s Selector) (Listing, error) {
	minions, err := s.read(ctx, a, &pb.ListRequest{WithPem: true})
	return s.narrow(arrange(minions, minionDirs)), err
}

// Finger is [Print] with fingerprints for values, and the masters' keys as well.
func Finger(ctx context.Context, a Authority, s Selector, hash Hash) (Listing, error) {
	listing, err := Print(ctx, a, s)
	if err != nil {
		return nil, err
	}
	local, err := LocalKeys(ctx, a)
	if err != nil {
		return nil, err
	}
	listing = append(listing, s.narrow(Listing{local})...)
	for _, group := range listing {
		for i, key := range group.Keys {
			group.Keys[i].Value = hash.Fingerprint(key.Value)
		}
	}
	return listing, nil
}

// LocalKeys returns the text of master.pub and master_sign.pub, where they
// exist. If the masters' keys differ, each is named FRONTEND/master.pub.
func LocalKeys(ctx context.Context, a Authority) (Group, error) {
	reply, err := a.Masters(ctx)
	local, masters := Group{Dir: Local}, reply.GetMasters()
	shared := !slices.ContainsFunc(masters, func(m *pb.Master) bool { return m.GetIdentity() != masters[0].GetIdentity() })
	for _, master := range masters {
		if shared {
			local.Keys = []Key{{Name: "master.pub", Value: master.GetText()}}
		} else {
			local.Keys = append(local.Keys, Key{Name: master.GetFrontend() + "/master.pub", Value: master.GetText()})
		}
	}
	if text := reply.GetSigning().GetPublicKey(); text != "" {
		local.Keys = append(local.Keys, Key{Name: "master_sign.pub", Value: text})
	}
	slices.SortFunc(local.Keys, func(x, y Key) int { return compareNames(x.Name, y.Name) })
	return local, err
}

// Dir is Salt's name for a state: the directory in which a master keeps such keys.
type Dir string

// The directories, and Local for the masters' own keys.
const (
	Accepted Dir = "minions"
	Pending  Dir = "minions_pre"
	Rejected Dir = "minions_rejected"
	Denied   Dir = "minions_denied"
	Local    Dir = "local"
)

var (
	minionDirs = []Dir{Accepted, Pending, Rejected, Denied}
	dirOfState = map[pb.State]Dir{
		pb.State_STATE_ACCEPTED: Accepted, pb.State_STATE_PENDING: Pending,
		pb.State_STATE_REJECTED: Rejected, pb.State_STATE_DENIED: Denied,
	}
)

// Listing is an answer in Salt's shape and order.
type Listing []Group

// Group is what one directory holds, sorted by name without regard to case.
type Group struct {
	Dir  Dir
	Keys []Key
}

// Key is one file of a directory. Only [Print] and [Finger] set its Value.
type Key struct{ Name, Value string }

// minion is the keys under one id, oldest first.
type minion []*pb.Entry

func (m minion) id() string { return m[0].GetName() }

// in returns the keys that Salt would have in these directories. Rejected keys
// are left out while another is accepted or pending: to Salt they would shut the
// id out, and "include rejected" would bring back a key that has been replaced.
func (m minion) in(dirs ...Dir) minion {
	superseded := slices.ContainsFunc(m, func(key *pb.Entry) bool { return dirOf(key) == Accepted || dirOf(key) == Pending })
	var keys minion
	for _, key := range m {
		if dir := dirOf(key); slices.Contains(dirs, dir) && (dir != Rejected || !superseded) {
			keys = append(keys, key)
		}
	}
	return keys
}

func dirOf(key *pb.Entry) Dir { return dirOfState[key.GetState()] }

// arrange has a group for each of dirs. A directory holds one file for an id,
// so of several keys it shows the oldest, which is the one that masters are given.
func arrange(minions []minion, dirs []Dir) Listing {
	listing := make(Listing, len(dirs))
	for i, dir := range dirs {
		listing[i].Dir = dir
		for _, m := range minions {
			if keys := m.in(dir); len(keys) > 0 {
				listing[i].Keys = append(listing[i].Keys, Key{Name: m.id(), Value: keys[0].GetPem()})
			}
		}
	}
	return listing
}

func (l Listing) withoutEmpty() Listing {
	return slices.DeleteFunc(l, func(group Group) bool { return len(group.Keys) == 0 })
}

func compareNames(a, b string) int {
	return cmp.Or(strings.Compare(strings.ToLower(a), strings.ToLower(b)), strings.Compare(a, b))
}

// Selector says which keys a call is about.
type Selector struct {
	// prefix starts every selected id.
	prefix   string
	patterns []string
	selects  func(id string, dir Dir) bool
}

// Match selects the ids that match any of the shell patterns. Each text may
// hold several patterns, with commas between.
func Match(texts ...string) Selector {
	patterns := strings.Split(strings.Join(texts, ","), ",")
	s := Selector{patterns: patterns, selects: func(id string, _ Dir) bool { return glob.MatchAny(patterns, id) }}
	if len(patterns) == 1 {
		s.prefix = glob.Prefix(patterns[0])
	}
	return s
}

// Exactly selects ids as they are written, each only in the directory that names it.
func Exactly(ids map[Dir][]string) Selector {
	return Selector{selects: func(id string, dir Dir) bool { return slices.Contains(ids[dir], id) }}
}

// read returns every key of each id that has a selected one, in Salt's order.
// Like Salt, it passes over ids that start with a dot.
func (s Selector) read(ctx context.Context, a Authority, request *pb.ListRequest) ([]minion, error) {
	request.Kind = pb.Kind_KIND_SALT
	if s.prefix != "" {
		request.Pattern = s.prefix + "*"
	}
	byID := map[string]minion{}
	err := a.List(ctx, request, func(entries []*pb.Entry) error {
		for _, entry := range entries {
			// A key that a restore lost comes after all others, and may have been offered again.
			if m := byID[entry.GetName()]; !request.GetWithLost() || !slices.ContainsFunc(m, func(key *pb.Entry) bool { return key.GetIdentity() == entry.GetIdentity() }) {
				byID[entry.GetName()] = append(m, entry)
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	minions := slices.DeleteFunc(slices.Collect(maps.Values(byID)), func(m minion) bool {
		return strings.HasPrefix(m.id(), ".") || !slices.ContainsFunc(m, func(key *pb.Entry) bool { return s.selects(m.id(), dirOf(key)) })
	})
	slices.SortFunc(minions, func(x, y minion) int { return compareNames(x.id(), y.id()) })
	return minions, nil
}

// narrow keeps the selected keys of a listing, and the groups that then have any.
func (s Selector) narrow(listing Listing) Listing {
	for i, group := range listing {
		listing[i].Keys = slices.DeleteFunc(group.Keys, func(key Key) bool { return !s.selects(key.Name, group.Dir) })
	}
	return listing.withoutEmpty()
}
