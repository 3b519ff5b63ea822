package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"strconv"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

const (
	frontendPatience = 5 * time.Second
	maxOwnStatus     = 4 << 20
)

var (
	stoppedCheck = finding.Check{Code: "frontend-down", Level: finding.Fault, Fix: "start `fleetpki frontend`, or restart it if it has been upgraded since it started, and read its log"}
	silentCheck  = finding.Check{Code: "frontend-down", Level: finding.Unknown, Fix: "read its log, and restart it if it hangs"}
)

type ownStatusJSON struct {
	Name       string              `json:"name"`
	Version    string              `json:"version"`
	Ready      bool                `json:"ready"`
	Connected  bool                `json:"connected"`
	Revision   uint64              `json:"revision"`
	SaltMaster *saltMasterJSON     `json:"salt_master,omitempty"`
	Findings   []healthFindingJSON `json:"findings"`
}

// frontendDir returns the directory of the frontend to ask, if --dir is one and
// no admin's. On a machine with only a frontend, the default directory is its.
func frontendDir(c *cli.Context) (datadir.Dir, bool) {
	dir := datadir.Dir(dataDir(c))
	if durable.Exists(dir.Certificate(pb.Role_ROLE_ADMIN)) {
		return "", false
	}
	if string(dir) == defaultDir(c.Command) && !durable.Exists(dir.Certificate(pb.Role_ROLE_FRONTEND)) {
		dir = datadir.Dir(defaultDir(&cli.Command{Name: "frontend"}))
	}
	return dir, durable.Exists(dir.Certificate(pb.Role_ROLE_FRONTEND))
}

// askFrontend returns what a frontend says of itself, or else the finding that it does not.
func askFrontend(c *cli.Context, dir datadir.Dir) (*pb.OwnStatus, *pb.HealthFinding) {
	conn, err := (&net.Dialer{Timeout: frontendPatience}).DialContext(c.Context, "unix", dir.StatusSocket())
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		return nil, stoppedCheck.Foundf(string(dir), "no frontend answers in this directory")
	}
	status := &pb.OwnStatus{}
	if err == nil {
		defer conn.Close()
		var reply []byte
		_ = conn.SetDeadline(time.Now().Add(frontendPatience))
		if reply, err = io.ReadAll(io.LimitReader(conn, maxOwnStatus)); err == nil {
			err = proto.Unmarshal(reply, status)
		}
	}
	if err != nil || status.GetReport() == nil {
		return nil, silentCheck.Foundf(string(dir), "the frontend does not answer: %w", cmp.Or(err, io.ErrUnexpectedEOF))
	}
	return status, nil
}

func printOwnStatus(c *cli.Context, dir datadir.Dir) error {
	own, failure := askFrontend(c, dir)
	if failure != nil {
		return errkind.Unavailable.Wrap(fmt.Errorf("%s: %s", dir, finding.Text(failure)))
	}
	s := ownStatusJSON{
		Name: own.GetName(), Version: own.GetReport().GetVersion(), Ready: own.GetReady(), Connected: own.GetConnected(), Revision: own.GetReport().GetRevision(),
		SaltMaster: newSaltMasterJSON(own.GetReport().GetSaltMaster()), Findings: convert(own.GetFindings(), newHealthFindingJSON),
	}
	if c.Bool("json") {
		return printJSON(c, s)
	}
	facts := display.Table{Indent: "  "}
	facts.Row("Name", display.Name(s.Name))
	facts.Row("Version", s.Version)
	facts.Row("Ready", yesNo(s.Ready))
	facts.Row("Connected", yesNo(s.Connected))
	facts.Row("Revision", strconv.FormatUint(s.Revision, 10))
	printf(c, "Frontend\n%s", &facts)
	printSaltMasters(c, []frontendStatusJSON{{Name: s.Name, SaltMaster: s.SaltMaster}})
	printHealthFindings(c, s.Findings)
	return nil
}
