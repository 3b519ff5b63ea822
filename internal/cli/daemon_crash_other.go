//go:build !linux

package cli

// abortOnCrash has nothing to do where there is no systemd.
func abortOnCrash() error { return nil }
