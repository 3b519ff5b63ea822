package puppetapi

import (
	"context"
	"net/http"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

var errStarting = errkind.Unavailable.Errorf("the CA is starting, or cannot reach its database; try again shortly")

func (h *Handler) getCertificate(c *call) error {
	if c.key == "ca" {
		return h.getTrust(c, func(t *state.Trust) state.Document { return t.Bundle })
	}
	host, err := h.host(c)
	if err != nil {
		return err
	}
	if len(host.GetCertificate()) == 0 {
		return errkind.NotFound.Errorf("the request of %s waits to be signed; an admin runs `fleetpki sign %[1]s`", c.key)
	}
	c.document(host.GetSince().AsTime(), ca.EncodeCertificate(host.GetCertificate()))
	return nil
}

func (h *Handler) getCRLs(c *call) error {
	if c.key != "ca" {
		return forbidden(c)
	}
	trust, err := h.trust(c)
	if err == nil {
		c.document(trust.CRLs.Since, trust.CRLs.Parts()...)
	}
	return err
}

// getSuccession is fleetpki's own. It stands among Puppet's routes so that a proxy for those passes it too.
func (h *Handler) getSuccession(c *call) error {
	return h.getTrust(c, func(t *state.Trust) state.Document {
		return state.Document{PEM: ca.EncodeCertificates(t.Succession...), Since: time.Now()}
	})
}

func (h *Handler) getTrust(c *call, pick func(*state.Trust) state.Document) error {
	trust, err := h.trust(c)
	if err == nil {
		d := pick(trust)
		c.document(d.Since, d.PEM)
	}
	return err
}

func (h *Handler) trust(c *call) (*state.Trust, error) {
	return promptly(c.request, func(context.Context) (*state.Trust, error) {
		if trust := h.Backend.Trust(); trust != nil {
			return trust, nil
		}
		return nil, errStarting
	})
}

// document answers a conditional GET. It compares at full precision: rounded to
// the second, a change would be hidden from a client that fetched just before it.
func (c *call) document(since time.Time, text ...[]byte) {
	if header := c.request.Header.Get("If-Modified-Since"); header != "" && !isAgent(c.request) {
		// A date in the future comes from a wrong clock and proves nothing.
		if held, err := http.ParseTime(header); err == nil && !state.ChangedAfter(since, held) && held.Before(time.Now().Add(5*time.Minute)) {
			c.begin(http.StatusNotModified)
			return
		}
	}
	c.reply(http.StatusOK, "text/plain", text...)
}

// isAgent picks out the clients whose date proves nothing. An agent dates its copy
// by its last attempt, which may have failed or reached a frontend that lagged,
// so a 304 could hide a revocation from it for good.
func isAgent(r *http.Request) bool { return strings.HasPrefix(r.UserAgent(), "Puppet/") }

func (h *Handler) getRequest(c *call) error {
	host, err := h.host(c)
	if err != nil {
		return err
	}
	if host.GetRequest() == nil {
		return errkind.NotFound.Errorf("%s has a certificate, and no request waits", c.key)
	}
	c.text(http.StatusOK, ca.EncodeRequest(host.GetRequest().GetDer()))
	return nil
}

func (h *Handler) host(c *call) (*pb.Host, error) {
	invalid := ca.CheckName(c.key)
	if invalid != nil && !ca.CanHaveName(c.key) {
		return nil, errkind.NotFound.Wrap(invalid)
	}
	host, err := promptly(c.request, func(ctx context.Context) (*pb.Host, error) { return h.Backend.Host(ctx, c.key) })
	if invalid != nil && errkind.Of(err) == errkind.NotFound {
		return nil, errkind.NotFound.Wrap(invalid)
	}
	return host, err
}

func (h *Handler) putRequest(c *call) error {
	csr, err := c.body(ca.MaxRequestSize)
	if err != nil {
		return err
	}
	err = h.Backend.Submit(c.context(), c.source(), c.key, csr)
	// Agents send their request again on every attempt, and go on only after a 200 or a 400.
	if err != nil && errkind.Of(err) == errkind.Conflict {
		return errkind.Invalid.Wrap(err)
	}
	if err == nil {
		c.text(http.StatusOK, nil)
	}
	return err
}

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
