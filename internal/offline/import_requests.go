package offline

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/internal/state"
)

func (m *puppetImporter) importRequests(ctx context.Context) error {
	files, err := m.source.Files(cadir.RequestsDir)
	if err != nil {
		return err
	}
	for i, file := range files {
		request, arrived, err := m.source.Request(file)
		if err != nil {
			err = m.skipFile(file, "bad-request", err)
		} else {
			m.mergeRequest(string(file), request, arrived)
		}
		if err == nil {
			err = m.advance(ctx, "requests", i+1, len(files))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (m *puppetImporter) mergeRequest(subject string, request *ca.Request, arrived time.Time) {
	name := request.Name
	held := m.before.host(name)
	// The source has cleaned a name if it has revoked the certificate and has no file for it.
	cleaned := len(held.GetCertificate()) > 0 && m.revoked[string(m.before.latest(name).GetSerial())] != nil
	switch {
	case m.signed[name]:
		m.note("signed-and-requested", subject, name+" also has a certificate", "kept the certificate; to let the host ask again, clean the name")
	case held.GetRequest() != nil && state.HostFingerprint(held) == ca.Fingerprint(request.DER):
	case len(m.before.actionsOn(name, request.DER)) > 0:
		m.note("decided-here", subject, "it has been signed, rejected or cleaned here", "kept the decision")
	case held != nil && !cleaned:
		m.note("decided-here", subject, name+" has another request or a certificate here", "kept that one")
	default:
		m.result.Requested++
		m.write(func(tx *state.Tx) {
			tx.PutHost(&pb.Host{Name: name, Request: &pb.Request{Der: request.DER}, Since: timestamppb.New(arrived)})
			tx.Log(importEvent(name, request.DER))
		})
	}
}
