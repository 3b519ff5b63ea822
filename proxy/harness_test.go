package proxy_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/proxy"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const patience = time.Minute

// eventually polls on the test's own goroutine, so that holds may use require.
func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(5 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "gave up waiting until %s", what)
	}
}

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) count(text string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Count(b.text.String(), text)
}

// frontend runs proxy.Run, with a Salt master's directories beside it.
type frontend struct {
	fleettest.Puppet
	t         *testing.T
	authority *fleettest.Authority
	name      string
	address   string
	port      string
	config    proxy.Config
	run       func(context.Context, proxy.Config) error
	log       *logBuffer
	master    *fleettest.SaltMaster

	ready  chan string
	ended  chan error
	cancel func()
}

func newFrontend(t *testing.T, a *fleettest.Authority, name string) *frontend {
	t.Helper()
	f := &frontend{t: t, authority: a, name: name, run: proxy.Run, log: &logBuffer{}, port: fleettest.ReservePort(t)}
	f.config = proxy.Config{
		Dir:          filepath.Join(t.TempDir(), name),
		Authorities:  []string{a.GRPCAddress},
		TokenFile:    a.TokenFile(pb.Role_ROLE_FRONTEND, name, "127.0.0.1"),
		Listen:       f.port,
		SaltPKIDir:   fleettest.PKIDir(t),
		SaltCacheDir: t.TempDir(),
		SaltMasterID: name + "_master",
		Logger:       slog.New(slog.NewTextHandler(io.MultiWriter(f.log, t.Output()), nil)).With("frontend", name),
	}
	f.master = fleettest.StartSaltMaster(t, f.config.SaltCacheDir)
	t.Cleanup(f.stop)
	return f
}

func startFrontend(t *testing.T, a *fleettest.Authority, name string) *frontend {
	t.Helper()
	f := newFrontend(t, a, name)
	f.start()
	return f
}

func (f *frontend) launch() {
	ctx, cancel := context.WithCancel(context.WithoutCancel(f.t.Context()))
	config, ready, ended := f.config, make(chan string, 1), make(chan error, 1)
	if config.SaltPKIDir+config.SaltConfig != "" {
		config.SaltSockDir = f.master.SockDir
	}
	config.OnReady = func(address string) { ready <- address }
	f.ready, f.ended, f.cancel = ready, ended, cancel
	go func() { ended <- f.run(ctx, config) }()
}

// await returns nil once the frontend is ready, or else why it ended.
func (f *frontend) await() error {
	select {
	case f.address = <-f.ready:
		f.Puppet = f.authority.Puppet().At(f.address)
		return nil
	case err := <-f.ended:
		f.cancel()
		f.cancel = nil
		fleettest.AwaitClosed(f.t, f.port)
		return errors.Join(errors.New("the frontend ended"), err)
	case <-time.After(patience):
		return errors.New("the frontend neither became ready nor ended")
	}
}

func (f *frontend) try() error {
	f.launch()
	return f.await()
}

func (f *frontend) start() {
	f.t.Helper()
	require.NoError(f.t, f.try())
}

func (f *frontend) stop() {
	f.t.Helper()
	if f.cancel != nil {
		f.cancel()
		f.cancel = nil
		require.NoError(f.t, <-f.ended)
		fleettest.AwaitClosed(f.t, f.port)
	}
}

func (f *frontend) awaitLog(text string) {
	f.t.Helper()
	eventually(f.t, "the log says "+text, func() bool { return f.log.count(text) > 0 })
}

// report returns what the authority last heard from the frontend, and the authority's revision.
func (f *frontend) report() (*pb.Report, uint64) {
	f.t.Helper()
	status, err := f.authority.Admin.Status(f.t.Context(), &pb.StatusRequest{})
	require.NoError(f.t, err)
	for _, known := range status.GetFrontends() {
		if known.GetName() == f.name {
			return known.GetReport(), status.GetRevision()
		}
	}
	return nil, status.GetRevision()
}

func (f *frontend) awaitReplica() {
	f.t.Helper()
	eventually(f.t, "the replica has caught up", func() bool {
		report, head := f.report()
		return report.GetRevision() == head
	})
}

// awaitEnforced consumes dropfiles as a master would, until all is in force, and returns their number.
func (f *frontend) awaitEnforced() (rotations int) {
	f.t.Helper()
	eventually(f.t, "the Salt master has caught up", func() bool {
		if f.master.Maintain() {
			rotations++
		}
		report, head := f.report()
		return report.GetSaltRevision() == head
	})
	return rotations
}

