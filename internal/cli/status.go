package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

type statusJSON struct {
	Version         string               `json:"version"`
	Time            string               `json:"time"`
	Revision        uint64               `json:"revision"`
	RootFingerprint string               `json:"root_fingerprint"`
	Issuers         []issuerJSON         `json:"issuers"`
	Counts          []countJSON          `json:"counts"`
	Frontends       []frontendStatusJSON `json:"frontends"`
	Warnings        []string             `json:"warnings"`
	Findings        []healthFindingJSON  `json:"findings"`
}

type healthFindingJSON struct {
	Code    string `json:"code"`
	Subject string `json:"subject"`
	Level   string `json:"level"`
	Cause   string `json:"cause"`
	Fix     string `json:"fix"`
}

type saltMasterJSON struct {
	ID      string `json:"id"`
	Alive   bool   `json:"alive"`
	Version string `json:"version,omitempty"`
	// Signing is null if it is not known.
	Signing      *bool  `json:"signing"`
	LastRotation string `json:"last_rotation,omitempty"`
	// Keys is absent if the master is given every key.
	Keys []string `json:"keys,omitempty"`
}

type issuerJSON struct {
	ID            string `json:"id"`
	Subject       string `json:"subject"`
	KeyType       string `json:"key_type"`
	Root          bool   `json:"root"`
	Active        bool   `json:"active"`
	NotAfter      string `json:"not_after"`
	CRLNumber     string `json:"crl_number"`
	CRLNextUpdate string `json:"crl_next_update"`
	Revoked       uint32 `json:"revoked"`
}

type countJSON struct {
	Kind  string `json:"kind"`
	State string `json:"state"`
	Names uint64 `json:"names"`
}

type frontendStatusJSON struct {
	Name      string   `json:"name"`
	Connected bool     `json:"connected"`
	Lag       uint64   `json:"lag"`
	LastSeen  string   `json:"last_seen,omitempty"`
	Source    string   `json:"source,omitempty"`
	Version   string   `json:"version,omitempty"`
	Problems  []string `json:"problems"`
	// Pool is the id of the token by which it joined a pool.
	Pool string `json:"pool,omitempty"`
	// SaltMaster is absent if there is none, and while the frontend is away.
	SaltMaster *saltMasterJSON `json:"salt_master,omitempty"`
}

func statusCommand() *cli.Command {
	return &cli.Command{
		Name:  "status",
		Usage: "describe the authority, its CAs, its frontends and their masters, and list the findings",
		Description: `A frontend's lag is the number of changes that it has yet to enforce. With a
frontend's --dir it asks that frontend, and needs no authority. It exits 0 whatever
the findings are; "fleetpki doctor" turns them into an exit status.

Examples:
  fleetpki status
  fleetpki status --json | jq '.frontends[] | select(.lag > 0)'`,
		Action: func(c *cli.Context) error {
			if dir, ok := frontendDir(c); ok {
				return printOwnStatus(c, dir)
			}
			return asAdmin(c, func(admin pb.AdminServiceClient) error {
				status, err := admin.Status(c.Context, &pb.StatusRequest{})
				if err != nil {
					return err
				}
				return printStatus(c, newStatusJSON(status))
			})
		},
	}
}

func newStatusJSON(s *pb.StatusResponse) statusJSON {
	return statusJSON{
		Version:         s.GetVersion(),
		Time:            timeText(s.GetTime()),
		Revision:        s.GetRevision(),
		RootFingerprint: s.GetRootFingerprint(),
		Issuers:         ui.Map(s.GetIssuers(), newIssuerJSON),
		Counts: ui.Map(s.GetCounts(), func(n *pb.Count) countJSON {
			return countJSON{display.Word(n.GetKind()), display.Word(n.GetState()), n.GetNames()}
		}),
		Frontends: ui.Map(s.GetFrontends(), newFrontendStatusJSON),
		Warnings:  ui.Map(s.GetWarnings(), warningText),
		Findings:  ui.Map(finding.Of(s), newHealthFindingJSON),
	}
}

func newIssuerJSON(i *pb.IssuerStatus) issuerJSON {
	return issuerJSON{
		ID: i.GetId(), Subject: i.GetSubject(), KeyType: i.GetKeyType(), Root: i.GetRoot(), Active: i.GetActive(),
		NotAfter: timeText(i.GetNotAfter()), CRLNumber: i.GetCrlNumber(), CRLNextUpdate: timeText(i.GetCrlNextUpdate()), Revoked: i.GetRevoked(),
	}
}

func newFrontendStatusJSON(f *pb.FrontendStatus) frontendStatusJSON {
	status := frontendStatusJSON{
		Name: f.GetName(), Connected: f.GetConnected(), Lag: f.GetLag(), LastSeen: timeText(f.GetLastSeen()),
		Source: f.GetSource(), Version: f.GetReport().GetVersion(), Problems: ui.Map(f.GetReport().GetProblems(), (*pb.Problem).GetText),
		Pool: f.GetPool().GetTokenId(),
	}
	if f.GetConnected() {
		status.SaltMaster = newSaltMasterJSON(f.GetReport().GetSaltMaster())
	}
	return status
}

