package blocklist

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

const suffix = ".block"

// path goes by a digest, since a name may be too long for a file's, and a disk may not tell letter case.
func path(dir datadir.Dir, name string) string {
	return filepath.Join(string(dir), fmt.Sprintf("%x%s", sha256.Sum256([]byte(name)), suffix))
}

// Add returns once the block is on disk. If we are root, the file is that of the frontend's user.
func Add(dir datadir.Dir, name string) (err error) {
	file := durable.File{Path: path(dir, name), Data: []byte(name), Mode: 0o600}
	if os.Geteuid() == 0 {
		if file.Owner, err = durable.OwnerOf(string(dir)); err != nil {
			return err
		}
	}
	return file.Write()
}

// Remove succeeds for a name that is not blocked.
func Remove(dir datadir.Dir, name string) error {
	if err := os.Remove(path(dir, name)); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return durable.SyncDir(string(dir))
}

// Names returns those that are blocked, in order. It fails if it cannot tell all of them.
func Names(dir datadir.Dir) (names []string, err error) {
	entries, err := os.ReadDir(string(dir))
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		file := filepath.Join(string(dir), entry.Name())
		if filepath.Ext(file) != suffix {
			continue
		}
		switch name, err := textfile.ReadRegular(file); {
		case errors.Is(err, fs.ErrNotExist):
		case err != nil:
			return nil, err
		case path(dir, string(name)) != file:
			return nil, fmt.Errorf("%s is damaged", file)
		default:
			names = append(names, string(name))
		}
	}
	slices.Sort(names)
	return names, nil
}

// MaxReported is how many names a frontend tells the authority of.
const MaxReported = 200

// Reported returns the names for a frontend's report, in which an empty one stands for all further.
func Reported(names []string) []string {
	if len(names) > MaxReported {
		return append(slices.Clone(names[:MaxReported]), "")
	}
	return slices.Clone(names)
}

// Against says, for each frontend, how it keeps out the hosts that a decision let in, and how to end that.
func Against(blocks []*pb.Block, outcomes ...*pb.Outcome) (stragglers []*pb.Straggler) {
	for _, o := range outcomes {
		if rpc.Succeeded(o.GetResult()) {
			stragglers = append(stragglers, againstHost(blocks, o)...)
		}
	}
	return stragglers
}

func againstHost(blocks []*pb.Block, o *pb.Outcome) (stragglers []*pb.Straggler) {
	for _, b := range blocks {
		var reason string
		switch name := b.GetName(); {
		case b.GetKind() != o.GetKind(), name == "" && len(stragglers) > 0 && stragglers[len(stragglers)-1].GetName() == b.GetFrontend():
			continue
		case name == "":
			reason = fmt.Sprintf("%s may be blocked at %s, which blocks more than %d hosts; run `%s` there", display.Name(o.GetName()), b.GetFrontend(), MaxReported, unblockLine(o.GetName()))
		case name == o.GetName(), o.GetKind() == pb.Kind_KIND_PUPPET && netaddr.FoldCase(name) == netaddr.FoldCase(o.GetName()):
			reason = fmt.Sprintf("%s is blocked at %s, which keeps it out until `%s` is run there", display.Name(o.GetName()), b.GetFrontend(), unblockLine(name))
		default:
			continue
		}
		stragglers = append(stragglers, &pb.Straggler{Name: b.GetFrontend(), Reason: reason, Blocked: true})
	}
	return stragglers
}

func unblockLine(name string) string {
	return display.Shell(display.EndingIn(glob.Escape(name), "fleetpki", "unblock")...)
}
