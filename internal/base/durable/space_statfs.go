//go:build linux || darwin

package durable

import (
	"os"
	"syscall"
)

// FreeSpace returns how many bytes of new files this user can write to the disk of dir.
func FreeSpace(dir string) int64 {
	var disk syscall.Statfs_t
	if syscall.Statfs(dir, &disk) != nil || disk.Blocks == 0 {
		return UnknownSpace
	}
	if disk.Files > 0 && disk.Ffree == 0 {
		return 0
	}
	blocks := disk.Bavail
	if os.Geteuid() == 0 {
		blocks = disk.Bfree
	}
	return int64(min(blocks*uint64(disk.Bsize), UnknownSpace)) //nolint:gosec // A block size is positive, and min bounds the product.
}
