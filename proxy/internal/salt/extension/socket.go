package extension

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/flow"
)

const (
	socketName = "fleetpki.sock"
	// maxLine has room for a call about 20,000 keys.
	maxLine = 16 << 20
	// silence is six of the engine's heartbeats.
	silence = 30 * time.Second
)

// keepListening also brings the socket back after the cachedir was emptied.
func (e *Extension) keepListening(ctx context.Context) {
	var calls sync.WaitGroup
	defer calls.Wait()
	path := filepath.Join(e.opts.Settings.CacheDir, socketName)
	for ctx.Err() == nil {
		port, bound, err := e.listen(ctx, path)
		if err != nil {
			err = fmt.Errorf("cannot open the socket %s for the Salt extension: %w", path, err)
		}
		e.update(func(s *status) { s.socket = err })
		e.opts.SetReady(&e.tried)
		if err != nil {
			flow.Sleep(ctx, checkEvery)
			continue
		}
		calls.Go(func() {
			for {
				if conn, err := port.Accept(); err == nil {
					calls.Go(func() { e.answer(ctx, conn) })
				} else if errors.Is(err, net.ErrClosed) || !flow.Sleep(ctx, checkEvery) {
					return
				}
			}
		})
		for flow.Sleep(ctx, checkEvery) {
			if now, err := os.Lstat(path); err != nil || !os.SameFile(now, bound) {
				break
			}
		}
		_ = port.Close()
	}
}

func (e *Extension) listen(ctx context.Context, path string) (net.Listener, fs.FileInfo, error) {
	if e.opts.Settings.CacheDir == "" {
		return nil, nil, errors.New("the master's cachedir is not known")
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, err
	}
	port, err := (&net.ListenConfig{Control: makePrivate}).Listen(ctx, "unix", path)
	if err != nil {
		return nil, nil, err
	}
	if owner := e.opts.Owner; owner != nil {
		err = os.Lchown(path, owner.UID, owner.GID)
	}
	bound, statErr := os.Lstat(path)
	if err = errors.Join(err, statErr); err != nil {
		return nil, nil, errors.Join(err, port.Close())
	}
	return port, bound, nil
}

// call is the first message of a connection.
type call struct {
	Call string `json:"call"`
	// An engine gives the digest of the files that it started from, and says which of them Salt does not use.
	Digest string `json:"digest"`
	Error  string `json:"error"`
	// A call for keys has globs, and says whether it wants the keys' texts, and is about to change them.
	Globs    []string `json:"globs"`
	Texts    bool     `json:"texts"`
	Changing bool     `json:"changing"`
	// A call for decisions has requests.
	Requests []request `json:"requests"`
}

type reply struct {
	Error    string   `json:"error,omitempty"`
	Keys     []key    `json:"keys,omitempty"`
	Refusals []string `json:"refusals,omitempty"`
}

func (e *Extension) answer(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	peer := newLines(conn)
	var (
		asked  call
		result reply
	)
	err := receive(peer, &asked)
	limited, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	switch {
	case err != nil:
		err = fmt.Errorf("cannot read the call: %w; name fewer keys at once", err)
	case asked.Call == "engine":
		e.attend(peer, asked)
		return
	case asked.Call == "keys":
		result.Keys, err = e.keys(limited, asked)
	case asked.Call == "decide":
		result.Refusals, err = e.decide(limited, asked.Requests)
	default:
		err = fmt.Errorf("this frontend does not know the call %q; %s", asked.Call, e.fixSetup())
	}
	if err != nil {
		result = reply{Error: err.Error()}
	}
	_ = send(peer, result) // The caller reports a reply that is missing.
}

// lines is a connection that carries lines of JSON.
type lines struct {
	conn    net.Conn
	scanner *bufio.Scanner
}

func newLines(conn net.Conn) *lines {
	scanner := bufio.NewScanner(conn)
	scanner.Buffer(nil, maxLine)
	return &lines{conn, scanner}
}

func receive[T any](l *lines, message *T) error {
	if err := l.conn.SetReadDeadline(time.Now().Add(silence)); err != nil {
		return err
	}
	if !l.scanner.Scan() {
		if err := l.scanner.Err(); err != nil {
			return err
		}
		return io.EOF
	}
	return json.Unmarshal(l.scanner.Bytes(), message)
}

// send is safe for concurrent use, since it makes one write.
func send[T any](l *lines, message T) error {
	if err := l.conn.SetWriteDeadline(time.Now().Add(silence)); err != nil {
		return err
	}
	return json.NewEncoder(l.conn).Encode(message)
}
