package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const sample = `package sample

import ("os"; "testing")

func TestPasses(t *testing.T) { t.Log("chatter") }
func TestSkips(t *testing.T)  { t.Log("chatter"); t.Skip("no database") }
func TestFails(t *testing.T)  { t.Error("wrong answer") }
func TestDies(t *testing.T)   { println("last words"); os.Exit(3) }
`

func TestFailuresAndSkipsAreShownAndNothingElse(t *testing.T) {
	file := filepath.Join(t.TempDir(), "sample_test.go")
	require.NoError(t, os.WriteFile(file, []byte(sample), 0o600))
	events, err := exec.CommandContext(t.Context(), "go", "test", "-json", "-vet=off", file).Output()
	require.Error(t, err)

	var shown strings.Builder
	require.NoError(t, summarize(strings.NewReader(string(events)), &shown))
	for _, text := range []string{"wrong answer", "last words", "Skipped (no database):\n  TestSkips\n"} {
		assert.Contains(t, shown.String(), text)
	}
	assert.NotContains(t, shown.String(), "chatter")
}
