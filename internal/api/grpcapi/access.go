package grpcapi

import (
	"slices"

	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

var (
	anyone    = []pb.Role{pb.Role_ROLE_UNSPECIFIED, pb.Role_ROLE_AGENT, pb.Role_ROLE_FRONTEND, pb.Role_ROLE_ADMIN}
	members   = []pb.Role{pb.Role_ROLE_ADMIN, pb.Role_ROLE_FRONTEND}
	frontends = []pb.Role{pb.Role_ROLE_FRONTEND}
	admins    = []pb.Role{pb.Role_ROLE_ADMIN}
)

// access says who may call what. A method that is not listed is refused.
var access = map[string][]pb.Role{
	healthpb.Health_Check_FullMethodName:   anyone,
	pb.IdentityService_Join_FullMethodName: anyone,

	pb.IdentityService_Renew_FullMethodName: members,

	pb.FrontendService_Snapshot_FullMethodName:        frontends,
	pb.FrontendService_Watch_FullMethodName:           frontends,
	pb.FrontendService_HandOver_FullMethodName:        frontends,
	pb.FrontendService_GetHost_FullMethodName:         frontends,
	pb.FrontendService_Submit_FullMethodName:          frontends,
	pb.FrontendService_Offer_FullMethodName:           frontends,
	pb.FrontendService_CertifyListener_FullMethodName: frontends,
	pb.FrontendService_CertifyCompiler_FullMethodName: frontends,
	pb.FrontendService_QueueReload_FullMethodName:     frontends,
	pb.FrontendService_RenewHost_FullMethodName:       frontends,
	pb.FrontendService_RegisterMaster_FullMethodName:  frontends,
	pb.FrontendService_EnrolMinion_FullMethodName:     frontends,
	pb.FrontendService_AnswerOCSP_FullMethodName:      frontends,

	pb.AdminService_List_FullMethodName:                admins,
	pb.AdminService_Show_FullMethodName:                admins,
	pb.AdminService_Sign_FullMethodName:                admins,
	pb.AdminService_Accept_FullMethodName:              admins,
	pb.AdminService_Reject_FullMethodName:              admins,
	pb.AdminService_Revoke_FullMethodName:              admins,
	pb.AdminService_Clean_FullMethodName:               admins,
	pb.AdminService_Await_FullMethodName:               admins,
	pb.AdminService_Status_FullMethodName:              admins,
	pb.AdminService_CreateToken_FullMethodName:         admins,
	pb.AdminService_ListTokens_FullMethodName:          admins,
	pb.AdminService_RevokeToken_FullMethodName:         admins,
	pb.AdminService_Export_FullMethodName:              admins,
	pb.AdminService_ImportMinions_FullMethodName:       admins,
	pb.AdminService_ImportMasterSigning_FullMethodName: admins,
	pb.AdminService_CountExpiries_FullMethodName:       admins,
	pb.AdminService_ListMasters_FullMethodName:         admins,

	pb.BackupService_Dump_FullMethodName:       admins,
	pb.BackupService_ListLosses_FullMethodName: admins,
	pb.BackupService_Settle_FullMethodName:     admins,

	pb.AuditService_Trail_FullMethodName:  admins,
	pb.AuditService_Verify_FullMethodName: admins,

	pb.CAService_GetChain_FullMethodName:    admins,
	pb.CAService_DescribeCA_FullMethodName:  admins,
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
	case role == pb.Role_ROLE_UNSPECIFIED:
		return errkind.Unauthenticated.Errorf("%s needs the certificate of an admin or frontend; get one with a token from `fleetpki token create`", method)
	default:
		return errkind.Forbidden.Errorf("%s is for the role %s, and this certificate has the role %s", method, datadir.RoleName(allowed[0]), datadir.RoleName(role))
	}
}
