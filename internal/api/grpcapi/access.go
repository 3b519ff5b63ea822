package grpcapi

import (
	"context"
	"crypto/tls"
	"net"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

// gate stands before every method: it finds the caller and consults the access table.
type gate struct {
	authority *authority.Authority
	running   context.Context
	faults    *flow.LogQuota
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

// enter returns a context that holds the caller, and fails unless the caller may call method.
func (g gate) enter(ctx context.Context, method string) (context.Context, error) {
	conn, source := connection(ctx)
	shown, err := g.authority.Identify(ctx, conn)
	if err != nil {
		return ctx, err
	}
	caller := commit.CallerOf(shown, source)
	return context.WithValue(ctx, callerKey{}, caller), authorize(method, caller.Role())
}

func (g gate) unary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	ctx, err := g.enter(ctx, info.FullMethod)
	if err != nil {
		return nil, g.encode(ctx, info.FullMethod, err)
	}
	var reply any
	err = recovering(func() (err error) {
		reply, err = handler(ctx, request)
		return err
	})
	return reply, g.encode(ctx, info.FullMethod, err)
}

// stream ends an open stream when its certificate is revoked or expires, and when the authority stops.
func (g gate) stream(service any, s grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	ctx, err := g.enter(s.Context(), info.FullMethod)
	if err != nil {
		return g.encode(ctx, info.FullMethod, err)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(g.running, func() { cancel(errStopping) })()
	conn, _ := connection(ctx)
	go func() { cancel(recovering(func() error { return g.authority.AwaitDistrust(ctx, conn) })) }()

	err = recovering(func() error { return handler(service, scopedStream{s, ctx}) })
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return g.encode(ctx, info.FullMethod, err)
}

// recovering makes a panic fail its call. Left to gRPC, it would end the process.
func recovering(call func() error) (err error) {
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
	return rpc.EncodeError(err)
}

var (
	anyone    = []pb.Role{pb.Role_ROLE_UNSPECIFIED, pb.Role_ROLE_AGENT, pb.Role_ROLE_FRONTEND, pb.Role_ROLE_ADMIN, pb.Role_ROLE_VIEWER}
	members   = []pb.Role{pb.Role_ROLE_ADMIN, pb.Role_ROLE_VIEWER, pb.Role_ROLE_FRONTEND}
	frontends = []pb.Role{pb.Role_ROLE_FRONTEND}
	admins    = []pb.Role{pb.Role_ROLE_ADMIN}
	// What readers may call changes nothing.
	readers = []pb.Role{pb.Role_ROLE_ADMIN, pb.Role_ROLE_VIEWER}
)

// access says who may call what. A method that is not listed is refused.
var access = map[string][]pb.Role{
	healthpb.Health_Check_FullMethodName:           anyone,
	pb.IdentityService_Join_FullMethodName:         anyone,
	pb.IdentityService_GetAudiences_FullMethodName: anyone,
	pb.IdentityService_Login_FullMethodName:        anyone,

	pb.IdentityService_Renew_FullMethodName: members,

	pb.FrontendService_Snapshot_FullMethodName:        frontends,
	pb.FrontendService_Watch_FullMethodName:           frontends,
	pb.FrontendService_HandOver_FullMethodName:        frontends,
	pb.FrontendService_GetHost_FullMethodName:         frontends,
	pb.FrontendService_Submit_FullMethodName:          frontends,
	pb.FrontendService_Offer_FullMethodName:           frontends,
	pb.FrontendService_RequestKeys_FullMethodName:     frontends,
	pb.FrontendService_CertifyListener_FullMethodName: frontends,
	pb.FrontendService_CertifyCompiler_FullMethodName: frontends,
	pb.FrontendService_QueueReload_FullMethodName:     frontends,
	pb.FrontendService_RenewHost_FullMethodName:       frontends,
	pb.FrontendService_RegisterMaster_FullMethodName:  frontends,
	pb.FrontendService_EnrolMinion_FullMethodName:     frontends,
	pb.FrontendService_AnswerOCSP_FullMethodName:      frontends,
	pb.FrontendService_ReportSightings_FullMethodName: frontends,
	pb.FrontendService_CheckIn_FullMethodName:         frontends,
	pb.FrontendService_Depart_FullMethodName:          frontends,
	pb.FrontendService_Leave_FullMethodName:           frontends,

	pb.AdminService_List_FullMethodName:                readers,
	pb.AdminService_Show_FullMethodName:                readers,
	pb.AdminService_Sign_FullMethodName:                admins,
	pb.AdminService_Accept_FullMethodName:              admins,
	pb.AdminService_Reject_FullMethodName:              admins,
	pb.AdminService_Revoke_FullMethodName:              admins,
	pb.AdminService_Clean_FullMethodName:               admins,
	pb.AdminService_Await_FullMethodName:               readers,
	pb.AdminService_Status_FullMethodName:              readers,
	pb.AdminService_CreateToken_FullMethodName:         admins,
	pb.AdminService_ListTokens_FullMethodName:          admins,
	pb.AdminService_RevokeToken_FullMethodName:         admins,
	pb.AdminService_Export_FullMethodName:              admins,
	pb.AdminService_ImportMinions_FullMethodName:       admins,
	pb.AdminService_ImportMasterSigning_FullMethodName: admins,
	pb.AdminService_CountExpiries_FullMethodName:       readers,
	pb.AdminService_OrderMaster_FullMethodName:         admins,
	pb.AdminService_RotateSigning_FullMethodName:       admins,
	pb.AdminService_ListUnmoved_FullMethodName:         readers,
	pb.AdminService_ListMasters_FullMethodName:         readers,

	pb.BrowseService_FindHosts_FullMethodName:  readers,
	pb.BrowseService_GetHosts_FullMethodName:   readers,
	pb.BrowseService_FindEvents_FullMethodName: readers,

	pb.PolicyService_GetPolicy_FullMethodName: readers,
	pb.PolicyService_SetPolicy_FullMethodName: admins,
	pb.PolicyService_Explain_FullMethodName:   readers,
	pb.PolicyService_Amend_FullMethodName:     admins,

	pb.BackupService_Dump_FullMethodName:       admins,
	pb.BackupService_ListLosses_FullMethodName: readers,
	pb.BackupService_Settle_FullMethodName:     admins,

	pb.AuditService_Trail_FullMethodName:  readers,
	pb.AuditService_Verify_FullMethodName: readers,

	pb.CAService_GetChain_FullMethodName:    readers,
	pb.CAService_DescribeCA_FullMethodName:  readers,
	pb.CAService_RequestCA_FullMethodName:   admins,
	pb.CAService_ExtendCA_FullMethodName:    admins,
	pb.CAService_RotateCA_FullMethodName:    admins,
	pb.CAService_InstallCRLs_FullMethodName: admins,

	pb.CAService_ForgetAuthority_FullMethodName: admins,

	reflectionpb.ServerReflection_ServerReflectionInfo_FullMethodName: admins,
}

func authorize(method string, role pb.Role) error {
	allowed, listed := access[method]
	switch {
	case slices.Contains(allowed, role):
		return nil
	case !listed:
		return errkind.Forbidden.Errorf("nobody may call %.200q on this authority; if the client is a newer release, upgrade the authority", method)
	case role == pb.Role_ROLE_VIEWER:
		return errkind.Forbidden.Errorf("this certificate has the role viewer, which only reads hosts, findings, the policy and the audit trail; ask an admin to do this")
	case role == pb.Role_ROLE_UNSPECIFIED:
		return errkind.Unauthenticated.Errorf("%s needs the certificate of an admin or frontend; get one with a token from `fleetpki token create`", method)
	default:
		return errkind.Forbidden.Errorf("%s is for the role %s, and this certificate has the role %s", method, datadir.RoleName(allowed[0]), datadir.RoleName(role))
	}
}
