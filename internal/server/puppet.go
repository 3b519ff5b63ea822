package server

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/saltmaster"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
)

// puppetBackend fits the authority to the Puppet CA API.
type puppetBackend struct {
	*authority.Authority
	*saltmaster.Masters
}

// Ready takes an authority that has lost its database or its keys out of its load balancer.
func (b puppetBackend) Ready() bool { return b.Authority.Ready(context.Background()) }

func (b puppetBackend) Submit(ctx context.Context, source, name string, csr []byte) error {
	return b.Authority.Submit(ctx, commit.Anyone(source), name, csr)
}

func (b puppetBackend) Renew(ctx context.Context, source string, der []byte) ([]byte, error) {
	cert, err := b.RenewHost(ctx, commit.Anyone(source), der)
	if err != nil {
		return nil, err
	}
	return cert.Raw, nil
}

func (b puppetBackend) CheckIn(ctx context.Context, r *pb.CheckInRequest) (*pb.CheckInResponse, error) {
	return b.Authority.CheckIn(ctx, commit.Anyone(r.GetSource()), r)
}

func (b puppetBackend) EnrolMinion(ctx context.Context, r *pb.EnrolMinionRequest) (*pb.EnrolMinionResponse, error) {
	return b.Authority.EnrolMinion(ctx, commit.Anyone(r.GetSource()), r)
}

func (b puppetBackend) Leave(ctx context.Context, r *pb.LeaveRequest) (*pb.LeaveResponse, error) {
	return b.Authority.Leave(ctx, commit.Anyone(r.GetSource()), r)
}

func (b puppetBackend) AnswerOCSP(ctx context.Context, source string, request []byte) ([]byte, error) {
	return b.Authority.AnswerOCSP(ctx, commit.Anyone(source), request)
}

func (b puppetBackend) Admin(ctx context.Context, peer state.Peer, source string) (puppetapi.Admin, error) {
	caller, err := b.PuppetAdmin(ctx, peer, source)
	if err != nil {
		return nil, err
	}
	return puppetAdmin{b.Authority, caller}, nil
}

// puppetAdmin calls the authority in one admin's name.
type puppetAdmin struct {
	authority *authority.Authority
	caller    authority.Caller
}

func (p puppetAdmin) Host(ctx context.Context, name string) (*pb.Host, error) {
	return p.authority.HostAs(ctx, p.caller, name)
}

func (p puppetAdmin) Hosts(ctx context.Context, states []pb.State, send func([]*pb.Host) error) error {
	return p.authority.Hosts(ctx, p.caller, states, send)
}

func (p puppetAdmin) Sign(ctx context.Context, targets []*pb.Target, ttl time.Duration) ([]*pb.Outcome, error) {
	return outcomesOf(ctx, targets, func(ctx context.Context, s *pb.Selection) (*pb.Decision, error) {
		request := &pb.SignRequest{Selection: s}
		if ttl != 0 {
			request.Ttl = durationpb.New(ttl)
		}
		return p.authority.Sign(ctx, p.caller, request)
	})
}

func (p puppetAdmin) Revoke(ctx context.Context, targets []*pb.Target) ([]*pb.Outcome, error) {
	return outcomesOf(ctx, targets, func(ctx context.Context, s *pb.Selection) (*pb.Decision, error) {
		return p.authority.Revoke(ctx, p.caller, s, 0)
	})
}

func (p puppetAdmin) Clean(ctx context.Context, targets []*pb.Target) ([]*pb.Outcome, error) {
	return outcomesOf(ctx, targets, func(ctx context.Context, s *pb.Selection) (*pb.Decision, error) {
		return p.authority.Clean(ctx, p.caller, s)
	})
}

func (p puppetAdmin) UploadCRLs(ctx context.Context, pem []byte) error {
	return p.authority.CA().UploadCRLs(ctx, p.caller, pem)
}

func outcomesOf(ctx context.Context, targets []*pb.Target, decide rpc.Decider) ([]*pb.Outcome, error) {
	var outcomes []*pb.Outcome
	if err := rpc.Decide(ctx, decide, targets, func(o *pb.Outcome) { outcomes = append(outcomes, o) }); err != nil {
		return nil, err
	}
	return outcomes, nil
}

// Trust is nil, which means 503, while the database is away: another authority
// may have acknowledged a revocation that this one's CRL lacks.
func (b puppetBackend) Trust() *state.Trust {
	trust, _ := b.CurrentTrust(context.Background())
	return trust
}
