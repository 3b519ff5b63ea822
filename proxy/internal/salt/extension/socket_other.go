//go:build !linux

package extension

import (
	"syscall"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

func makePrivate(_, _ string, _ syscall.RawConn) error {
	return errkind.WithFix("remove the extension's file from master.d, and restart salt-master", "the extension works only on Linux")
}
