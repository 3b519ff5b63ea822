package puppetapi

import (
	"context"
	"net/http"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

type expirations struct {
	Certificates map[string]string `json:"ca-certs"`
	CRLs         map[string]string `json:"crls"`
}

func (h *Handler) getExpirations(c *call) error {
	trust, err := h.trust(c)
	if err != nil {
		return err
	}
	reply := expirations{map[string]string{}, map[string]string{}}
	for _, cert := range trust.Chain.Certificates() {
		reply.Certificates[cert.Subject.CommonName] = formatTime(cert.NotAfter)
		reply.CRLs[cert.Subject.CommonName] = formatTime(trust.Lists[ca.IssuerID(cert)].NextUpdate)
	}
	return replyJSON(c, http.StatusOK, reply)
}

func (h *Handler) postRenewal(c *call) error {
	der, err := promptly(c.request, func(ctx context.Context) ([]byte, error) {
		return h.Backend.Renew(ctx, c.source(), c.peer.Certificate.Raw)
	})
	if errkind.Of(err) == errkind.Conflict {
		return errkind.Forbidden.Wrap(err)
	}
	if err == nil {
		c.text(http.StatusOK, ca.EncodeCertificate(der))
	}
	return err
}
