//go:build pam && cgo && unix

package login

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/msteinert/pam/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	pamFlags = pam.Silent | pam.DisallowNullAuthtok
	// maxPAMIncludes ends the search of a service that includes itself.
	maxPAMIncludes = 8
)

// pamOutages are the results by which PAM says that it could not decide.
var pamOutages = []pam.Error{
	pam.ErrAuthinfoUnavail, pam.ErrCredUnavail, pam.ErrCredInsufficient, pam.ErrTryAgain, pam.ErrIncomplete, pam.ErrAuthtokLockBusy,
	pam.ErrService, pam.ErrBuf, pam.ErrAbort, pam.ErrOpen, pam.ErrSymbol, pam.ErrModuleUnknown,
}

var pamInclude = regexp.MustCompile(`(?i)(?:@include|\sinclude|\ssubstack)\s+(\S+)`)

type pamBackend struct{ service, confDir string }

func openPAM(s settings) (checker, error) {
	p := &pamBackend{service: "login"}
	if err := s.read(fields{"service": text(&p.service), "confdir": s.path(&p.confDir)}); err != nil {
		return nil, err
	}
	// PAM would answer a service that it cannot find with the rules of "other".
	if p.service != strings.ToLower(filepath.Base(p.service)) {
		return nil, errors.New("^service must be a file's name in lower case; its directory goes in ^confdir")
	}
	if p.find(p.service) == "" {
		return nil, fmt.Errorf("%s has no service %q; write that file, or set ^service", p.dirs()[0], p.service)
	}
	return p, nil
}

func (p *pamBackend) check(_ context.Context, a attempt) (*pb.Login, error) {
	return p.login(a, func(tx *pam.Transaction) error {
		return p.judge("password", tx.Authenticate(pamFlags))
	})
}

// recheck runs the service's account rules alone, as cron does.
func (p *pamBackend) recheck(_ context.Context, login *pb.Login) error {
	current, err := p.login(attempt{name: login.GetName(), source: login.GetSource()}, func(*pam.Transaction) error { return nil })
	switch {
	case err != nil:
		return err
	case shadowStamp(login.GetTypedName()) != login.GetPasswordStamp():
		return errNewPassword
	}
	return checkGroupsKept(login, current.GetGroups())
}

func (p *pamBackend) login(a attempt, authenticate func(*pam.Transaction) error) (*pb.Login, error) {
	// The stamp comes first, or an old password could earn that of a new one.
	stamp := shadowStamp(a.name)
	name, err := p.transact(a, authenticate)
	if err != nil {
		return nil, err
	}
	account, err := user.Lookup(name)
	if _, unknown := errors.AsType[user.UnknownUserError](err); unknown {
		return &pb.Login{Name: name, PasswordStamp: stamp}, nil // A module may have users of its own.
	} else if err != nil {
		return nil, err
	}
	groups, err := unixGroups(account)
	return &pb.Login{Name: account.Username, Groups: groups, PasswordStamp: stamp}, err
}

// shadowStamp is empty unless the user is local. PAM itself cannot say when a password changed.
// If the file cannot be read, pam_unix cannot check passwords either.
func shadowStamp(name string) string {
	data, _ := os.ReadFile("/etc/shadow")
	for line := range strings.Lines(string(data)) {
		if listed, hash := splitLine(line); listed == name {
			return stampOf(hash)
		}
	}
	return ""
}

// transact runs authenticate and the account rules, and returns the name as the modules left it.
func (p *pamBackend) transact(a attempt, authenticate func(*pam.Transaction) error) (string, error) {
	// Modules may keep state in the thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	tx, err := p.start(a)
	if err != nil {
		return "", fmt.Errorf("start the PAM service %s: %w", p.service, err)
	}
	defer func() { _ = tx.End() }()
	if err := tx.SetItem(pam.Rhost, a.source); err != nil {
		return "", err
	}
	if err := authenticate(tx); err != nil {
		return "", err
	}
	if err := p.judge("account", tx.AcctMgmt(pamFlags)); err != nil {
		return "", err
	}
	return tx.GetItem(pam.User)
}

// judge tells a verdict against the user from an outage, which neither counts as a
// failed login nor ends a session.
func (p *pamBackend) judge(subject string, err error) error {
	code, _ := errors.AsType[pam.Error](err)
	switch {
	case err == nil:
		return nil
	// pam_exec reports its program's refusal as a system error.
	case slices.Contains(pamOutages, code), code == pam.ErrSystem && !p.usesExec(p.service, 0):
		return fmt.Errorf("PAM cannot check the %s: %w; see the system's log for the modules of the service %s", subject, err, p.service)
	default:
		return errkind.Unauthenticated.Errorf("PAM refused the %s: %w", subject, err)
	}
}

// usesExec reports whether a service, or one that it includes, has a rule with pam_exec.
func (p *pamBackend) usesExec(service string, depth int) bool {
	rules, _ := os.ReadFile(p.find(service)) // PAM runs nothing from a file that cannot be read.
	for line := range strings.Lines(string(rules)) {
		rule, _, _ := strings.Cut(line, "#")
		included := pamInclude.FindStringSubmatch(rule)
		if strings.Contains(rule, "pam_exec.so") || included != nil && depth < maxPAMIncludes && p.usesExec(included[1], depth+1) {
			return true
		}
	}
	return false
}

// find returns the file of a service, or nothing.
func (p *pamBackend) find(service string) string {
	if filepath.IsAbs(service) {
		return service
	}
	for _, dir := range p.dirs() {
		if info, err := os.Stat(filepath.Join(dir, service)); err == nil && !info.IsDir() {
			return filepath.Join(dir, service)
		}
	}
	return ""
}

func (p *pamBackend) dirs() []string {
	if p.confDir != "" {
		return []string{p.confDir}
	}
	return []string{"/etc/pam.d", "/usr/lib/pam.d"}
}

func (p *pamBackend) start(a attempt) (*pam.Transaction, error) {
	answer := pam.ConversationFunc(func(style pam.Style, _ string) (string, error) {
		switch style {
		case pam.PromptEchoOff:
			return a.password, nil
		case pam.ErrorMsg, pam.TextInfo:
			return "", nil
		default:
			return "", errors.New("only a password can be given")
		}
	})
	if p.confDir != "" {
		return pam.StartConfDir(p.service, a.name, answer, p.confDir)
	}
	return pam.Start(p.service, a.name, answer)
}

func unixGroups(account *user.User) ([]string, error) {
	ids, err := account.GroupIds()
	if err != nil {
		return nil, err
	}
	var names []string
	for _, id := range ids {
		group, err := user.LookupGroupId(id)
		if _, nameless := errors.AsType[user.UnknownGroupIdError](err); nameless {
			continue
		} else if err != nil {
			return nil, err
		}
		names = append(names, group.Name)
	}
	return names, nil
}
