//go:build unix

package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

// authorityUnit is where the packages install the service.
const authorityUnit = "/usr/lib/systemd/system/fleetpki-authority.service"

// respectDirOwner keeps root from leaving files in a service user's data
// directory that the service cannot open. A command stays root, since it may
// read what only root can (a cadir, a backup), and then hands over what it made.
// A server would make files until it is killed, so it is refused.
func respectDirOwner(command *cli.Command) {
	for _, child := range command.Subcommands {
		respectDirOwner(child)
	}
	action := command.Action
	if action == nil || os.Geteuid() != 0 {
		return
	}
	command.Action = func(c *cli.Context) error {
		dir := absolute(dataDir(c))
		owner := serviceOwner(c)
		if owner == nil {
			return action(c)
		}
		if command.Name == "serve" || command.Name == "frontend" {
			return fmt.Errorf("%s belongs to %s, who could not use the files that root would leave there\nstart the service with systemctl, or run this with the same flags: %s",
				dir, userName(owner), asDirOwner(c, command.Name))
		}
		root, err := os.OpenRoot(dir)
		if err != nil {
			return action(c)
		}
		defer root.Close()
		earlier := filesOfRoot(root)
		return errors.Join(action(c), handOver(c, root, owner, earlier))
	}
}

// serviceOwner is nil unless root works on another user's data directory.
func serviceOwner(c *cli.Context) *durable.Owner {
	owner, err := durable.OwnerOf(absolute(dataDir(c)))
	if os.Geteuid() != 0 || err != nil || owner.UID == 0 {
		return nil
	}
	return owner
}

// asDirOwner is commandLine for a server, which must run as the directory's owner.
func asDirOwner(c *cli.Context, command string) string {
	if owner := serviceOwner(c); owner != nil {
		return display.Shell("sudo", "-u", userName(owner)) + " " + commandLine(c, command)
	}
	return commandLine(c, command)
}

// startLine returns the command that starts the authority of the data directory.
func startLine(c *cli.Context) string {
	_, err := os.Stat(authorityUnit)
	if err == nil && serviceOwner(c) != nil && absolute(dataDir(c)) == defaultDir(c.Command) {
		return "sudo systemctl enable --now fleetpki-authority"
	}
	return asDirOwner(c, "serve")
}

func userName(owner *durable.Owner) string {
	if account, err := user.LookupId(strconv.Itoa(owner.UID)); err == nil {
		return account.Username
	}
	return "#" + strconv.Itoa(owner.UID)
}

// belongsToRoot leaves out links, with which the directory's owner could point at any file.
func belongsToRoot(info fs.FileInfo) bool {
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && stat.Uid == 0 && (info.IsDir() || info.Mode().IsRegular() && stat.Nlink == 1)
}

func filesOfRoot(root *os.Root) map[string]fs.FileInfo {
	files := map[string]fs.FileInfo{}
	// A running server's files come and go, so one that has gone is no error.
	_ = fs.WalkDir(root.FS(), ".", func(name string, _ fs.DirEntry, _ error) error {
		if info, err := root.Lstat(name); err == nil && belongsToRoot(info) {
			files[name] = info
		}
		return nil
	})
	return files
}

// handOver leaves alone what was root's before, which may be so on purpose. It also
// keeps the root's key from the service, which never needs it.
func handOver(c *cli.Context, root *os.Root, owner *durable.Owner, earlier map[string]fs.FileInfo) error {
	var given int
	var closed []string
	for name, info := range filesOfRoot(root) {
		path := filepath.Join(root.Name(), name)
		if filepath.Base(name) == filepath.Base(datadir.Dir(root.Name()).RootKey()) {
			continue
		}
		if !holdsFile(earlier, info) {
			if err := giveFile(root, name, info, owner); err != nil {
				return fmt.Errorf("cannot give %s to %s, who owns the data directory: %w", path, userName(owner), err)
			}
			given++
		} else if info.Mode()&0o044 == 0 && name != "lost+found" {
			closed = append(closed, path)
		}
	}
	if given == 0 {
		return nil
	}
	ui.Notef(c, "The new files in %s belong to its owner, %s, except any root-key.pem. Run the server as that user, as the packaged service does.", root.Name(), userName(owner))
	if len(closed) > 0 {
		slices.Sort(closed)
		chown := append([]string{"chown", "-h", fmt.Sprintf("%d:%d", owner.UID, owner.GID)}, closed...)
		ui.Notef(c, "warning: some older files there are for root alone; if the server needs them, run: %s", display.Shell(chown...))
	}
	return nil
}

func holdsFile(files map[string]fs.FileInfo, info fs.FileInfo) bool {
	for _, other := range files {
		if os.SameFile(other, info) {
			return true
		}
	}
	return false
}

// giveFile works on the open file, so that nothing can be swapped in for it.
func giveFile(root *os.Root, name string, seen fs.FileInfo, owner *durable.Owner) error {
	file, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !os.SameFile(info, seen) {
		return err
	}
	return errors.Join(file.Chown(owner.UID, owner.GID), file.Sync())
}
