package ca

import (
	"golang.org/x/sync/semaphore"

	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/subprocess"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	maxPatternFile = 16 << 20
	// maxPolicyPrograms keeps a flood of requests from becoming a flood of processes.
	maxPolicyPrograms = 16

	programBusy = "the policy program was busy with other requests"
)

// Autosign is Puppet's autosign setting: true, false, or the path of a pattern
// file or a policy program. The path is examined afresh for each request. A nil
// Autosign is off. It is safe for concurrent use.
type Autosign struct {
	path     string // empty to sign all
	timeout  time.Duration
	running  *semaphore.Weighted
	patterns textfile.Cache[patternFile]
}

// Verdict is what an Autosign makes of a request.
type Verdict struct {
	Sign bool
	// Reason says which rule signed it, or why none did.
	Reason string
	// Output is what a policy program printed. It is for the log alone.
	Output string
}

// NewAutosign reads the setting, and returns nil if it is off. A policy program
// is killed after timeout.
func NewAutosign(setting string, timeout time.Duration) (*Autosign, error) {
	switch strings.ToLower(setting) {
	case "", "false":
		return nil, nil
	case "true":
		return &Autosign{}, nil
	}
	path, err := filepath.Abs(setting)
	if err != nil {
		return nil, err
	}
	return &Autosign{path: path, timeout: timeout, running: semaphore.NewWeighted(maxPolicyPrograms)}, nil
}

// Decide judges a request that ParseRequest has passed. It does not apply a
// Policy. Whatever goes wrong, the verdict is not to sign.
func (a *Autosign) Decide(ctx context.Context, r *Request) Verdict {
	if a == nil {
		return Verdict{Reason: "autosign is off"}
	}
	if a.SignsAll() {
		return Verdict{Sign: true, Reason: "autosign is true"}
	}
	isProgram, patterns, err := a.load()
	if err != nil {
		return Verdict{Reason: err.Error()}
	}
	if isProgram {
		return a.ask(ctx, r)
	}
	if line, ok := patterns.match(r.Name); ok {
		return Verdict{Sign: true, Reason: fmt.Sprintf("autosign line %d, %s", line.Number, line.Text)}
	}
	return Verdict{Reason: "no line of " + a.path + " matches the name"}
}

// SignsAll reports whether the setting is true.
func (a *Autosign) SignsAll() bool { return a != nil && a.path == "" }

// Problems returns what is wrong with the setting's file as it stands.
func (a *Autosign) Problems() []error {
	if a == nil || a.SignsAll() {
		return nil
	}
	_, patterns, err := a.load()
	if err != nil {
		return []error{err}
	}
	var problems []error
	for _, line := range patterns.ignored {
		problems = append(problems, cmp.Or(line.Check(a.path),
			errkind.WithFix("write one certname, *.DOMAIN or * alone on a line", "%s line %d, %.100q, is ignored", a.path, line.Number, line.Text)))
	}
	return problems
}

// load returns the patterns of the file as it stands, unless it is a program.
func (a *Autosign) load() (isProgram bool, patterns patternFile, err error) {
	info, err := a.examine()
	if err != nil || info.Mode()&0o111 != 0 {
		return err == nil, patternFile{}, err
	}
	patterns, err = a.patterns.Load(a.path, info, maxPatternFile, parsePatternFile)
	return false, patterns, err
}

func (a *Autosign) examine() (fs.FileInfo, error) {
	info, err := os.Stat(a.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, errkind.WithFix("create it, or correct --autosign", "the autosign file %s does not exist, so nothing is autosigned", a.path)
	case err != nil:
		return nil, fmt.Errorf("the autosign file cannot be read: %w", err)
	case !info.Mode().IsRegular():
		return nil, errkind.WithFix("correct --autosign", "%s is not a file, so nothing is autosigned", a.path)
	case info.Mode()&0o002 != 0 && runtime.GOOS != "windows":
		return nil, errkind.WithFix("run `chmod o-w` on it", "anyone may write to %s, so nothing is autosigned", a.path)
	}
	return info, nil
}

// ask runs the policy program, with the certname as its argument and the request on its input.
func (a *Autosign) ask(ctx context.Context, r *Request) Verdict {
	waiting, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	if a.running.Acquire(waiting, 1) != nil {
		return Verdict{Reason: programBusy}
	}
	defer a.running.Release(1)
	v := a.run(ctx, r.Name, EncodeRequest(r.DER))
	if r.ChallengePassword != "" {
		v.Output = strings.ReplaceAll(v.Output, r.ChallengePassword, "[challengePassword]")
		// A program that traces itself prints its input, which holds the password too.
		for line := range strings.Lines(string(EncodeRequest(r.DER))) {
			v.Output = strings.ReplaceAll(v.Output, strings.TrimSpace(line), "[request]")
		}
	}
	return v
}

// RunProgram asks the policy program about something other than a Puppet request, such as a Salt key.
// The caller has seen that the path is a program's. It waits for its turn as long as ctx lasts.
func (a *Autosign) RunProgram(ctx context.Context, name string, input []byte) Verdict {
	if a == nil || a.SignsAll() {
		return Verdict{Reason: "there is no policy program"}
	}
	if a.running.Acquire(ctx, 1) != nil {
		return Verdict{Reason: programBusy}
	}
	defer a.running.Release(1)
	return a.run(ctx, name, input)
}

func (a *Autosign) run(ctx context.Context, name string, input []byte) Verdict {
	output, err := subprocess.Run(ctx, a.timeout, input, a.path, name)
	v := Verdict{Sign: err == nil, Reason: "the policy program agreed", Output: output}
	_, declined := errors.AsType[*exec.ExitError](err)
	switch {
	case err == nil:
	case declined:
		v.Reason = "the policy program declined: " + err.Error()
	case errors.Is(err, subprocess.ErrTimeout):
		v.Reason = fmt.Sprintf("the policy program was killed, because %v; make it faster, or raise --autosign-timeout", err)
	case errors.Is(err, syscall.ENOEXEC), errors.Is(err, fs.ErrNotExist):
		v.Reason = a.path + " is executable but does not run; a script needs a #! line that names an installed interpreter and ends in LF, and a pattern file needs `chmod a-x`"
	default:
		v.Reason = "the policy program did not run: " + err.Error()
	}
	return v
}
