//go:build !windows

package mirror

import "syscall"

const errRefused = syscall.ECONNREFUSED