func newSaltMasterJSON(m *pb.SaltMasterStatus) *saltMasterJSON {
	if m == nil {
		return nil
	}
	return &saltMasterJSON{ID: m.GetId(), Alive: m.GetAlive(), Version: m.GetVersion(), Signing: m.Signing, LastRotation: timeText(m.GetLastRotation()), Keys: m.GetScope()}
}

func newHealthFindingJSON(f *pb.HealthFinding) healthFindingJSON {
	return healthFindingJSON{f.GetCode(), f.GetSubject(), display.Word(f.GetLevel()), f.GetCause(), f.GetFix()}
}

func warningText(w *pb.Warning) string { return clauses(w.GetCause(), w.GetFix()) }

func printStatus(c *cli.Context, s statusJSON) error {
	byKind := map[string][]string{}
	for _, n := range s.Counts {
		byKind[n.Kind] = append(byKind[n.Kind], fmt.Sprintf("%d %s", n.Names, n.State))
	}
	ui.Printf(c, "Authority\n%s", ui.Facts{
		{"Version", s.Version}, {"Time", s.Time}, {"Revision", fmt.Sprint(s.Revision)}, {"Root fingerprint", s.RootFingerprint},
		{"Puppet", strings.Join(byKind["puppet"], ", ")}, {"Salt", strings.Join(byKind["salt"], ", ")},
	})
	printIssuers(c, s.Issuers)
	if len(s.Frontends) == 0 {
		ui.Lines(c, "Frontends", []string{"none"})
	}
	ui.Section(c, "Frontends", s.Frontends, []string{"NAME", "CONNECTED", "LAG", "LAST SEEN", "ADDRESS", "VERSION"}, func(f frontendStatusJSON) []string {
		lag := fmt.Sprint(f.Lag)
		if f.LastSeen == "" {
			lag = "unknown" // It has not said how far it has got.
		}
		return []string{display.Name(f.Name), yesNo(f.Connected), lag, nameCell(f.LastSeen), nameCell(f.Source), nameCell(f.Version)}
	})
	printSaltMasters(c, s.Frontends)
	printHealthFindings(c, s.Findings)
	return ui.JSON(c, s)
}

func printIssuers(c *cli.Context, issuers []issuerJSON) {
	ui.Section(c, "Issuers", issuers, []string{"SUBJECT", "ROLE", "SIGNS", "KEY", "EXPIRES", "REVOKED", "CRL EXPIRES", "ID"}, func(i issuerJSON) []string {
		role := "intermediate"
		if i.Root {
			role = "root"
		}
		return []string{i.Subject, role, yesNo(i.Active), i.KeyType, i.NotAfter, fmt.Sprint(i.Revoked), i.CRLNextUpdate, i.ID}
	})
}

func printSaltMasters(c *cli.Context, frontends []frontendStatusJSON) {
	frontends = slices.DeleteFunc(slices.Clone(frontends), func(f frontendStatusJSON) bool { return f.SaltMaster == nil })
	ui.Section(c, "Salt masters", frontends, []string{"FRONTEND", "ID", "ALIVE", "VERSION", "SIGNING", "LAST ROTATION", "KEYS"}, func(f frontendStatusJSON) []string {
		m := f.SaltMaster
		return []string{display.Name(f.Name), nameCell(m.ID), yesNo(m.Alive), cmp.Or(m.Version, "unknown"), yesNoUnknown(m.Signing), nameCell(m.LastRotation), cmp.Or(strings.Join(ui.Map(m.Keys, display.Name), ","), "all")}
	})
}

func printHealthFindings(c *cli.Context, findings []healthFindingJSON) {
	ui.Section(c, "Findings", findings, nil, func(f healthFindingJSON) []string {
		return []string{f.Level, f.Code, display.Name(f.Subject) + ": " + clauses(f.Cause, f.Fix)}
	})
}

const (
	frontendTimeout = 5 * time.Second
	maxOwnStatus    = 4 << 20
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
	conn, err := (&net.Dialer{Timeout: frontendTimeout}).DialContext(c.Context, "unix", dir.StatusSocket())
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		return nil, stoppedCheck.Foundf(string(dir), "no frontend answers in this directory")
	}
	status := &pb.OwnStatus{}
	if err == nil {
		defer conn.Close()
		var reply []byte
		_ = conn.SetDeadline(time.Now().Add(frontendTimeout))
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
		SaltMaster: newSaltMasterJSON(own.GetReport().GetSaltMaster()), Findings: ui.Map(own.GetFindings(), newHealthFindingJSON),
	}
	ui.Printf(c, "Frontend\n%s", ui.Facts{
		{"Name", display.Name(s.Name)}, {"Version", s.Version}, {"Ready", yesNo(s.Ready)}, {"Connected", yesNo(s.Connected)}, {"Revision", fmt.Sprint(s.Revision)},
	})
	printSaltMasters(c, []frontendStatusJSON{{Name: s.Name, SaltMaster: s.SaltMaster}})
	printHealthFindings(c, s.Findings)
	return ui.JSON(c, s)
}
