//go:build linux

package main

import (
	"context"
	"log"
	"os"
	"slices"
	"testing"
)

// testContext lets this program use the project's test fixtures. It has the methods
// that they call. A fixture that fails ends the program.
type testContext struct {
	testing.TB
	ctx      context.Context
	cleanups []func()
}

func (t *testContext) Helper()                  {}
func (t *testContext) Name() string             { return "bench" }
func (t *testContext) Context() context.Context { return t.ctx }
func (t *testContext) Cleanup(f func())         { t.cleanups = append(t.cleanups, f) }
func (t *testContext) Skip(args ...any)         { t.Fatalf("%v", args) }

func (t *testContext) Errorf(format string, args ...any) { log.Printf(format, args...) }

func (t *testContext) Fatalf(format string, args ...any) {
	t.Errorf(format, args...)
	t.FailNow()
}

func (t *testContext) FailNow() {
	t.stop()
	os.Exit(1)
}

func (t *testContext) stop() {
	cleanups := t.cleanups
	t.cleanups = nil
	for _, cleanup := range slices.Backward(cleanups) {
		cleanup()
	}
}
