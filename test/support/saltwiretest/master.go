// Package saltwiretest is a fake Salt master on loopback, for tests of sign-in.
// It shares no code with saltwire, so that a mistake there does not cancel out.
package saltwiretest

import (
	"context"
	"crypto"
	"crypto/rsa"
	"io"
	"net"
	"slices"
	"sync"
	"testing"

	"github.com/go-zeromq/zmq4"
	"github.com/go-zeromq/zmq4/security/null"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"
)

// State is how a master answers every valid id.
type State int

// The states. A denied key gets the same reply as a Rejected one.
const (
	Accepted State = iota
	Pending
	Rejected
	Full
)

// Config describes a master. Only Key is required.
type Config struct {
	State State
	// Key is master.pem.
	Key *rsa.PrivateKey
	// KeyText is master.pub. By default it is Key as [keystore.PublicText] writes it.
	KeyText string
	// Signature is master_pubkey_signature, from [keystore.SignMaster].
	Signature string
	// Hash is used whatever the request names, as in Salt 3006. The default is SHA-1.
	Hash crypto.Hash
	// Silent makes the master take requests and never answer.
	Silent bool
	// Edit may change a reply's load before it is signed.
	Edit func(*Load)
	// Raw is sent in place of every reply.
	Raw []byte
}

// Request is the load of a sign-in.
type Request struct {
	ID    string `msgpack:"id"`
	Pub   string `msgpack:"pub"`
	Nonce string `msgpack:"nonce"`
	Token []byte `msgpack:"token"`
}

// Master is a running fake.
type Master struct {
	// Address is HOST:PORT.
	Address string

	config   Config
	mu       sync.Mutex
	requests []Request
	open     int
}

// Start returns a master that listens until the test ends.
func Start(t testing.TB, config Config) *Master {
	t.Helper()
	require.NotNil(t, config.Key, "a master needs a key")
	m := &Master{config: config}
	m.Address = Listen(t, func(conn net.Conn) { m.serve(t, conn) })
	return m
}

// Listen runs serve for each connection to the address that it returns, until
// the test ends. Alone, it stands for a port on which something else listens.
func Listen(t testing.TB, serve func(net.Conn)) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var running sync.WaitGroup
	t.Cleanup(func() {
		listener.Close()
		running.Wait()
	})
	ctx := t.Context()
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(ctx, func() { conn.Close() })()
				serve(conn)
			})
		}
	})
	return listener.Addr().String()
}

// Requests returns the requests so far, in order.
func (m *Master) Requests() []Request {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.requests)
}

// Open returns how many clients sent a request and have not hung up.
func (m *Master) Open() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.open
}

func (m *Master) serve(t testing.TB, conn net.Conn) {
	peer, err := zmq4.Open(conn, null.Security(), zmq4.Router, nil, true, nil)
	if err != nil {
		return
	}
	message, err := peer.RecvMsg()
	if err != nil || !assert.Len(t, message.Frames, 2) {
		return
	}
	var request struct {
		Load Request `msgpack:"load"`
	}
	if err := msgpack.Unmarshal(message.Frames[1], &request); err != nil {
		t.Errorf("decode a sign-in: %v", err)
		return
	}
	m.mu.Lock()
	m.requests = append(m.requests, request.Load)
	m.open++
	m.mu.Unlock()

	// A client may hang up at any point, so errors on the connection are not faults.
	if !m.config.Silent {
		if reply, err := m.config.reply(request.Load); assert.NoError(t, err) {
			_ = peer.SendMsg(zmq4.NewMsgFrom(nil, reply))
		}
	}
	_, _ = io.Copy(io.Discard, conn)
	m.mu.Lock()
	m.open--
	m.mu.Unlock()
}
