// Package version says which build is running.
package version

import "runtime/debug"

// release is for packagers, whose source tree has no Git history to derive a
// version from:
//
//	go build -ldflags '-X github.com/fleetpki/fleetpki/internal/version.release=v1.2.3'
var release string

// String returns the release set at link time, or else the version that the Go
// toolchain recorded. A build that has neither is "devel".
func String() string {
	if release != "" {
		return release
	}
	info, ok := debug.ReadBuildInfo()
	if !ok {
		return "devel"
	}
	return describe(info)
}

func describe(info *debug.BuildInfo) string {
	if v := info.Main.Version; v != "" && v != "(devel)" {
		return v
	}
	var commit, dirty string
	for _, setting := range info.Settings {
		switch {
		case setting.Key == "vcs.revision":
			commit = "-" + setting.Value[:min(12, len(setting.Value))]
		case setting.Key == "vcs.modified" && setting.Value == "true":
			dirty = "+dirty"
		}
	}
	return "devel" + commit + dirty
}
