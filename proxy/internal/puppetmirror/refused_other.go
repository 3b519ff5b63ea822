//go:build !windows

package puppetmirror

import "syscall"

const errRefused = syscall.ECONNREFUSED
