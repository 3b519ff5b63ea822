package puppetapi

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/keystore"
)

// The paths that `fleetpki bootstrap salt` calls.
const (
	MinionKeyPath  = "/fleetpki/v1/minion_key"
	MasterSignPath = "/fleetpki/v1/master_sign"
	MasterKeyPath  = "/fleetpki/v1/master_key"
)

// LeavePath is what `fleetpki leave` calls.
const LeavePath = "/fleetpki/v1/leave"

// ownRoutes are the paths that Puppet does not have, but for OCSP. Anyone may call them.
var ownRoutes = map[string]ownRoute{
	MinionKeyPath:  {http.MethodPost, (*Handler).postMinionKey},
	MasterSignPath: {http.MethodGet, (*Handler).getMasterSign},
	MasterKeyPath:  {http.MethodGet, (*Handler).getMasterKey},
	LeavePath:      {http.MethodPost, (*Handler).postLeave},
}

type ownRoute struct {
	method string
	serve  func(*Handler, *call) error
}

func isOCSP(path string) bool { return path == ocspPath || strings.HasPrefix(path, ocspPath+"/") }

// maxStatement is ample for what a host signs, with a request and a signature of the largest key.
const maxStatement = 16 << 10

func (h *Handler) postMinionKey(c *call) error {
	return exchange(c, 2*keystore.MaxKeySize, "an id and a public_key", &pb.EnrolMinionRequest{}, h.Backend.EnrolMinion)
}

func (h *Handler) postLeave(c *call) error {
	return exchange(c, maxStatement, "a kind, a name and a key_identity", &pb.LeaveRequest{}, h.Backend.Leave)
}

// postCheckIn stands among Puppet's routes, so that a proxy for those passes it too.
func (h *Handler) postCheckIn(c *call) error {
	return exchange(c, maxStatement, "a statement and a signature", &pb.CheckInRequest{}, h.Backend.CheckIn)
}

// exchange serves a call whose body and reply are messages in JSON. The request's source
// becomes the client's address, whatever the body says.
func exchange[Request, Reply proto.Message](c *call, limit int64, fields string, request Request, serve func(context.Context, Request) (Reply, error)) error {
	body, err := c.body(limit)
	if err != nil {
		return err
	}
	if (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(body, request) != nil {
		return errkind.Invalid.Errorf("the body is not JSON with %s", fields)
	}
	message := request.ProtoReflect()
	message.Set(message.Descriptor().Fields().ByName("source"), protoreflect.ValueOfString(c.source()))
	reply, err := serve(c.context(), request)
	if err != nil {
		return err
	}
	if body, err = protojson.Marshal(reply); err == nil {
		c.reply(http.StatusOK, "application/json", body)
	}
	return err
}

// getMasterSign serves the certificate, from which a client takes the key once it has verified it.
func (h *Handler) getMasterSign(c *call) error {
	signing, err := h.Backend.MasterSigning(c.context())
	switch {
	case err != nil:
		return err
	case signing == nil:
		return errkind.NotFound.Errorf("this authority signs no Salt master's key")
	case signing.GetCertificate() == nil:
		return errStarting
	}
	c.text(http.StatusOK, ca.EncodeCertificate(signing.GetCertificate()))
	return nil
}

// getMasterKey serves the certificate for the key of the fleet's only master, and then that key as the master spells it.
func (h *Handler) getMasterKey(c *call) error {
	master, err := h.Backend.SoleMaster(c.context())
	switch {
	case err != nil:
		return err
	case master == nil:
		return errkind.NotFound.Errorf("this fleet's Salt masters have several keys, or none is known")
	case master.GetCertificate() == nil:
		return errStarting
	}
	c.text(http.StatusOK, append(ca.EncodeCertificate(master.GetCertificate()), cmp.Or(master.GetSpelling(), master.GetText()+"\n")...))
	return nil
}
