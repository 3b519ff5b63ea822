package version

import (
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestDescribe(t *testing.T) {
	edited := []debug.BuildSetting{{Key: "vcs.revision", Value: "0123456789abcdef"}, {Key: "vcs.modified", Value: "true"}}
	tests := []struct {
		name string
		info debug.BuildInfo
		want string
	}{
		{"go install of a tag", debug.BuildInfo{Main: debug.Module{Version: "v1.2.3"}}, "v1.2.3"},
		{"edited checkout", debug.BuildInfo{Main: debug.Module{Version: "(devel)"}, Settings: edited}, "devel-0123456789ab+dirty"},
		{"unpacked archive", debug.BuildInfo{}, "devel"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) { assert.Equal(t, tt.want, describe("", &tt.info)) })
	}
}

func TestReleaseWins(t *testing.T) {
	release = "v9.9.9"
	t.Cleanup(func() { release = "" })
	assert.Equal(t, "v9.9.9", String())
}

func TestAReleaseDoesNotHideEdits(t *testing.T) {
	edited := &debug.BuildInfo{Settings: []debug.BuildSetting{{Key: "vcs.modified", Value: "true"}}}
	assert.Equal(t, "v1.2.3+dirty", describe("v1.2.3", edited))
	assert.Equal(t, "v1.2.3+dirty", describe("v1.2.3+dirty", edited))
}
