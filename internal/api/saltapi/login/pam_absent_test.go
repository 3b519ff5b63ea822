//go:build !pam || !cgo || !unix

package login

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPAMNeedsItsTag(t *testing.T) {
	require.ErrorContains(t, newFixture(t).open("pam", ""), "-tags pam")
}
