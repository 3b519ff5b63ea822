package upstream

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	// HookTag begins the tag of every hook event.
	HookTag      = "salt/netapi/hook"
	senderHeader = "X-Fleetpki-Sender"
	maxHookPath  = 255
)

// A segment may not begin with two characters of punctuation: besides "..", that rules out "__class__"
// and its spellings, which CherryPy would look up on its handler.
var hookSegment = regexp.MustCompile(`^[._-]?[A-Za-z0-9][A-Za-z0-9._~@:+=,-]*$`)

// connectionHeaders describe the sender's connection or ours, and not the hook.
var connectionHeaders = []string{
	"Accept-Encoding", "Connection", "Content-Encoding", "Content-Length", "Expect", "Host", "Keep-Alive",
	"Origin", "Proxy-Connection", "Remote-Addr", "Te", "Trailer", "Transfer-Encoding", "Upgrade",
}

// HookPath returns what follows /hook as "" or "/a/b", unless it could lead anywhere else.
func HookPath(path string) (string, error) {
	path = strings.Trim(path, "/")
	if path == "" {
		return "", nil
	}
	for segment := range strings.SplitSeq(path, "/") {
		if len(path) > maxHookPath || !hookSegment.MatchString(segment) {
			return "", errkind.Invalid.Errorf("%.80q is not a hook's path; use words of letters, digits, '.', '_' and '-' joined by '/', %d bytes at most", path, maxHookPath)
		}
	}
	return "/" + path, nil
}

// Hook fires a hook on one server's bus, so that its reaction runs once. The header must hold no credentials.
func (c *Client) Hook(ctx context.Context, path string, header http.Header, body []byte) error {
	path, err := HookPath(path)
	if err != nil {
		return err
	}
	passed := http.Header{senderHeader: {c.senderID}}
	for name, values := range header {
		// WSGI reads "_" as "-", which would let a sender overwrite our headers.
		if name = http.CanonicalHeaderKey(name); name != senderHeader && !strings.Contains(name, "_") {
			passed[name] = values
		}
	}
	for _, name := range connectionHeaders {
		passed.Del(name)
	}
	return c.onFirst(ctx, func(s *server) error {
		reply, err := s.fetch(ctx, request{method: http.MethodPost, path: "/hook" + path, header: passed, body: body}, replyTimeout)
		if err == nil && reply["success"] != true {
			return notSentError{fmt.Errorf("the salt-api at %s could not put the hook on its bus; check that its salt-master is running", s.url)}
		}
		return err
	})
}

// isEcho reports whether an event is a hook that this client sent.
func (c *Client) isEcho(e event) bool {
	headers, _ := e.data["headers"].(map[string]lowstate.Value)
	return strings.HasPrefix(e.tag, HookTag) && headers[senderHeader] == c.senderID
}
