package wheel

import (
	"errors"
	"maps"
	"slices"
	"strconv"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/salt/saltkey"
)

// arguments are a call's values by the names of the parameters.
type arguments map[string]lowstate.Value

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
	match, ok := a[matchParameter].(map[string]lowstate.Value)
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

func (a arguments) keySize() (int, error) {
	if a["keysize"] == nil {
		return saltkey.DefaultKeySize, nil
	}
	text, _ := lowstate.Text(a["keysize"])
	bits, err := strconv.Atoi(text)
	if err != nil {
		return 0, errkind.Invalid.Errorf(`"keysize" must be a number of bits, such as 4096`)
	}
	return bits, nil
}
