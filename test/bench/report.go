//go:build linux

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"math"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	met         = "met"
	missed      = "missed"
	notMeasured = "not measured"
)

// figure is one measurement. The zero figure was not measured.
type figure struct {
	Of    string  `json:"of"`
	Value float64 `json:"value"`
	Unit  string  `json:"unit"`
	// ServerCPU is zero where the server's process is not known.
	ServerCPU float64 `json:"server_cpu_ms_per_op,omitempty"`
	ClientCPU float64 `json:"client_cpu_ms_per_op,omitempty"`
}

func (f figure) String() string {
	if f.Unit == "" {
		return "-"
	}
	text := fmt.Sprintf("%s: %s %s", f.Of, number(f.Value), f.Unit)
	if f.ServerCPU > 0 {
		text += fmt.Sprintf(" (%s CPU-ms each)", number(f.ServerCPU))
	}
	return text
}

// number keeps three digits, and never uses an exponent.
func number(value float64) string {
	if value <= 0 {
		return fmt.Sprintf("%.0f", value)
	}
	return fmt.Sprintf("%.*f", max(0, 2-int(math.Floor(math.Log10(value)))), value)
}

// goal bounds the ratio of our figure to another. The zero goal asks nothing.
type goal struct {
	AtLeast float64 `json:"at_least,omitempty"`
	AtMost  float64 `json:"at_most,omitempty"`
}

func (g goal) String() string {
	switch {
	case g.AtLeast > 0:
		return fmt.Sprint("≥ ", g.AtLeast)
	case g.AtMost > 0:
		return fmt.Sprint("≤ ", g.AtMost)
	}
	return "-"
}

type row struct {
	Target  int     `json:"target"`
	What    string  `json:"what"`
	Ours    figure  `json:"ours,omitzero"`
	Against figure  `json:"against,omitzero"`
	Ratio   float64 `json:"ratio"`
	Goal    goal    `json:"goal,omitzero"`
	Verdict string  `json:"verdict,omitempty"`
}

type setup struct {
	Hardware string   `json:"hardware"`
	Load     float64  `json:"load_at_start"`
	Version  string   `json:"version"`
	Store    string   `json:"store"`
	Clients  int      `json:"clients"`
	Flags    []string `json:"flags"`
}

type report struct {
	Setup    setup    `json:"setup"`
	Rows     []row    `json:"results"`
	Failures []string `json:"failures,omitempty"`
}

// compare adds a row for each of the others, or one that says that there was none.
func (r *report) compare(target int, what string, g goal, ours figure, others ...figure) {
	if len(others) == 0 {
		others = []figure{{}}
	}
	for _, other := range others {
		result := row{Target: target, What: what, Ours: ours, Against: other, Goal: g, Verdict: notMeasured}
		if ours.Unit != "" && other.Value > 0 {
			result.Ratio = ours.Value / other.Value
			switch {
			case g == goal{}:
				result.Verdict = ""
			case g.AtLeast > 0 && result.Ratio < g.AtLeast, g.AtMost > 0 && result.Ratio > g.AtMost:
				result.Verdict = missed
			default:
				result.Verdict = met
			}
		}
		r.Rows = append(r.Rows, result)
	}
}

// limit adds a row for a figure that has a fixed ceiling.
func (r *report) limit(target int, what string, ours figure, ceiling float64) {
	r.compare(target, what, goal{AtMost: 1}, ours, figure{Of: "limit", Value: ceiling, Unit: ours.Unit})
}

// fail records an error, if there is one, and lets the run go on.
func (r *report) fail(err error) {
	if err != nil {
		log.Print("FAILED: ", err)
		r.Failures = append(r.Failures, err.Error())
	}
}

// publish writes the report, and returns an error if anything failed.
func (r *report) publish(w io.Writer, jsonFile string) error {
	slices.SortStableFunc(r.Rows, func(a, b row) int { return cmp.Compare(a.Target, b.Target) })
	s := r.Setup
	fmt.Fprintf(w, "%s on %s, %d clients. %s; load %.1f at the start.\n\n", s.Version, s.Store, s.Clients, s.Hardware, s.Load)
	fmt.Fprint(w, "| Target | What | Figure | Against | Ratio | Goal | Result |\n|---|---|---|---|---|---|---|\n")
	for _, row := range r.Rows {
		ratio := number(row.Ratio)
		if row.Verdict == notMeasured {
			ratio = "-"
		}
		fmt.Fprintf(w, "| %d | %s | %s | %s | %s | %s | %s |\n", row.Target, row.What, row.Ours, row.Against, ratio, row.Goal, row.Verdict)
	}
	if jsonFile != "" {
		text, err := json.MarshalIndent(r, "", "  ")
		if err != nil {
			return err
		}
		if err := os.WriteFile(jsonFile, append(text, '\n'), 0o600); err != nil {
			return err
		}
	}
	if len(r.Failures) > 0 {
		return fmt.Errorf("the report is incomplete:\n%s", strings.Join(r.Failures, "\n"))
	}
	return nil
}

var cpuModel = regexp.MustCompile(`(?m)^model name\s*: (.*)$`)

func (b *bench) describeSetup(ctx context.Context) (setup, error) {
	version, err := exec.CommandContext(ctx, b.binary, "version").Output() //nolint:gosec // The program to measure.
	if err != nil {
		return setup{}, fmt.Errorf("cannot run %s: %w; run make build, or give --binary", b.binary, err)
	}
	var system unix.Sysinfo_t
	var disk unix.Statfs_t
	if err := cmp.Or(unix.Sysinfo(&system), unix.Statfs(b.work, &disk)); err != nil {
		return setup{}, err
	}
	model := runtime.GOARCH
	if info, err := os.ReadFile("/proc/cpuinfo"); err == nil && cpuModel.Match(info) {
		model = string(cpuModel.FindSubmatch(info)[1])
	}
	hardware := fmt.Sprintf("%d cores of %s, %.1f GiB", runtime.GOMAXPROCS(0), model, float64(system.Totalram)*float64(system.Unit)/(1<<30))
	if disk.Type == unix.TMPFS_MAGIC {
		hardware += ", data in memory, where a sync costs nothing"
	}
	name, _, _ := strings.Cut(string(version), "\n")
	return setup{hardware, float64(system.Loads[0]) / (1 << unix.SI_LOAD_SHIFT), name, b.store, b.clients, os.Args[1:]}, nil
}
