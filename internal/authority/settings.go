package authority

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
)

// settings are the policy in force. A reload replaces them whole.
type settings struct {
	Options
	autosign                     *ca.Autosign
	saltAutosign, saltAutoreject idlist.File
	limiter, ocspLimiter         *limiter
}

// newSettings takes normalized options.
func newSettings(opts Options) (_ *settings, err error) {
	r := &settings{Options: opts, limiter: newLimiter(opts.RequestRate), ocspLimiter: newLimiter(opts.RequestRate)}
	r.saltAutosign.Path, r.saltAutoreject.Path = opts.SaltAutosign, opts.SaltAutoreject
	r.autosign, err = ca.NewAutosign(opts.Autosign, opts.AutosignTimeout)
	return r, err
}

func (a *Authority) settings() *settings { return a.inForce.Load() }

func (a *Authority) enforce(r *settings) {
	a.inForce.Store(r)
	for _, warning := range a.policyWarnings() {
		a.log.Warn("check the autosign policy", "cause", warning.GetCause(), "fix", warning.GetFix())
	}
}

// PrepareReload checks the policy in opts, and returns what puts it in force.
// Options that are not policy, such as Dir and Names, have no effect.
func (a *Authority) PrepareReload(opts Options) (apply func(), err error) {
	if opts, err = opts.normalized(); err != nil {
		return nil, err
	}
	next, err := newSettings(opts)
	if err != nil {
		return nil, err
	}
	old := a.settings()
	if err := next.checkNewFiles(old); err != nil {
		return nil, err
	}
	if next.RequestRate == old.RequestRate {
		next.limiter, next.ocspLimiter = old.limiter, old.ocspLimiter
	}
	return func() { a.enforce(next) }, nil
}

// checkNewFiles keeps a mistyped path from replacing one that works.
func (r *settings) checkNewFiles(old *settings) error {
	var problems []error
	if r.Autosign != old.Autosign && !slices.Contains([]string{"", "true", "false"}, strings.ToLower(r.Autosign)) {
		if info, err := os.Stat(r.Autosign); err != nil || !info.Mode().IsRegular() {
			problems = append(problems, fmt.Errorf("--autosign: there is no file %q; write true, false or the path of one", r.Autosign))
		}
	}
	if err := r.saltAutosign.Load().Problem; err != nil && r.SaltAutosign != old.SaltAutosign {
		problems = append(problems, fmt.Errorf("--salt-autosign: %w", err))
	}
	if err := r.saltAutoreject.Load().Problem; err != nil && r.SaltAutoreject != old.SaltAutoreject {
		problems = append(problems, fmt.Errorf("--salt-autoreject: %w", err))
	}
	return errors.Join(problems...)
}
