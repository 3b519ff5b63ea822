package files

import (
	"cmp"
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

// FrontendCertificate names the file by which a compiler in front mode knows the frontend.
const FrontendCertificate = "fleetpki-frontend.pem"

// ErrOtherUser means that the files are to be another user's, and only root can give files away.
var ErrOtherUser = errors.New("run the frontend as that user or as root")

// ParseOwner reads USER or USER:GROUP, each a name or a number. It returns nil if this machine has no such user and group.
func ParseOwner(text string) *durable.Owner {
	uid, gid, _ := strings.Cut(text, ":")
	account, err := user.Lookup(uid)
	if err != nil {
		account, err = user.LookupId(uid)
	}
	if err == nil {
		uid, gid = account.Uid, cmp.Or(gid, account.Gid)
	}
	if group, err := user.LookupGroup(gid); err == nil {
		gid = group.Gid
	}
	userID, userErr := strconv.ParseUint(uid, 10, 31)
	groupID, groupErr := strconv.ParseUint(gid, 10, 31)
	if userErr != nil || groupErr != nil {
		return nil
	}
	return &durable.Owner{UID: int(userID), GID: int(groupID)}
}

// OwnerByUser says whose the files of a server should be that is configured to run as name.
// It returns nil if name is empty, or if this process is that user already.
func OwnerByUser(name string) (*durable.Owner, error) {
	self := process{uid: os.Geteuid()}
	if name == "" || self.uid < 0 {
		return nil, nil
	}
	account, err := user.Lookup(name)
	if err != nil {
		return nil, err
	}
	uid, uidErr := strconv.Atoi(account.Uid)
	gid, gidErr := strconv.Atoi(account.Gid)
	if err := errors.Join(uidErr, gidErr); err != nil {
		return nil, err
	}
	return self.chooseOwner(&durable.Owner{UID: uid, GID: gid}, func() *durable.Owner { return nil })
}

// OwnerByDir says whose the files in dir should be, or nil for this process's: those of its owner,
// or of serviceUser if that user exists and dir is root's or missing.
func OwnerByDir(dir, serviceUser string) (*durable.Owner, error) {
	held, err := durable.OwnerOf(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	groups, _ := os.Getgroups() // Windows has none, and no owners either.
	return process{os.Geteuid(), append(groups, os.Getegid())}.chooseOwner(held, func() *durable.Owner { return ParseOwner(serviceUser) })
}

type process struct {
	uid    int
	groups []int
}

// chooseOwner returns the owner that this process is to give to files. Both held and the result of service may be nil.
func (p process) chooseOwner(held *durable.Owner, service func() *durable.Owner) (*durable.Owner, error) {
	switch {
	case p.uid == 0 && (held == nil || held.UID == 0):
		// An agent or mkdir leaves the directory to root, and the server could not read root's key.
		return cmp.Or(service(), held), nil
	case p.uid == 0 || held == nil:
		return held, nil
	case held.UID != p.uid:
		return nil, fmt.Errorf("it belongs to user %d; %w", held.UID, ErrOtherUser)
	case slices.Contains(p.groups, held.GID):
		return held, nil
	default:
		return nil, nil
	}
}
