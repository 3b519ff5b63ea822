package listener

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestARequestWithTooManyHeaderFieldsIsRefusedBeforeItsBody(t *testing.T) {
	server := httptest.NewServer(limitHeaders(http.NotFoundHandler()))
	defer server.Close()
	for fields, want := range map[int]string{maxHeaderFields - 2: " 404 ", maxHeaderFields + 1: " 431 "} {
		conn, err := net.Dial("tcp", server.Listener.Addr().String())
		require.NoError(t, err)
		require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
		body := "{}"
		if fields > maxHeaderFields {
			body = "{"
		}
		fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: 2\r\n%s\r\n%s", strings.Repeat("A: b\r\n", fields), body)
		reply, err := io.ReadAll(conn)
		require.NoError(t, errors.Join(err, conn.Close()))
		assert.Contains(t, string(reply), want)
	}
}
