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
	name, err := p.authenticate(a)
	if err != nil {
		return nil, err
	}
	account, err := user.Lookup(name)
	if _, unknown := errors.AsType[user.UnknownUserError](err); unknown {
		return &pb.Login{Name: name}, nil // A module may have users of its own.
	} else if err != nil {
		return nil, err
	}
	groups, err := unixGroups(account)
	return &pb.Login{Name: account.Username, Groups: groups}, err
}

// authenticate returns the name as the modules left it.
func (p *pamBackend) authenticate(a attempt) (string, error) {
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
	const flags = pam.Silent | pam.DisallowNullAuthtok
	if err := tx.Authenticate(flags); err != nil {
		return "", errkind.Unauthenticated.Errorf("PAM refused the password: %w", err)
	}
	if err := tx.AcctMgmt(flags); err != nil {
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
