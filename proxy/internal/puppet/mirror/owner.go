package mirror

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/durable"
)

// serviceUser runs Puppet Server in Puppet's packages and in Debian's.
const serviceUser = "puppet"

// parseOwner reads USER or USER:GROUP, each a name or a number.
func parseOwner(text string) (*durable.Owner, error) {
	uid, gid, _ := strings.Cut(text, ":")
	account, err := user.Lookup(uid)
	if err != nil {
		account, err = user.LookupId(uid)
	}
	if err == nil {
		if uid = account.Uid; gid == "" {
			gid = account.Gid
		}
	}
	if group, err := user.LookupGroup(gid); err == nil {
		gid = group.Gid
	}
	userID, userErr := strconv.ParseUint(uid, 10, 31)
	groupID, groupErr := strconv.ParseUint(gid, 10, 31)
	if userErr != nil || groupErr != nil {
		return nil, fmt.Errorf("--puppet-owner %q names no user and group of this machine; give USER, USER:GROUP or UID:GID", text)
	}
	return &durable.Owner{UID: int(userID), GID: int(groupID)}, nil
}

// findOwner says whose the files should be, or nil for this process's.
func findOwner(dir string) (*durable.Owner, error) {
	held, err := durable.OwnerOf(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	groups, _ := os.Getgroups() // Windows has none, and no owners either.
	self := process{os.Geteuid(), append(groups, os.Getegid())}
	return self.chooseOwner(held, func() *durable.Owner {
		service, _ := parseOwner(serviceUser)
		return service
	})
}

type process struct {
	uid    int
	groups []int
}

// chooseOwner takes the ssldir's owner, which is nil if there is none yet.
func (p process) chooseOwner(held *durable.Owner, service func() *durable.Owner) (*durable.Owner, error) {
	switch {
	case p.uid == 0 && (held == nil || held.UID == 0):
		// An agent or mkdir leaves the directory to root, and the compiler could not read root's key.
		if owner := service(); owner != nil {
			return owner, nil
		}
		return held, nil
	case p.uid == 0 || held == nil:
		return held, nil
	case held.UID != p.uid:
		return nil, fmt.Errorf("it belongs to user %d; run the frontend as that user or as root", held.UID)
	case slices.Contains(p.groups, held.GID):
		return held, nil
	default:
		return nil, nil
	}
}
