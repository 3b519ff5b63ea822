//go:build faults && linux

package faults

import (
	"context"
	"io"
	"net"
	"testing"
)

// relay is a network between two servers that a test can cut.
type relay struct {
	t               *testing.T
	address, target string
	// cut closes every connection, and refuses new ones until mend.
	cut func()
}

func startRelay(t *testing.T, target string) *relay {
	t.Helper()
	r := &relay{t: t, address: freeAddress(t), target: target}
	r.mend()
	t.Cleanup(func() { r.cut() })
	return r
}

func (r *relay) mend() {
	r.t.Helper()
	// A program that another test is just starting holds a copy of each socket, so a closed port may be taken a moment longer.
	var listener net.Listener
	eventually(r.t, func() (err error) {
		listener, err = net.Listen("tcp", r.address)
		return err
	})
	ctx, cancel := context.WithCancel(r.t.Context())
	r.cut = func() {
		cancel()
		_ = listener.Close()
	}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go r.carry(ctx, conn)
		}
	}()
}

func (r *relay) carry(ctx context.Context, near net.Conn) {
	defer near.Close()
	far, err := net.Dial("tcp", r.target)
	if err != nil {
		return
	}
	defer far.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	pour := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		cancel()
	}
	go pour(near, far)
	go pour(far, near)
	<-ctx.Done()
}
