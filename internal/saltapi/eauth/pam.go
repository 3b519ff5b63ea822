//go:build pam && cgo && unix

package eauth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/msteinert/pam/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/errkind"
)

const pamFlags = pam.Silent | pam.DisallowNullAuthtok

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
	dirs := []string{"/etc/pam.d", "/usr/lib/pam.d"}
	if p.confDir != "" {
		dirs = []string{p.confDir}
	}
	for _, dir := range dirs {
		if info, err := os.Stat(filepath.Join(dir, p.service)); err == nil && !info.IsDir() {
			return p, nil
		}
	}
	return nil, fmt.Errorf("%s has no service %q; write that file, or set ^service", dirs[0], p.service)
}

func (p *pamBackend) check(_ context.Context, a attempt) (*pb.Login, error) {
	return p.login(a, func(tx *pam.Transaction) error {
		if err := tx.Authenticate(pamFlags); err != nil {
			return errkind.Unauthenticated.Errorf("PAM refused the password: %w", err)
		}
		return nil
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
	host, _, _ := net.SplitHostPort(a.source)
	if err := tx.SetItem(pam.Rhost, cmp.Or(host, a.source)); err != nil {
		return "", err
	}
	if err := authenticate(tx); err != nil {
		return "", err
	}
	if err := tx.AcctMgmt(pamFlags); errors.Is(err, pam.ErrAuthinfoUnavail) {
		return "", fmt.Errorf("PAM cannot look the account up: %w", err)
	} else if err != nil {
		return "", errkind.Unauthenticated.Errorf("PAM refused the account: %w", err)
	}
	return tx.GetItem(pam.User)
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
