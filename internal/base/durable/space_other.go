//go:build !linux && !darwin

package durable

// FreeSpace is not known on this system, so a full disk shows only when a write fails.
func FreeSpace(string) int64 { return UnknownSpace }
