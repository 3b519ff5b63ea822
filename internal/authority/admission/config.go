package admission

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
)

// Settings are the options of `serve` that bear on admission. authority.Options describes each.
type Settings struct {
	// OwnNames are those that clients dial this authority by.
	OwnNames, PuppetAdmins                      []string
	AllowAltNames, AllowAuthorizationExtensions bool
	CertTTL, RenewalTTL, RenewalGrace           time.Duration
	NoRenewal                                   bool
	Autosign, SaltAutosign, SaltAutoreject      string
	AutosignTimeout                             time.Duration
	RequestRate                                 int
}

// Config is the settings in force, with the files that they name. A reload replaces it whole.
type Config struct {
	Settings
	// Limiter is for enrolments, and OCSPLimiter keeps a flood of OCSP requests from using that up.
	Limiter, OCSPLimiter *Limiter

	// saltProgram runs the file of saltAutosign, whenever that is a program.
	autosign, saltProgram        *ca.Autosign
	saltAutosign, saltAutoreject idlist.File
}

// NewConfig returns the configuration of some settings. old is the one that it is to replace, or nil.
func NewConfig(s Settings, old *Config) (_ *Config, err error) {
	c := &Config{Settings: s, Limiter: NewLimiter(s.RequestRate), OCSPLimiter: NewLimiter(s.RequestRate)}
	c.saltAutosign.Path, c.saltAutoreject.Path = s.SaltAutosign, s.SaltAutoreject
	if s.SaltAutosign != "" {
		// As a whole path it cannot be read as true or false.
		path, err := filepath.Abs(s.SaltAutosign)
		if err != nil {
			return nil, err
		}
		if c.saltProgram, err = ca.NewAutosign(path, s.AutosignTimeout); err != nil {
			return nil, err
		}
	}
	if c.autosign, err = ca.NewAutosign(s.Autosign, s.AutosignTimeout); err != nil || old == nil {
		return c, err
	}
	if s.RequestRate == old.RequestRate {
		c.Limiter, c.OCSPLimiter = old.Limiter, old.OCSPLimiter
	}
	return c, c.checkNewFiles(old)
}

// checkNewFiles keeps a mistyped path from replacing one that works.
func (c *Config) checkNewFiles(old *Config) error {
	var problems []error
	if c.Autosign != old.Autosign && c.autosign != nil && !c.autosign.SignsAll() {
		if info, err := os.Stat(c.Autosign); err != nil || !info.Mode().IsRegular() {
			problems = append(problems, fmt.Errorf("--autosign: there is no file %q; write true, false or the path of one", c.Autosign))
		}
	}
	if err := c.SaltLists().autosign.Problem; err != nil && c.SaltAutosign != old.SaltAutosign {
		problems = append(problems, fmt.Errorf("--salt-autosign: %w", err))
	}
	if err := c.saltAutoreject.Load().Problem; err != nil && c.SaltAutoreject != old.SaltAutoreject {
		problems = append(problems, fmt.Errorf("--salt-autoreject: %w", err))
	}
	return errors.Join(problems...)
}

// Allows says which of the risky parts of a request the settings allow.
func (c *Config) Allows() ca.Policy {
	return ca.Policy{AltNames: c.AllowAltNames, AuthorizationExtensions: c.AllowAuthorizationExtensions}
}

// lifetime returns how long a host's certificate lasts, unless until comes first. own is what a rule or a token has set, or zero.
// Being able to renew shortens nothing by itself: an agent that is switched off, or whose renewal cannot get through, would lapse.
func (c *Config) lifetime(renews bool, until time.Time, own time.Duration) time.Duration {
	switch {
	case c.RenewalTTL > 0 && renews && !c.NoRenewal:
		return min(c.RenewalTTL, cmp.Or(own, c.RenewalTTL))
	case !until.IsZero():
		return cmp.Or(own, math.MaxInt64)
	default:
		return cmp.Or(own, c.CertTTL)
	}
}

// SaltLists are Salt's autosign and autoreject lists at one moment.
type SaltLists struct {
	autosign, autoreject idlist.List
	// program means that a policy program stands in place of the autosign list.
	program bool
	config  *Config
}

// SaltLists reads the lists, if their files have changed.
func (c *Config) SaltLists() SaltLists {
	l := SaltLists{autoreject: c.saltAutoreject.Load(), config: c}
	if l.program, l.autosign.Problem = c.saltAutosign.IsProgram(); !l.program && l.autosign.Problem == nil {
		l.autosign = c.saltAutosign.Load()
	}
	return l
}

// asksProgram reports whether a policy program has the say on an id. Autoreject comes first, as in Judge.
func (l SaltLists) asksProgram(id string) bool {
	if !l.program || l.autoreject.Problem != nil {
		return false
	}
	_, rejected := l.autoreject.Match(id)
	return !rejected
}

// Judge returns what the lists make of an id. With reject, the facts' Reason is the line that rejects it.
func (l SaltLists) Judge(id string) (facts Autosign, reject bool) {
	if line, ok := l.autoreject.Match(id); ok {
		return Autosign{Reason: commit.Clip(fmt.Sprintf("autoreject line %d, %s", line.Number, line.Text), maxReason)}, true
	}
	// A list that cannot be read might have rejected this id.
	if line, ok := l.autosign.Match(id); ok && l.autoreject.Problem == nil {
		return Autosign{Sign: true, Reason: fmt.Sprintf("autosign line %d, %s", line.Number, line.Text)}, false
	}
	return Autosign{}, false
}

// Warnings returns what is wrong with the autosign settings and their files as they stand.
func (c *Config) Warnings() (warnings []*pb.Warning) {
	if c.autosign.SignsAll() {
		warnings = append(warnings, &pb.Warning{
			Kind:  pb.WarningKind_WARNING_KIND_AUTOSIGN_ALL,
			Cause: "autosign is true, so whoever can reach the CA gets a certificate",
			Fix:   "outside a closed network, use a pattern file or a policy program",
		})
	}
	warn := func(prefix string, err error) {
		if err != nil {
			cause, fix := errkind.CauseAndFix(err)
			warnings = append(warnings, &pb.Warning{Kind: pb.WarningKind_WARNING_KIND_POLICY_FILE, Cause: prefix + cause, Fix: cmp.Or(fix, "see that the authority's user can read that file")})
		}
	}
	for _, err := range c.autosign.Problems() {
		warn("", err)
	}
	lists := c.SaltLists()
	warn("--salt-autosign: ", lists.autosign.Problem)
	warn("no Salt key is autosigned while --salt-autoreject has a fault: ", lists.autoreject.Problem)
	return warnings
}
