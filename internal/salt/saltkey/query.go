package saltkey

import (
	"context"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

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
