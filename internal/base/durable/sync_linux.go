package durable

import (
	"os"
	"syscall"
)

// syncData leaves out the file's times, for which the journal would have to be written.
func syncData(file *os.File) error { return syscall.Fdatasync(int(file.Fd())) }
