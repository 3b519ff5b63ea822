package saltapi

import (
	"context"
	"errors"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/glob"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/salt/saltkey"
	"github.com/fleetpki/fleetpki/keystore"
)

const matchParameter = "match"

type keyHandler func(keyStore, context.Context, arguments) (lowstate.Value, error)

// keyFunction is one of Salt's wheel functions key.*.
type keyFunction struct {
	// parameters are in Salt's order.
	parameters []string
	run        keyHandler
}

var (
	matchOnly        = []string{matchParameter}
	acceptParameters = []string{matchParameter, "include_rejected", "include_denied"}
	rejectParameters = []string{matchParameter, "include_accepted", "include_denied"}

	keyFunctions = map[string]keyFunction{
		"key.list_all":       {nil, keyStore.listAll},
		"key.list":           {matchOnly, keyStore.list},
		"key.name_match":     {matchOnly, matching(names)},
		"key.print":          {matchOnly, matching(values)},
		"key.finger":         {[]string{matchParameter, "hash_type"}, keyStore.finger},
		"key.finger_master":  {[]string{"hash_type"}, keyStore.fingerMaster},
		"key.master_key_str": {nil, keyStore.masterKey},
		"key.accept":         {acceptParameters, change(saltkey.Accept, arguments.patterns)},
		"key.reject":         {rejectParameters, change(saltkey.Reject, arguments.patterns)},
		"key.delete":         {matchOnly, change(saltkey.Delete, arguments.patterns)},
		"key.accept_dict":    {acceptParameters, change(saltkey.Accept, arguments.idsByState)},
		"key.reject_dict":    {rejectParameters, change(saltkey.Reject, arguments.idsByState)},
		"key.delete_dict":    {matchOnly, change(saltkey.Delete, arguments.idsByState)},
		"key.gen":            {[]string{"id_", "keysize"}, keyStore.generate},
		"key.gen_accept":     {[]string{"id_", "keysize", "force"}, keyStore.generateAndAccept},
	}
)

// isKeyCall reports whether a call is of the wheel's key module. The authority answers all of those itself:
// a master's key files only mirror its store, so a change to them would be undone.
func isKeyCall(call lowstate.Call) bool {
	return call.Client == lowstate.Wheel && strings.HasPrefix(call.Functions[0].Name, lowstate.KeyModule)
}

// returnsSecret reports whether a function's value holds a private key.
func returnsSecret(f lowstate.Function) bool {
	return f.Name == "key.gen" || f.Name == "key.gen_accept"
}

