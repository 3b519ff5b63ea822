package wheel

import (
	"context"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/salt/saltkey"
)

func (k Keys) listAll(ctx context.Context, _ arguments) (lowstate.Value, error) {
	listing, err := saltkey.List(ctx, k.store, saltkey.DirsNamed("all"))
	if err != nil {
		return nil, err
	}
	local, err := saltkey.LocalKeys(ctx, k.store)
	return names(append(listing, local)), err
}

func (k Keys) list(ctx context.Context, args arguments) (lowstate.Value, error) {
	word, err := args.text(matchParameter)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(word, "all") {
		return k.listAll(ctx, args)
	}
	listing, err := saltkey.List(ctx, k.store, saltkey.DirsNamed(word))
	return names(listing), err
}

func (k Keys) matching(ctx context.Context, args arguments) (saltkey.Listing, error) {
	selected, err := args.patterns()
	if err != nil {
		return nil, err
	}
	return saltkey.Print(ctx, k.store, selected.before)
}

func (k Keys) nameMatch(ctx context.Context, args arguments) (lowstate.Value, error) {
	listing, err := k.matching(ctx, args)
	return names(listing), err
}

func (k Keys) print(ctx context.Context, args arguments) (lowstate.Value, error) {
	listing, err := k.matching(ctx, args)
	return values(listing), err
}

func (k Keys) finger(ctx context.Context, args arguments) (lowstate.Value, error) {
	selected, err := args.patterns()
	if err != nil {
		return nil, err
	}
	hash, err := args.hash()
	if err != nil {
		return nil, err
	}
	listing, err := saltkey.Finger(ctx, k.store, selected.before, hash)
	return values(listing), err
}

func (k Keys) masterKeys(ctx context.Context) (saltkey.Group, error) {
	local, err := saltkey.LocalKeys(ctx, k.store)
	local.Keys = slices.DeleteFunc(local.Keys, func(key saltkey.Key) bool { return !strings.HasSuffix(key.Name, "master.pub") })
	if err == nil && len(local.Keys) == 0 {
		err = errkind.NotFound.Errorf("no master has registered its key; run `fleetpki frontend` beside a Salt master")
	}
	return local, err
}

func (k Keys) masterKey(ctx context.Context, _ arguments) (lowstate.Value, error) {
	local, err := k.masterKeys(ctx)
	return values(saltkey.Listing{local}), err
}

func (k Keys) fingerMaster(ctx context.Context, args arguments) (lowstate.Value, error) {
	hash, err := args.hash()
	if err != nil {
		return nil, err
	}
	local, err := k.masterKeys(ctx)
	for i, key := range local.Keys {
		local.Keys[i].Value = hash.Fingerprint(key.Value)
	}
	return values(saltkey.Listing{local}), err
}

// names returns {state: [id]}.
func names(listing saltkey.Listing) lowstate.Value {
	states := map[string]lowstate.Value{}
	for _, group := range listing {
		ids := make([]lowstate.Value, len(group.Keys))
		for i, key := range group.Keys {
			ids[i] = key.Name
		}
		states[string(group.Dir)] = ids
	}
	return states
}

// values returns {state: {id: value}}.
func values(listing saltkey.Listing) lowstate.Value {
	states := map[string]lowstate.Value{}
	for _, group := range listing {
		byID := map[string]lowstate.Value{}
		for _, key := range group.Keys {
			byID[key.Name] = key.Value
		}
		states[string(group.Dir)] = byID
	}
	return states
}
