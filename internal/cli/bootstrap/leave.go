package bootstrap

import (
	"context"
	"fmt"
	"net/http"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/link/statement"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Leave has the authority clean this host's certificate or Salt key. It reports false if the
// key did not hold the name anyway. It changes no file.
func Leave(ctx context.Context, o Options, kind pb.Kind) (cleaned bool, err error) {
	dir, keyName := &ssldir{files{options: o}}, "minion.pem"
	if kind == pb.Kind_KIND_PUPPET {
		keyName = dir.hostFile("private_keys")
	}
	key, err := dir.readKey(keyName)
	if err != nil {
		return false, err
	}
	s, err := connect(ctx, o, dir.heldCRLs())
	if err != nil {
		return false, err
	}
	request := &pb.LeaveRequest{Kind: kind, Name: o.Name, KeyIdentity: state.KeyIdentity(key.Public())}
	answer, err := s.askToLeave(ctx, request)
	if err != nil || len(answer.GetEnrolment()) == 0 {
		return false, err
	}
	if request.Signature, err = statement.Leave(request, answer.GetEnrolment()).Sign(key); err != nil {
		return false, err
	}
	answer, err = s.askToLeave(ctx, request)
	return answer.GetCleaned(), err
}

func (s *server) askToLeave(ctx context.Context, request *pb.LeaveRequest) (*pb.LeaveResponse, error) {
	r, err := s.call(ctx, http.MethodPost, puppetapi.LeavePath, func() ([]byte, error) { return protojson.Marshal(request) })
	switch {
	case err != nil:
		return nil, err
	case r.status == http.StatusConflict:
		return nil, fmt.Errorf("the host may not leave: %s", r.text())
	case r.status == http.StatusNotFound:
		return nil, fmt.Errorf("%s lets no host leave; upgrade fleetpki there", s.Server)
	case r.status != http.StatusOK:
		return nil, r.unexpected()
	}
	answer := &pb.LeaveResponse{}
	return answer, protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(r.body, answer)
}
