// Summary runs `go test` with its own arguments. It prints a line for each package, the output of
// what failed, and then which tests were skipped and why, which `go test` says only among all else.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
)

// event is a line of `go test -json`.
type event struct{ Action, Package, Test, Output string }

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "go test:", err)
		os.Exit(1)
	}
}

func run() error {
	cmd := exec.CommandContext(context.Background(), "go", append([]string{"test", "-json"}, os.Args[1:]...)...) //nolint:gosec // They are the Makefile's.
	cmd.Stderr = os.Stderr
	events, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	if err := summarize(events, os.Stdout); err != nil {
		return errors.Join(err, cmd.Process.Kill())
	}
	return cmd.Wait()
}

// logged is a line that a test logged, or the line by which a script skips. The last before a skip is its reason.
var logged = regexp.MustCompile(`^\s+\S+\.go:\d+: (.*)|> .*skip '(.*)'`)

func summarize(events io.Reader, w io.Writer) error {
	// running has the output so far by package and test, and skipped has tests by their reason.
	running, skipped := map[string]map[string][]string{}, map[string][]string{}
	for decoder := json.NewDecoder(events); decoder.More(); {
		var e event
		if err := decoder.Decode(&e); err != nil {
			return err
		}
		if running[e.Package] == nil {
			running[e.Package] = map[string][]string{}
		}
		tests := running[e.Package]
		switch output := tests[e.Test]; {
		case e.Action == "build-output":
			fmt.Fprint(w, e.Output)
		case e.Action == "output":
			tests[e.Test] = append(output, e.Output)
		case e.Action == "fail" && e.Test == "":
			// A panic or a timeout ends a package while tests are running.
			for _, test := range slices.Backward(slices.Sorted(maps.Keys(tests))) {
				fmt.Fprint(w, strings.Join(tests[test], ""))
			}
		case e.Action == "fail":
			fmt.Fprint(w, strings.Join(output, ""))
		case e.Action == "pass" && e.Test == "" && len(output) > 0:
			fmt.Fprint(w, output[len(output)-1])
		case e.Action == "skip" && e.Test != "":
			skipped[reasonIn(output)] = append(skipped[reasonIn(output)], e.Test)
		}
		if slices.Contains([]string{"pass", "fail", "skip"}, e.Action) {
			delete(tests, e.Test)
		}
	}
	if len(skipped) == 0 {
		fmt.Fprintln(w, "\nNo test was skipped.")
	}
	for _, reason := range slices.Sorted(maps.Keys(skipped)) {
		fmt.Fprintf(w, "\nSkipped (%s):\n  %s\n", reason, strings.Join(slices.Sorted(slices.Values(skipped[reason])), "\n  "))
	}
	return nil
}

func reasonIn(output []string) string {
	for _, line := range slices.Backward(output) {
		if found := logged.FindStringSubmatch(line); found != nil {
			return found[1] + found[2]
		}
	}
	return "no reason given"
}
