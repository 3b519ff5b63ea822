package version

import (
	"runtime/debug"
	"strings"
)

// release is for packagers, whose source tree has no Git history to derive a
// version from:
//
//	go build -ldflags '-X github.com/fleetpki/fleetpki/internal/base/version.release=v1.2.3'
var release string

// String returns the release set at link time, or else the version that the Go
// toolchain recorded. A build that has neither is "devel". Whichever it is ends
// in "+dirty" if the checkout held changes that were not committed.
func String() string {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		info = &debug.BuildInfo{}
	}
	return describe(release, info)
}

func describe(release string, info *debug.BuildInfo) string {
	var commit, dirty string
	for _, setting := range info.Settings {
		switch {
		case setting.Key == "vcs.revision":
			commit = "-" + setting.Value[:min(12, len(setting.Value))]
		case setting.Key == "vcs.modified" && setting.Value == "true":
			dirty = "+dirty"
		}
	}
	switch recorded := info.Main.Version; {
	case release != "":
		return strings.TrimSuffix(release, dirty) + dirty
	case recorded != "" && recorded != "(devel)":
		return recorded
	default:
		return "devel" + commit + dirty
	}
}
