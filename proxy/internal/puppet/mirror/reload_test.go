//go:build unix

package mirror

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAFailureQuotesTheCommandBriefly(t *testing.T) {
	err := runCommand(t.Context(), "echo no such unit >&2; printf '%09999d' 0; exit 5", reloadTimeout)
	assert.Regexp(t, `^exit status 5: no such unit 0{1,300}$`, err)
}
