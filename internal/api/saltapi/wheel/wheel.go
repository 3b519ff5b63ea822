// Package wheel serves Salt's wheel functions key.* from the authority's own store.
package wheel

import (
	"context"
	"iter"
	"maps"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/salt/saltkey"
)

const matchParameter = "match"

type function struct {
	// parameters are in Salt's order.
	parameters []string
	run        func(Keys, context.Context, arguments) (lowstate.Value, error)
}

var (
	matchOnly        = []string{matchParameter}
	acceptParameters = []string{matchParameter, "include_rejected", "include_denied"}
	rejectParameters = []string{matchParameter, "include_accepted", "include_denied"}

	functions = map[string]function{
		"key.list_all":       {nil, Keys.listAll},
		"key.list":           {matchOnly, Keys.list},
		"key.name_match":     {matchOnly, Keys.nameMatch},
		"key.print":          {matchOnly, Keys.print},
		"key.finger":         {[]string{matchParameter, "hash_type"}, Keys.finger},
		"key.finger_master":  {[]string{"hash_type"}, Keys.fingerMaster},
		"key.master_key_str": {nil, Keys.masterKey},
		"key.accept":         {acceptParameters, change(saltkey.Accept, arguments.patterns)},
		"key.reject":         {rejectParameters, change(saltkey.Reject, arguments.patterns)},
		"key.delete":         {matchOnly, change(saltkey.Delete, arguments.patterns)},
		"key.accept_dict":    {acceptParameters, change(saltkey.Accept, arguments.idsByState)},
		"key.reject_dict":    {rejectParameters, change(saltkey.Reject, arguments.idsByState)},
		"key.delete_dict":    {matchOnly, change(saltkey.Delete, arguments.idsByState)},
		"key.gen":            {[]string{"id_", "keysize"}, Keys.generate},
		"key.gen_accept":     {[]string{"id_", "keysize", "force"}, Keys.generateAndAccept},
	}
)

// Handles reports whether a call is ours. No key.* call may reach a master, whose keys we overrule.
func Handles(call lowstate.Call) bool {
	return call.Client == lowstate.Wheel && strings.HasPrefix(call.Functions[0].Name, lowstate.KeyModule)
}

// ReturnsSecret reports whether a function's value holds a private key.
func ReturnsSecret(f lowstate.Function) bool {
	return f.Name == "key.gen" || f.Name == "key.gen_accept"
}

func takesMatch(f lowstate.Function) bool {
	return slices.Contains(functions[f.Name].parameters, matchParameter)
}

// withoutStrayMatch drops the match that SaltGUI adds to every call. No rule may
// see it, or gen_accept with match=web1 would pass a limit whatever its id_.
func withoutStrayMatch(f lowstate.Function) lowstate.Function {
	if !takesMatch(f) {
		f.Kwargs = maps.Clone(f.Kwargs)
		delete(f.Kwargs, matchParameter)
	}
	return f
}

// Parts yields f once for each pattern of its match, reusing one value. A rule
// must allow each, or else one for "web.*" would let "web1,*" through.
func Parts(f lowstate.Function) iter.Seq[lowstate.Function] {
	f = withoutStrayMatch(f)
	match, named := f.Kwargs[matchParameter]
	if !named && len(f.Args) > 0 && takesMatch(f) {
		match = f.Args[0]
	}
	texts, _ := lowstate.Texts(match)
	if len(texts) == 0 {
		return slices.Values([]lowstate.Function{f})
	}
	return func(yield func(lowstate.Function) bool) {
		part := lowstate.Function{Name: f.Name, Args: slices.Clone(f.Args), Kwargs: maps.Clone(f.Kwargs)}
		for pattern := range strings.SplitSeq(strings.Join(texts, ","), ",") {
			if named {
				part.Kwargs[matchParameter] = pattern
			} else {
				part.Args[0] = pattern
			}
			if !yield(part) {
				return
			}
		}
	}
}

// Keys are the authority's Salt keys in the hands of one caller.
type Keys struct{ store store }

// For returns the keys for a caller whose rules have allowed the call.
func For(a *authority.Authority, caller authority.Caller) Keys { return Keys{store{a, caller}} }

// Run calls a function.
func (k Keys) Run(ctx context.Context, f lowstate.Function) (lowstate.Value, error) {
	known, ok := functions[f.Name]
	if !ok {
		return nil, errkind.Invalid.Errorf("there is no wheel function %s; use one of %s", f.Name, strings.Join(slices.Sorted(maps.Keys(functions)), ", "))
	}
	args, err := bind(withoutStrayMatch(f), known.parameters)
	if err != nil {
		return nil, err
	}
	return known.run(k, ctx, args)
}

// store is a saltkey.Authority.
type store struct {
	authority *authority.Authority
	caller    authority.Caller
}

func (s store) List(ctx context.Context, request *pb.ListRequest, send func([]*pb.Entry) error) error {
	return s.authority.List(ctx, s.caller, request, send)
}

func (s store) Masters(ctx context.Context) (*pb.ListMastersResponse, error) {
	return s.authority.Masters(ctx, s.caller)
}

func (s store) Accept(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	return s.authority.Accept(ctx, s.caller, selection)
}

func (s store) Reject(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	return s.authority.Reject(ctx, s.caller, selection)
}

func (s store) Revoke(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	return s.authority.Revoke(ctx, s.caller, selection, 0)
}

func (s store) Clean(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	return s.authority.Clean(ctx, s.caller, selection)
}
