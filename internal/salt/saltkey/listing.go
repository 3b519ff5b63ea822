package saltkey

import (
	"cmp"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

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
