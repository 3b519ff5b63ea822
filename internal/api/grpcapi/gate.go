package grpcapi

import (
	"context"
	"crypto/tls"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/logquota"
	"github.com/fleetpki/fleetpki/internal/link/rpcstatus"
)

// gate stands before every method: it finds the caller and consults the access table.
type gate struct {
	authority *authority.Authority
	running   context.Context
	faults    *logquota.Quota
}

type callerKey struct{}

// callerOf returns the caller that the gate let through.
func callerOf(ctx context.Context) authority.Caller {
	caller, _ := ctx.Value(callerKey{}).(authority.Caller)
	return caller
}

func connection(ctx context.Context) (conn *tls.ConnectionState, source string) {
	p, ok := peer.FromContext(ctx)
	if !ok {
		return nil, ""
	}
	source, _, _ = net.SplitHostPort(p.Addr.String())
	info, _ := p.AuthInfo.(credentials.TLSInfo)
	return &info.State, source
}

func (g gate) admit(ctx context.Context, method string) (context.Context, error) {
	conn, source := connection(ctx)
	shown, err := g.authority.Identify(ctx, conn)
	if err != nil {
		return ctx, err
	}
	caller := authority.CallerOf(shown, source)
	return context.WithValue(ctx, callerKey{}, caller), authorize(method, caller.Role())
}

func (g gate) unary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	ctx, err := g.admit(ctx, info.FullMethod)
	if err != nil {
		return nil, g.encode(ctx, info.FullMethod, err)
	}
	var reply any
	err = guarded(func() (err error) {
		reply, err = handler(ctx, request)
		return err
	})
	return reply, g.encode(ctx, info.FullMethod, err)
}

// stream ends an open stream when its certificate is revoked or expires, and when the authority stops.
func (g gate) stream(service any, s grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	ctx, err := g.admit(s.Context(), info.FullMethod)
	if err != nil {
		return g.encode(ctx, info.FullMethod, err)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(g.running, func() { cancel(errStopping) })()
	conn, _ := connection(ctx)
	go func() { cancel(g.authority.AwaitDistrust(ctx, conn)) }()

	err = guarded(func() error { return handler(service, scopedStream{s, ctx}) })
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return g.encode(ctx, info.FullMethod, err)
}

// guarded makes a panic fail its call. Left to gRPC, it would end the process.
func guarded(call func() error) (err error) {
	defer errkind.Recover(&err)
	return call()
}

type scopedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s scopedStream) Context() context.Context { return s.ctx }

// encode logs a fault of ours, and shows its text to admins only.
func (g gate) encode(ctx context.Context, method string, err error) error {
	if _, isStatus := status.FromError(err); isStatus {
		return err
	}
	if errkind.Of(err) == errkind.Internal {
		g.faults.Spend(g.authority.Logger()).Error("a gRPC call failed", "method", method, "error", err)
		if callerOf(ctx).Role() != pb.Role_ROLE_ADMIN {
			err = errkind.Internal.Errorf("the authority could not do this; its log has the cause")
		}
	}
	return rpcstatus.Encode(err)
}
