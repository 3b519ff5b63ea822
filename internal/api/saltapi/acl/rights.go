package acl

import (
	"fmt"
	"iter"
	"slices"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// Rights are the rules of one login. The zero value allows nothing.
type Rights struct{ grants []*grant }

// Any reports whether the login has a rule at all.
func (r Rights) Any() bool {
	return slices.ContainsFunc(r.grants, func(g *grant) bool { return len(g.rules) > 0 })
}

// Perms returns the rules as configured, in the shape of Salt's /login: plain
// patterns first, and an empty object for none. The caller must not change it.
func (r Rights) Perms() lowstate.Value {
	var patterns, mappings []lowstate.Value
	for _, granted := range r.grants {
		for _, value := range granted.configured {
			if _, plain := value.(string); plain {
				patterns = append(patterns, value)
			} else {
				mappings = append(mappings, value)
			}
		}
	}
	if len(patterns)+len(mappings) == 0 {
		return map[string]lowstate.Value{}
	}
	return append(patterns, mappings...)
}

// MayCall reports whether function is allowed with any arguments on any target.
func (r Rights) MayCall(client lowstate.Client, function string) bool {
	for found := range r.naming(client, function) {
		if found.scope == nil && len(found.limits) == 0 {
			return true
		}
	}
	return false
}

// naming yields the rules whose pattern matches function.
func (r Rights) naming(client lowstate.Client, function string) iter.Seq[rule] {
	return func(yield func(rule) bool) {
		// Otherwise test\..* would match "test.ping,cmd.run".
		if !functionName.MatchString(function) {
			return
		}
		for _, granted := range r.grants {
			for _, candidate := range granted.rules {
				if candidate.names(client, function) && !yield(candidate) {
					return
				}
			}
		}
	}
}

// scoped is a function that is allowed only inside one of some scopes.
type scoped struct {
	function string
	scopes   []*target
}

// Authorize checks every function of call. It returns the call to run, whose
// target is rewritten if a scope applies, or empty if that target matches no
// minion. It asks for the accepted ids only then. A refusal is
// errkind.Forbidden, and a target that cannot be checked is errkind.Invalid.
func (r Rights) Authorize(call lowstate.Call, accepted func() ([]string, error)) (run lowstate.Call, empty bool, err error) {
	if len(call.Functions) == 0 {
		return run, false, errkind.Invalid.Errorf("the call names no function; set fun")
	}
	var needs []scoped
	for _, function := range call.Functions {
		scopes, err := r.scopesFor(call.Client, function)
		if err != nil {
			return run, false, err
		}
		if scopes != nil {
			needs = append(needs, scoped{function.Name, scopes})
		}
	}
	if needs == nil {
		return call, false, nil
	}
	return confine(call, needs, accepted)
}

// CheckWheel is Authorize for one wheel function, which has no target.
func (r Rights) CheckWheel(function lowstate.Function) error {
	_, err := r.scopesFor(lowstate.Wheel, function)
	return err
}

// scopesFor returns the scopes that function is allowed in, or nil for anywhere.
func (r Rights) scopesFor(client lowstate.Client, function lowstate.Function) ([]*target, error) {
	var scopes []*target
	detail := ""
	for found := range r.naming(client, function.Name) {
		switch {
		case !found.takesArguments(client, function):
			detail = " with these arguments"
		case found.scope == nil:
			return nil, nil
		default:
			scopes = append(scopes, found.scope)
		}
	}
	if scopes == nil {
		return nil, forbidden(client, function.Name, detail)
	}
	return scopes, nil
}

func forbidden(client lowstate.Client, function, detail string) error {
	return errkind.Forbidden.Errorf("no rule allows you the %s function %.80q%s; /login lists your rules under perms", client, function, detail)
}

func confine(call lowstate.Call, needs []scoped, accepted func() ([]string, error)) (run lowstate.Call, empty bool, err error) {
	expr, err := targetOf(call)
	if err != nil {
		return run, false, errkind.Invalid.Errorf("tgt: %w", err)
	}
	all, err := accepted()
	if err != nil {
		return run, false, fmt.Errorf("list the accepted keys: %w", err)
	}
	ids := expr.expand(all)
	// A compound call may repeat a scope many times.
	holdsAll := map[*target]bool{}
	inside := func(scope *target) bool {
		if _, known := holdsAll[scope]; !known {
			holdsAll[scope] = len(scope.expand(ids)) == len(ids)
		}
		return holdsAll[scope]
	}
	for _, need := range needs {
		// The refusal names no minion, since the caller may not list them.
		if !slices.ContainsFunc(need.scopes, inside) {
			return run, false, forbidden(call.Client, need.function, " on every minion that this target may match")
		}
	}
	call.Target, call.TargetType, call.IDs = "", "list", ids
	if len(ids) == 0 {
		return call, true, nil
	}
	compound, err := expr.confine(ids, all)
	if err != nil {
		return run, false, errkind.Invalid.Errorf("tgt: %w", err)
	}
	if compound != "" {
		call.Target, call.TargetType, call.IDs = compound, "compound", nil
	}
	return call, false, nil
}
