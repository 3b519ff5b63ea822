package bootstrap

import (
	"context"
	"crypto"
	"fmt"
	"net/http"
	"path/filepath"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/leave"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
)

// PinIn returns the pin of the CA that an agent's ssldir trusts.
func PinIn(dir string) (peerid.Pin, error) {
	text, err := textfile.ReadRegular(filepath.Join(dir, bundleFile))
	var chain *ca.Chain
	if err == nil {
		chain, err = ca.ParseChain(text)
	}
	if err != nil {
		return peerid.Pin{}, fmt.Errorf("the agent's CA cannot be read (%w); check --ssldir, or give --fingerprint", err)
	}
	return peerid.PinOf(chain.Root(), chain.Certificates()[0]), nil
}

// Leave has the authority clean this host's certificate or Salt key. It reports false if the
// key did not hold the name anyway. It changes no file.
func Leave(ctx context.Context, o Options, kind pb.Kind) (cleaned bool, err error) {
	dir, keyName, passfile := &ssldir{files{options: o}}, "minion.pem", keyfile.Passfile("")
	if kind == pb.Kind_KIND_PUPPET {
		keyName, passfile = dir.hostFile("private_keys"), keyfile.PassfileOf(o.Dir)
	}
	var key crypto.Signer
	text, err := textfile.ReadRegular(dir.path(keyName))
	if err == nil {
		key, err = passfile.Parse(text)
	}
	if err != nil {
		return false, fmt.Errorf("the host's key cannot be read (%w); check --name and the directory, and run this as its owner", err)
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
	if request.Signature, err = leave.Sign(key, request, answer.GetEnrolment()); err != nil {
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
