package wheel

import (
	"context"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/salt/saltkey"
	"github.com/fleetpki/fleetpki/keystore"
)

// change returns a function that decides on keys and, as Salt does, tells where their ids are afterwards.
func change(verb saltkey.Verb, choose func(arguments) (selection, error)) func(Keys, context.Context, arguments) (lowstate.Value, error) {
	return func(k Keys, ctx context.Context, args arguments) (lowstate.Value, error) {
		selected, err := choose(args)
		if err != nil {
			return nil, err
		}
		include, err := args.include()
		if err != nil {
			return nil, err
		}
		plan, err := saltkey.Plan(ctx, k.store, verb, selected.before, include)
		if err != nil {
			return nil, err
		}
		if _, err := plan.Apply(ctx); err != nil {
			return nil, err
		}
		listing, err := saltkey.Print(ctx, k.store, selected.after)
		return names(listing), err
	}
}

func newPair(args arguments) (saltkey.Pair, error) {
	bits, err := args.keySize()
	if err != nil {
		return saltkey.Pair{}, err
	}
	return saltkey.Generate(bits)
}

func pairValue(pair saltkey.Pair) lowstate.Value {
	return map[string]lowstate.Value{"priv": pair.Private, "pub": pair.Public}
}

func (Keys) generate(_ context.Context, args arguments) (lowstate.Value, error) {
	pair, err := newPair(args)
	return pairValue(pair), err
}

func (k Keys) generateAndAccept(ctx context.Context, args arguments) (lowstate.Value, error) {
	id, err := args.text("id_")
	if err != nil {
		return nil, err
	}
	if err := keystore.CheckID(id); err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	force, err := args.flag("force")
	if err != nil {
		return nil, err
	}
	pair, err := newPair(args)
	if err != nil {
		return nil, err
	}
	if stored, err := k.store.authority.AcceptNewKey(ctx, k.store.caller, id, pair.Public, force); !stored {
		return map[string]lowstate.Value{}, err
	}
	return pairValue(pair), nil
}
