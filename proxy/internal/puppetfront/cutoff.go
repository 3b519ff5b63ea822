package puppetfront

import (
	"context"
	"crypto/tls"
	"maps"
	"net"
	"net/http"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
)

// Track is the server's ConnState hook. A connection is listed before its first
// request is identified, so a revocation is seen by that check or by the next sweep.
func (f *Front) Track(conn net.Conn, phase http.ConnState) {
	secured, ok := conn.(*tls.Conn)
	if !ok {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case phase == http.StateClosed || phase == http.StateHijacked:
		delete(f.conns, secured)
	case phase == http.StateActive && f.conns[secured] == nil:
		if session := secured.ConnectionState(); len(session.PeerCertificates) > 0 {
			f.conns[secured] = &session
		}
	}
}

// Observe notes whether an update may have ended someone's standing.
func (f *Front) Observe(update replica.Update) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if update.Revision < f.seen {
		f.enforced.Store(0) // After a restore, the new log may end before the old one did.
	}
	f.seen = update.Revision
	f.sweepDue = f.sweepDue || update.Reset || slices.ContainsFunc(update.Changes, withdrawsTrust)
	flow.Wake(f.updates)
}

func withdrawsTrust(change *pb.Change) bool {
	return slices.ContainsFunc(change.GetRecords(), func(record *pb.Record) bool {
		return record.GetChain() != nil || record.GetIssuance().GetRevocation() != nil
	})
}

// sweep ends every connection whose certificate no longer holds, busy or idle.
func (f *Front) sweep(ctx context.Context) {
	var conns map[*tls.Conn]*tls.ConnectionState
	f.mu.Lock()
	revision := f.seen
	if f.sweepDue {
		conns, f.sweepDue = maps.Clone(f.conns), false
	}
	f.mu.Unlock()

	for conn, session := range conns {
		_, err := f.opts.Identify(ctx, session)
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			cut(conn.NetConn())
			f.opts.Logger.Info("closed a connection", "client", conn.RemoteAddr().String(), "cause", err)
		}
	}
	f.enforced.Store(revision)
	f.opts.OnChange()
}

// cut works below TLS, whose farewell could block, and drops what the kernel has yet to send.
func cut(conn net.Conn) {
	if tcp, ok := conn.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}
