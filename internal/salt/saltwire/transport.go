package saltwire

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"net"

	"github.com/go-zeromq/zmq4"
	"github.com/go-zeromq/zmq4/security/null"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	// maxReceived bounds all frames of a connection. With the largest keys a reply has 15 KiB.
	maxReceived = 64 << 10

	greetingSize  = 64
	longFrameFlag = 0x02
)

// exchange sends one request and returns the reply. It runs zmq4 over a
// connection of its own, since zmq4's sockets redial and ignore deadlines.
func exchange(ctx context.Context, master Master, request []byte) ([]byte, error) {
	limited, cancel := context.WithTimeout(ctx, master.Timeout)
	defer cancel()
	failed := func(kind, cause error, fix string) error {
		switch {
		case errors.Is(ctx.Err(), context.Canceled):
			return ctx.Err()
		case errors.Is(cause, errTooLarge):
			return errkind.WithFix("check that it is a Salt master", "%w: %s announced over %d bytes", errTooLarge, master.Address, maxReceived)
		case limited.Err() != nil:
			cause = limited.Err()
		}
		return errkind.WithFix(fix, "%w at %s: %w", kind, master.Address, cause)
	}

	conn, err := new(net.Dialer).DialContext(limited, "tcp", master.Address)
	if err != nil {
		return nil, failed(ErrUnreachable, err, "check the address, the firewall, and that salt-master runs")
	}
	defer conn.Close()
	defer context.AfterFunc(limited, func() { conn.Close() })()

	peer, err := handshake(conn)
	if err != nil {
		return nil, failed(errHandshake, err, "check that this is ret_port, and that the master's transport is zeromq")
	}
	// A REQ socket puts an empty frame before the body, and gets one back.
	var answer zmq4.Msg
	if err = peer.SendMsg(zmq4.NewMsgFrom(nil, request)); err == nil {
		answer, err = peer.RecvMsg()
	}
	for err == nil && answer.Type == zmq4.CmdMsg { // A heartbeat.
		answer, err = peer.RecvMsg()
	}
	if err != nil {
		return nil, failed(ErrNoReply, err, "it is overloaded or a worker is stuck: read its log, then restart it")
	}
	if len(answer.Frames) != 2 || len(answer.Frames[0]) != 0 {
		return nil, malformed("it is not one frame")
	}
	return answer.Frames[1], nil
}

func handshake(conn net.Conn) (peer *zmq4.Conn, err error) {
	// zmq4 panics on truncated metadata and on socket types that it does not know.
	defer func() {
		if recover() != nil {
			err = errors.New("the peer's metadata is malformed")
		}
	}()
	bounded := &boundedConn{Conn: conn, in: bufio.NewReader(conn), checked: greetingSize, allowance: maxReceived}
	return zmq4.Open(bounded, null.Security(), zmq4.Req, nil, false, nil)
}

// boundedConn looks at each frame's header before zmq4 does, which would
// allocate whatever size it announces.
type boundedConn struct {
	net.Conn
	in *bufio.Reader
	// checked bytes may be read before the next header.
	checked   uint64
	allowance uint64
}

func (c *boundedConn) Read(p []byte) (int, error) {
	if c.checked == 0 {
		if err := c.checkFrame(); err != nil {
			return 0, err
		}
	}
	n, err := c.in.Read(p[:min(uint64(len(p)), c.checked)])
	c.checked -= uint64(n) //nolint:gosec // A count of bytes is not negative.
	return n, err
}

func (c *boundedConn) checkFrame() error {
	header, err := c.in.Peek(2)
	if err != nil {
		return err
	}
	size := uint64(header[1])
	if header[0]&longFrameFlag != 0 {
		if header, err = c.in.Peek(9); err != nil {
			return err
		}
		size = binary.BigEndian.Uint64(header[1:])
	}
	// The first test keeps the sum from overflowing.
	total := size + uint64(len(header))
	if size > c.allowance || total > c.allowance {
		return errTooLarge
	}
	c.checked, c.allowance = total, c.allowance-total
	return nil
}
