package proxy

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/proxy/internal/retry"
)

// answerLocally tells whoever connects to the socket in the frontend's directory
// how the frontend is, and hangs up. That is how `status` and `doctor` work there
// without the authority. Only the frontend's user can enter that directory.
func answerLocally(ctx context.Context, config Config, h *health) {
	path := datadir.Dir(config.Dir).StatusSocket()
	// This process holds the directory's lock, so a socket there is a dead one's.
	err := os.Remove(path)
	var port net.Listener
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		port, err = (&net.ListenConfig{}).Listen(ctx, "unix", path)
	}
	for durable.IsFull(err) && retry.Sleep(ctx, time.Second) {
		port, err = (&net.ListenConfig{}).Listen(ctx, "unix", path)
	}
	if err != nil {
		config.Logger.Warn("`fleetpki status` will not work with this frontend's --dir", "cause", err, "fix", "give it a directory on a local disk, with a path of under 90 characters")
		return
	}
	defer port.Close()
	defer context.AfterFunc(ctx, func() { _ = port.Close() })()
	for ctx.Err() == nil {
		conn, err := port.Accept()
		if err != nil {
			retry.Sleep(ctx, time.Second)
			continue
		}
		// A reply that is cut short is the asker's to report.
		reply, _ := proto.Marshal(h.Own())
		_ = conn.SetDeadline(time.Now().Add(time.Second))
		_, _ = conn.Write(reply)
		_ = conn.Close()
	}
}