func takesMatch(f lowstate.Function) bool {
	return slices.Contains(keyFunctions[f.Name].parameters, matchParameter)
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

// eachPattern yields f once for each pattern of its match, reusing one value. A rule
// must allow each, or else one for "web.*" would let "web1,*" through.
func eachPattern(f lowstate.Function) iter.Seq[lowstate.Function] {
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

// keyStore is the authority's Salt keys in the hands of one caller, whose rules have allowed the call.
// It is a [saltkey.Authority], so the wheel and `fleetpki salt-key` share their logic.
type keyStore struct {
	authority *authority.Authority
	caller    authority.Caller
}

func (k keyStore) run(ctx context.Context, f lowstate.Function) (lowstate.Value, error) {
	known, ok := keyFunctions[f.Name]
	if !ok {
		return nil, errkind.Invalid.Errorf("there is no wheel function %s; use one of %s", f.Name, strings.Join(slices.Sorted(maps.Keys(keyFunctions)), ", "))
	}
	args, err := bind(withoutStrayMatch(f), known.parameters)
	if err != nil {
		return nil, err
	}
	return known.run(k, ctx, args)
}

func (k keyStore) List(ctx context.Context, request *pb.ListRequest, send func([]*pb.Entry) error) error {
	return k.authority.List(ctx, k.caller, request, send)
}

func (k keyStore) Masters(ctx context.Context) (*pb.ListMastersResponse, error) {
	return k.authority.SaltMasters().List(ctx, k.caller)
}

func (k keyStore) Accept(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	return k.authority.Accept(ctx, k.caller, selection)
}

func (k keyStore) Reject(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	return k.authority.Reject(ctx, k.caller, selection)
}

func (k keyStore) Revoke(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	return k.authority.Revoke(ctx, k.caller, selection, 0)
}

func (k keyStore) Clean(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	return k.authority.Clean(ctx, k.caller, selection)
}

func (k keyStore) listAll(ctx context.Context, _ arguments) (lowstate.Value, error) {
	listing, err := saltkey.List(ctx, k, saltkey.DirsNamed("all"))
	if err != nil {
		return nil, err
	}
	local, err := saltkey.LocalKeys(ctx, k)
	return names(append(listing, local)), err
}

func (k keyStore) list(ctx context.Context, args arguments) (lowstate.Value, error) {
	word, err := args.text(matchParameter)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(word, "all") {
		return k.listAll(ctx, args)
	}
	listing, err := saltkey.List(ctx, k, saltkey.DirsNamed(word))
	return names(listing), err
}

// matching returns a function that shows the keys whose ids fit "match".
func matching(show func(saltkey.Listing) lowstate.Value) keyHandler {
	return func(k keyStore, ctx context.Context, args arguments) (lowstate.Value, error) {
		selected, err := args.patterns()
		if err != nil {
			return nil, err
		}
		listing, err := saltkey.Print(ctx, k, selected.before)
		return show(listing), err
	}
}

func (k keyStore) finger(ctx context.Context, args arguments) (lowstate.Value, error) {
	selected, err := args.patterns()
	if err != nil {
		return nil, err
	}
	hash, err := args.hash()
	if err != nil {
		return nil, err
	}
	listing, err := saltkey.Finger(ctx, k, selected.before, hash)
	return values(listing), err
}

func (k keyStore) masterKeys(ctx context.Context) (saltkey.Group, error) {
	local, err := saltkey.LocalKeys(ctx, k)
	local.Keys = slices.DeleteFunc(local.Keys, func(key saltkey.Key) bool { return !strings.HasSuffix(key.Name, "master.pub") })
	if err == nil && len(local.Keys) == 0 {
		err = errkind.NotFound.Errorf("no master has registered its key; run `fleetpki frontend` beside a Salt master")
	}
	return local, err
}

func (k keyStore) masterKey(ctx context.Context, _ arguments) (lowstate.Value, error) {
	local, err := k.masterKeys(ctx)
	return values(saltkey.Listing{local}), err
}

func (k keyStore) fingerMaster(ctx context.Context, args arguments) (lowstate.Value, error) {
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
	states := object{}
	for _, group := range listing {
		ids := make(list, len(group.Keys))
		for i, key := range group.Keys {
			ids[i] = key.Name
		}
		states[string(group.Dir)] = ids
	}
	return states
}

// values returns {state: {id: value}}.
func values(listing saltkey.Listing) lowstate.Value {
	states := object{}
	for _, group := range listing {
		byID := object{}
		for _, key := range group.Keys {
			byID[key.Name] = key.Value
		}
		states[string(group.Dir)] = byID
	}
	return states
}

// change returns a function that decides on keys and, as Salt does, tells where their ids are afterwards.
func change(verb saltkey.Verb, choose func(arguments) (selection, error)) keyHandler {
	return func(k keyStore, ctx context.Context, args arguments) (lowstate.Value, error) {
		selected, err := choose(args)
		if err != nil {
			return nil, err
		}
		include, err := args.include()
		if err != nil {
			return nil, err
		}
		plan, err := saltkey.Plan(ctx, k, verb, selected.before, include)
		if err != nil {
			return nil, err
		}
		if _, err := plan.Apply(ctx); err != nil {
			return nil, err
		}
		listing, err := saltkey.Print(ctx, k, selected.after)
		return names(listing), err
	}
}

func newPair(args arguments) (object, error) {
	bits := saltkey.DefaultKeySize
	if args["keysize"] != nil {
		var err error
		if bits, err = strconv.Atoi(lowstate.Fields(args).Text("keysize")); err != nil {
			return nil, errkind.Invalid.Errorf(`"keysize" must be a number of bits, such as 4096`)
		}
	}
	pair, err := saltkey.Generate(bits)
	return object{"priv": pair.Private, "pub": pair.Public}, err
}

func (keyStore) generate(_ context.Context, args arguments) (lowstate.Value, error) {
	return newPair(args)
}

func (k keyStore) generateAndAccept(ctx context.Context, args arguments) (lowstate.Value, error) {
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
	if stored, err := k.authority.AcceptNewKey(ctx, k.caller, id, lowstate.Fields(pair).Text("pub"), force); !stored {
		return object{}, err
	}
	return pair, nil
}

// arguments are a call's values by the names of the parameters.
type arguments object

// bind refuses a value that is given twice, since a rule may have checked the other.
func bind(f lowstate.Function, parameters []string) (arguments, error) {
	args := arguments{}
	maps.Copy(args, f.Kwargs)
	for name := range args {
		if !slices.Contains(parameters, name) {
			return nil, errkind.Invalid.Errorf("%s has no argument %.40q; it takes %v", f.Name, name, parameters)
		}
	}
	if len(f.Args) > len(parameters) {
		return nil, errkind.Invalid.Errorf("%s was given too many arguments; it takes %v", f.Name, parameters)
	}
	for i, value := range f.Args {
		if _, twice := args[parameters[i]]; twice {
			return nil, errkind.Invalid.Errorf("%q is given both by position and by name; give it once", parameters[i])
		}
		args[parameters[i]] = value
	}
	return args, nil
}

func (a arguments) text(name string) (string, error) {
	text, ok := lowstate.Text(a[name])
	if !ok {
		return "", errkind.Invalid.Errorf("give the argument %q as a string", name)
	}
	return text, nil
}

// selection is what a change is about, and where to look for those ids afterwards.
type selection struct{ before, after saltkey.Selector }

func (a arguments) patterns() (selection, error) {
	texts, ok := lowstate.Texts(a[matchParameter])
	if !ok {
		return selection{}, errkind.Invalid.Errorf(`give the argument "match" as a pattern or a list of patterns, such as "web*"`)
	}
	return selection{saltkey.Match(texts...), saltkey.Match(texts...)}, nil
}

func (a arguments) idsByState() (selection, error) {
	states := saltkey.DirsNamed("all")
	wrong := errkind.Invalid.Errorf(`give the argument "match" as ids by state, such as {"minions_pre": ["web1"]}; the states are %v`, states)
	match, ok := a[matchParameter].(object)
	if !ok {
		return selection{}, wrong
	}
	named, anywhere := map[saltkey.Dir][]string{}, map[saltkey.Dir][]string{}
	for state, value := range match {
		ids, ok := lowstate.Texts(value)
		if !ok || !slices.Contains(states, saltkey.Dir(state)) {
			return selection{}, wrong
		}
		named[saltkey.Dir(state)] = ids
		for _, dir := range states {
			anywhere[dir] = append(anywhere[dir], ids...)
		}
	}
	return selection{saltkey.Exactly(named), saltkey.Exactly(anywhere)}, nil
}

// minionsNamed returns patterns that cover the minions which a call is about.
func (a arguments) minionsNamed() (patterns []string) {
	if texts, ok := lowstate.Texts(a[matchParameter]); ok {
		return strings.Split(strings.Join(texts, ","), ",")
	}
	byState, _ := a[matchParameter].(object)
	for _, value := range slices.AppendSeq(list{a["id_"]}, maps.Values(byState)) {
		ids, _ := lowstate.Texts(value)
		for _, id := range ids {
			patterns = append(patterns, patternOf(id))
		}
	}
	return patterns
}

// patternOf returns a pattern that covers an id. A comma would end it, so a wildcard stands for that.
func patternOf(id string) string { return strings.ReplaceAll(glob.Escape(id), ",", "?") }

func (a arguments) flag(name string) (bool, error) { return lowstate.Flag(name, a[name]) }

func (a arguments) include() (saltkey.Include, error) {
	accepted, errAccepted := a.flag("include_accepted")
	rejected, errRejected := a.flag("include_rejected")
	denied, errDenied := a.flag("include_denied")
	return saltkey.Include{Accepted: accepted, Rejected: rejected, Denied: denied}, errors.Join(errAccepted, errRejected, errDenied)
}

func (a arguments) hash() (saltkey.Hash, error) {
	if a["hash_type"] == nil {
		return saltkey.DefaultHash, nil
	}
	name, _ := lowstate.Text(a["hash_type"])
	return saltkey.ParseHash(name)
}
