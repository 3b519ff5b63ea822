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
	"strconv"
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

func (g goal) missedBy(ratio float64) bool {
	return g.AtLeast > 0 && ratio < g.AtLeast || g.AtMost > 0 && ratio > g.AtMost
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

// row has the figures of the run whose ratio is the median.
type row struct {
	// Target is a number, or else Name tells the target.
	Target int    `json:"target,omitempty"`
	Name   string `json:"name"`
	What   string `json:"what"`
	sample
	// Ratios are those of all runs, in their order.
	Ratios  []float64 `json:"ratios,omitempty"`
	Goal    goal      `json:"goal,omitzero"`
	Verdict string    `json:"verdict,omitempty"`

	samples []sample
	// once says that the row is not repeated for each run.
	once bool
}

// sample is what one run found.
type sample struct {
	Ours    figure  `json:"ours,omitzero"`
	Against figure  `json:"against,omitzero"`
	Ratio   float64 `json:"ratio"`
}

// judge meets a goal only if it held in every run, and none is lacking.
func (r *row) judge(runs int) {
	r.Ratios = nil
	for _, s := range r.samples {
		if s.Ours.Unit != "" && s.Against.Value > 0 {
			r.Ratios = append(r.Ratios, s.Ratio)
		}
	}
	r.sample = slices.SortedFunc(slices.Values(r.samples), func(a, b sample) int {
		return cmp.Or(cmp.Compare(a.Ratio, b.Ratio), cmp.Compare(a.Ours.Value, b.Ours.Value))
	})[len(r.samples)/2]
	switch {
	case r.Goal == goal{} && r.Ours.Unit != "":
		r.Verdict = ""
	case slices.ContainsFunc(r.Ratios, r.Goal.missedBy):
		r.Verdict = missed
	case len(r.Ratios) == 0, len(r.Ratios) < runs && !r.once:
		r.Verdict = notMeasured
	default:
		r.Verdict = met
	}
}

func (r *row) String() string {
	ratio, spread := "-", "-"
	if len(r.Ratios) > 0 {
		ratio, spread = number(r.Ratio), number(r.Ratios[0])
		for _, other := range r.Ratios[1:] {
			spread += ", " + number(other)
		}
	}
	if r.once {
		spread = "measured once"
	}
	return fmt.Sprintf("| %s | %s | %s | %s | %s | %s | %s | %s |", r.Name, r.What, r.Ours, r.Against, ratio, spread, r.Goal, r.Verdict)
}

type setup struct {
	Hardware string   `json:"hardware"`
	Load     float64  `json:"load_at_start"`
	Version  string   `json:"version"`
	Store    string   `json:"store"`
	Clients  int      `json:"clients"`
	Runs     int      `json:"runs"`
	Flags    []string `json:"flags"`
}

type report struct {
	Setup    setup    `json:"setup"`
	Rows     []*row   `json:"results"`
	Notes    []string `json:"notes,omitempty"`
	Failures []string `json:"failures,omitempty"`
}

// compare adds a run to the row for each of the others, or to one that says that there was none.
func (r *report) compare(target, what string, g goal, ours figure, others ...figure) {
	if len(others) == 0 {
		others = []figure{{}}
	}
	for _, other := range others {
		r.add(target, what, g, ours, other)
	}
}

// once is compare for what is not repeated in each run.
func (r *report) once(target, what string, g goal, ours, other figure) {
	r.add(target, what, g, ours, other).once = true
}

func (r *report) add(target, what string, g goal, ours, other figure) *row {
	at := slices.IndexFunc(r.Rows, func(old *row) bool {
		return old.Name == target && old.What == what && old.samples[0].Ours.Of == ours.Of && old.samples[0].Against.Of == other.Of
	})
	if at < 0 {
		number, _ := strconv.Atoi(target) // A name gives zero.
		at, r.Rows = len(r.Rows), append(r.Rows, &row{Target: number, Name: target, What: what, Goal: g})
	}
	s := sample{Ours: ours, Against: other}
	if other.Value > 0 {
		s.Ratio = ours.Value / other.Value
	}
	r.Rows[at].samples = append(r.Rows[at].samples, s)
	return r.Rows[at]
}

// limit adds a run to the row of a figure that has a fixed ceiling.
func (r *report) limit(target, what string, ours figure, ceiling float64) {
	r.add(target, what, goal{AtMost: 1}, ours, figure{Of: "limit", Value: ceiling, Unit: ours.Unit})
}

// limitOnce is limit for what is not repeated in each run.
func (r *report) limitOnce(target, what string, ours figure, ceiling float64) {
	r.once(target, what, goal{AtMost: 1}, ours, figure{Of: "limit", Value: ceiling, Unit: ours.Unit})
}

// note says below the table how a target was measured.
func (r *report) note(target, text string) { r.Notes = append(r.Notes, target+": "+text) }

// fail records an error, if there is one, and lets the run go on.
func (r *report) fail(err error) {
	if err != nil {
		log.Print("FAILED: ", err)
		r.Failures = append(r.Failures, err.Error())
	}
}

// publish writes the report, and returns an error if anything failed.
func (r *report) publish(w io.Writer, jsonFile string) error {
	order := targetNames()
	slices.SortStableFunc(r.Rows, func(a, b *row) int { return cmp.Compare(slices.Index(order, a.Name), slices.Index(order, b.Name)) })
	s := r.Setup
	fmt.Fprintf(w, "%s on %s, %d clients. %s; load %.1f at the start.\n", s.Version, s.Store, s.Clients, s.Hardware, s.Load)
	fmt.Fprintf(w, "Runs: %d. A row shows the median run, and a goal is met only if it holds in each.\n\n", s.Runs)
	fmt.Fprint(w, "| Target | What | Figure | Against | Ratio | Each run | Goal | Result |\n|---|---|---|---|---|---|---|---|\n")
	for _, row := range r.Rows {
		row.judge(s.Runs)
		fmt.Fprintln(w, row)
	}
	for _, note := range r.Notes {
		fmt.Fprintf(w, "\n%s\n", note)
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
	return setup{hardware, float64(system.Loads[0]) / (1 << unix.SI_LOAD_SHIFT), name, b.store, b.clients, b.runs, os.Args[1:]}, nil
}
