package proxy

import (
	"context"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state"
)

func (b *puppetBackend) EnrolMinion(ctx context.Context, r *pb.EnrolMinionRequest) (reply *pb.EnrolMinionResponse, err error) {
	err = b.forward(ctx, callTimeout, func(ctx context.Context) (err error) {
		reply, err = b.authority.EnrolMinion(ctx, r)
		return err
	})
	return reply, err
}

func (b *puppetBackend) MasterSigning(ctx context.Context) (signing *pb.MasterSigning, err error) {
	err = b.replica.View(ctx, func(v *state.View) error {
		signing = v.SigningForMinions(time.Now())
		return nil
	})
	return signing, err
}

func (b *puppetBackend) SoleMaster(ctx context.Context) (master *pb.Master, err error) {
	err = b.replica.View(ctx, func(v *state.View) error {
		master = v.SoleMaster(time.Now())
		return nil
	})
	return master, err
}

// AnswerOCSP asks the authority, since a frontend holds no signing key.
func (b *puppetBackend) AnswerOCSP(ctx context.Context, source string, request []byte) (response []byte, err error) {
	err = b.forward(ctx, callTimeout, func(ctx context.Context) error {
		reply, err := b.authority.AnswerOCSP(ctx, &pb.AnswerOCSPRequest{Request: request, Source: source})
		response = reply.GetResponse()
		return err
	})
	return response, err
}
