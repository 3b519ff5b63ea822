//go:build interop && linux

package interop

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// podAddress stands for a pod's own address. A server that listens only at 127.0.0.1 is not reached there.
const podAddress = "127.0.0.2"

// network is a network namespace that has only loopback. Nothing joins two of them but relay.
type network struct {
	file *os.File
	// relayed has the addresses at which relay listens.
	relayed map[string]bool
}

func currentNetwork() (*network, error) {
	file, err := os.Open("/proc/thread-self/ns/net")
	return &network{file, map[string]bool{}}, err
}

// newNetwork makes a namespace, and leaves the caller in this one.
func (n *network) newNetwork(t *testing.T) (made *network) {
	t.Helper()
	require.NoError(t, n.enter(func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
			made, err = currentNetwork()
		}
		return errors.Join(err, raiseLoopback())
	}))
	t.Cleanup(func() { _ = made.file.Close() })
	return made
}

func (n *network) path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.file.Fd()) }

// enter calls use inside the namespace. The sockets that it makes stay there.
func (n *network) enter(use func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := currentNetwork()
	if err != nil {
		return err
	}
	defer home.file.Close()
	if err := unix.Setns(int(n.file.Fd()), unix.CLONE_NEWNET); err != nil {
		return err
	}
	return errors.Join(use(), unix.Setns(int(home.file.Fd()), unix.CLONE_NEWNET))
}

func (n *network) dial(address string) (conn net.Conn, err error) {
	err = n.enter(func() (err error) {
		conn, err = net.Dial("tcp", address)
		return err
	})
	return conn, err
}

// answers reports whether a GET at the pod's address gets 200.
func (n *network) answers(t *testing.T, scheme string, port int, path string) bool {
	t.Helper()
	client := http.Client{Timeout: patience, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(_ context.Context, _, address string) (net.Conn, error) { return n.dial(address) },
		TLSClientConfig:   &tls.Config{InsecureSkipVerify: true}, // A kubelet verifies nothing either.
	}}
	response, err := client.Get(fmt.Sprintf("%s://%s:%d%s", scheme, podAddress, port, path))
	return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
}

// relay passes each connection to an address on to one from dial, unless it does so already.
func (n *network) relay(t *testing.T, address string, dial func() (net.Conn, error)) {
	t.Helper()
	if n.relayed[address] {
		return
	}
	n.relayed[address] = true
	var listener net.Listener
	require.NoError(t, n.enter(func() (err error) {
		listener, err = net.Listen("tcp", address)
		return err
	}))
	relay(t, listener, dial)
}

func relay(t *testing.T, listener net.Listener, dial func() (net.Conn, error)) {
	t.Helper()
	t.Cleanup(func() { _ = listener.Close() })
	pass := func(to, from net.Conn) {
		defer to.Close()
		_, _ = io.Copy(to, from)
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			server, err := dial()
			if err != nil {
				_ = client.Close()
				continue
			}
			go pass(server, client)
			go pass(client, server)
		}
	}()
}
