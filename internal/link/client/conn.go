package client

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

const defaultPort = "8141"

// ErrImpostor means that a server answered, and could not prove that it is the authority.
var ErrImpostor = errors.New("not the authority")

// conn is a lazy connection to the first authority that answers. Its errors
// have kinds and read as plain sentences.
type conn struct {
	failover
	// replaced is set once a renewal has made another connection.
	replaced atomic.Bool
}

func dial(addresses []string, verify func(presented []*x509.Certificate) error, cert *tls.Certificate) (*conn, error) {
	c := &conn{}
	for _, address := range addresses {
		authority, err := newEndpoint(address, verify, cert)
		if err != nil {
			return nil, errors.Join(err, c.Close())
		}
		c.authorities = append(c.authorities, authority)
	}
	return c, nil
}

func (c *conn) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	return c.explain(c.invoke(ctx, method, func(authority *endpoint) error {
		return authority.Invoke(ctx, method, request, reply, opts...)
	}))
}

func (c *conn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	s := stream{conn: c}
	if err := c.invoke(ctx, method, func(authority *endpoint) (err error) {
		s.authority = slices.Index(c.authorities, authority)
		s.ClientStream, err = authority.NewStream(ctx, desc, method, opts...)
		return err
	}); err != nil {
		return nil, c.explain(err)
	}
	return s, nil
}

type stream struct {
	grpc.ClientStream
	conn      *conn
	authority int
}

func (s stream) SendMsg(m any) error { return s.conn.explain(s.ClientStream.SendMsg(m)) }

func (s stream) RecvMsg(m any) error {
	err := s.ClientStream.RecvMsg(m)
	s.conn.note(s.authority, err)
	return s.conn.explain(err)
}

// transportFailure finds the cause inside gRPC's own wording of a failed connection.
var transportFailure = regexp.MustCompile(`(?:connection error: desc = "(?:transport: )?(?:Error while dialing: )?|error reading (?:from server|server preface): |^write tcp \S+ )([^"]*)`)

func (c *conn) explain(err error) error {
	err = rpc.DecodeError(err)
	if c.replaced.Load() && errkind.Of(err) == errkind.Unauthenticated {
		// The old certificate's issuer may be retired, which says nothing of the new one.
		return errkind.Unavailable.Errorf("the certificate was renewed during the call; try again")
	}
	if err == nil || errkind.Of(err) != errkind.Unavailable {
		return err
	}
	cause := transportFailure.FindStringSubmatch(err.Error())
	if cause == nil {
		return err
	}
	return c.whyUnconnected(cause[1])
}

// whyUnconnected gives the cause for each address. The failure counts as a refusal
// only if all refuse, since one that is down may yet take this client.
func (c *conn) whyUnconnected(lastCause string) error {
	var failures []error
	for _, authority := range c.authorities {
		if failure := authority.failure.Load(); failure != nil {
			failures = append(failures, *failure)
		} else {
			failures = append(failures, unreachable(authority.address, lastCause))
		}
	}
	// A refusal comes last, so that its fix is the one that is shown.
	if i := slices.IndexFunc(failures, func(err error) bool { return errors.Is(err, ErrRefusedByDate) }); i >= 0 {
		failures[i], failures[len(failures)-1] = failures[len(failures)-1], failures[i]
	}
	slices.SortStableFunc(failures, func(a, b error) int { return cmp.Compare(errkind.Of(b), errkind.Of(a)) })
	kind, whole := errkind.Of(failures[0]), failures[len(failures)-1]
	for _, failure := range slices.Backward(failures[:len(failures)-1]) {
		cause, _ := errkind.CauseAndFix(failure)
		if errors.Is(failure, ErrImpostor) {
			whole = fmt.Errorf("%w; %w", failure, whole)
		} else {
			whole = fmt.Errorf("%s; %w", cause, whole)
		}
	}
	return kind.Wrap(whole)
}

// parseAddresses reads HOST:PORT lists, as flags or files give them. The port may be left out.
func parseAddresses(lists []string) ([]string, error) {
	var addresses []string
	for _, address := range strings.FieldsFunc(strings.Join(lists, ","), func(r rune) bool { return r == ',' || r == ' ' }) {
		host, port, ok := netaddr.Split(address, defaultPort)
		if !ok || host == "" || strings.Contains(address, "/") {
			return nil, fmt.Errorf("%q is not an authority's address; write HOST:PORT, such as pki.example.com:%s", address, defaultPort)
		}
		addresses = append(addresses, net.JoinHostPort(host, port))
	}
	if len(addresses) == 0 {
		return nil, errors.New("no authority was named; pass --authority HOST:PORT")
	}
	return addresses, nil
}

// probeTimeout is how long a silent authority keeps a caller from the next.
const probeTimeout = 3 * time.Second

// failover stays with one authority until that is unavailable. A connection that
// stands is not enough to go by, since an authority can lose its database or its keys.
type failover struct {
	authorities []*endpoint

	mu      sync.Mutex
	current int
	proven  bool
}

// choose returns the authority in use, or else the next that is ready. If none is,
// one that answers is still of use: it can read, and its status says what is wrong.
func (f *failover) choose(ctx context.Context) int {
	f.mu.Lock()
	first, proven := f.current, f.proven
	f.mu.Unlock()
	if proven || len(f.authorities) == 1 {
		return first
	}
	answering := -1
	for step := range f.authorities {
		i := (first + step) % len(f.authorities)
		probe, cancel := context.WithTimeout(ctx, probeTimeout)
		health, err := healthpb.NewHealthClient(f.authorities[i]).Check(probe, &healthpb.HealthCheckRequest{})
		cancel()
		switch {
		case ctx.Err() != nil:
			f.note(i, err)
			return first
		case f.note(i, err):
		case health.GetStatus() != healthpb.HealthCheckResponse_NOT_SERVING:
			return f.keep(i)
		case answering < 0:
			answering = i
		}
	}
	if answering >= 0 {
		return f.keep(answering)
	}
	return first
}

func (f *failover) keep(authority int) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.current, f.proven = authority, true
	return authority
}

// note reports whether err means that an authority is unavailable, and then moves on from it.
func (f *failover) note(authority int, err error) bool {
	if code := status.Code(err); code != codes.Unavailable && code != codes.DeadlineExceeded {
		return false
	}
	f.authorities[authority].redial()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.current == authority {
		f.current, f.proven = (authority+1)%len(f.authorities), false
	}
	return true
}

// invoke repeats a call at another authority, as its caller would: a state that already holds is a success.
func (f *failover) invoke(ctx context.Context, method string, call func(*endpoint) error) error {
	chosen := f.choose(ctx)
	for left := len(f.authorities) - 1; ; left-- {
		err := call(f.authorities[chosen])
		if !f.note(chosen, err) || left == 0 || freesNames(method) || ctx.Err() != nil {
			return err
		}
		failed := chosen
		if chosen = f.choose(ctx); chosen == failed {
			return err
		}
	}
}

// freesNames reports a call that is not safe to repeat. If the first was stored, the
// second finds no such name and fails, or hits a host that has since taken it.
func freesNames(method string) bool {
	return method == pb.AdminService_Clean_FullMethodName || method == pb.AdminService_Reject_FullMethodName
}

// Close ends the connections.
func (f *failover) Close() (err error) {
	for _, authority := range f.authorities {
		err = errors.Join(err, authority.Close())
	}
	return err
}