func (f *frontend) awaitProblem(text string) {
	f.t.Helper()
	eventually(f.t, "the report says "+text, func() bool {
		report, _ := f.report()
		return tellsOf(report, text)
	})
}

// awaitFindings waits until the authority's findings are exactly these, each as "level code", and returns the first.
func (f *frontend) awaitFindings(want ...string) (first *pb.HealthFinding) {
	f.t.Helper()
	var got []string
	defer func() { assert.Equal(f.t, strings.Join(want, ", "), strings.Join(got, ", ")) }()
	eventually(f.t, "the findings are as expected", func() bool {
		status, err := f.authority.Admin.Status(f.t.Context(), &pb.StatusRequest{})
		require.NoError(f.t, err)
		got = nil
		for i, found := range status.GetFindings() {
			if got = append(got, display.Word(found.GetLevel())+" "+found.GetCode()); i == 0 {
				first = found
			}
			require.NotEmpty(f.t, found.GetFix(), found.GetCode())
		}
		return strings.Join(got, ", ") == strings.Join(want, ", ")
	})
	return first
}

func tellsOf(report *pb.Report, text string) bool {
	return slices.ContainsFunc(report.GetProblems(), func(p *pb.Problem) bool { return strings.Contains(p.GetText(), text) })
}

func (f *frontend) awaitStatus(path string, status int) {
	f.t.Helper()
	eventually(f.t, path+" gives "+http.StatusText(status), func() bool { return f.Get(path).Status == status })
}

func (f *frontend) dropfile() string { return filepath.Join(f.config.SaltCacheDir, ".dfn") }

func (f *frontend) pki(path string) string { return filepath.Join(f.config.SaltPKIDir, path) }

func (f *frontend) awaitKey(path, text string) {
	f.t.Helper()
	eventually(f.t, path+" holds its key", func() bool {
		held, _ := os.ReadFile(f.pki(path))
		return string(held) == text
	})
}

func (f *frontend) awaitGone(path string) {
	f.t.Helper()
	eventually(f.t, path+" is gone", func() bool { return !exists(f.pki(path)) })
}

// knock leaves a key as the master does for a new minion, and waits until the authority has it.
func (f *frontend) knock(id, text string) {
	f.t.Helper()
	writeFile(f.t, f.pki("minions_pre/"+id), text)
	f.awaitGone("minions_pre/" + id)
}

func (f *frontend) enrolMinion(id, text string) {
	f.t.Helper()
	f.knock(id, text)
	accept(f.t, f.authority, fleettest.Names(id))
	f.awaitKey("minions/"+id, text)
}

// setAside returns the texts that were set aside under an id.
func (f *frontend) setAside(id string) (texts []string) {
	f.t.Helper()
	paths, err := filepath.Glob(f.pki("fleetpki-set-aside/*/*/" + id))
	require.NoError(f.t, err)
	for _, path := range paths {
		texts = append(texts, readFile(f.t, path))
	}
	return texts
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func changed[R interface{ GetDecision() *pb.Decision }](t *testing.T, reply R, err error) uint64 {
	t.Helper()
	require.NoError(t, err)
	for _, outcome := range reply.GetDecision().GetOutcomes() {
		require.Equal(t, pb.Result_RESULT_CHANGED, outcome.GetResult(), "%v", outcome)
	}
	return reply.GetDecision().GetRevision()
}

func accept(t *testing.T, a *fleettest.Authority, s *pb.Selection) {
	t.Helper()
	reply, err := a.Admin.Accept(t.Context(), &pb.AcceptRequest{Selection: s})
	changed(t, reply, err)
}

func revoke(t *testing.T, a *fleettest.Authority, s *pb.Selection) uint64 {
	t.Helper()
	reply, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: s})
	return changed(t, reply, err)
}

func clean(t *testing.T, a *fleettest.Authority, names ...string) {
	t.Helper()
	reply, err := a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: fleettest.Names(names...)})
	changed(t, reply, err)
}

// show returns nil for a name that the authority does not know.
func show(t *testing.T, a *fleettest.Authority, name string) *pb.ShowResponse {
	t.Helper()
	reply, _ := a.Admin.Show(t.Context(), &pb.ShowRequest{Name: name})
	return reply
}

func states(t *testing.T, a *fleettest.Authority, name string) (all []pb.State) {
	t.Helper()
	for _, entry := range show(t, a, name).GetEntries() {
		all = append(all, entry.GetState())
	}
	return all
}
