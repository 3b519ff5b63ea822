package extension

import "syscall"

// makePrivate comes before bind, which on Linux gives the file the socket's mode. A chmod
// afterwards would leave it open for a moment, and follow a link that was put in its place.
func makePrivate(_, _ string, socket syscall.RawConn) (failure error) {
	if err := socket.Control(func(fd uintptr) { failure = syscall.Fchmod(int(fd), 0o600) }); err != nil {
		return err
	}
	return failure
}
