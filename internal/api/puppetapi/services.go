package puppetapi

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
	"time"

	"golang.org/x/crypto/ocsp"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/crlpoint"
)

const (
	ocspPath = "/ocsp"
	// maxOCSPRequest allows for the certificates that come with a signed request.
	maxOCSPRequest = 32 << 10
)

// Plain returns the handler of the plain HTTP port, for OCSP and the CRL distribution point.
func (h *Handler) Plain() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(transferTimeout))
		c, serve := &call{ResponseWriter: w, request: r}, h.serveOCSP
		if crlpoint.Asked(r) {
			serve = h.serveCRL
		}
		if err := serve(c); err != nil {
			h.fail(c, err)
		}
	})
}

// PlainRouteName is RouteName for the port that [Handler.Plain] serves.
func PlainRouteName(r *http.Request) string {
	if crlpoint.Asked(r) {
		return "crl"
	}
	return "ocsp"
}

func (h *Handler) serveCRL(c *call) error {
	// A cache may keep the list, but must ask each time, or it would hide a revocation.
	c.Header().Set("Cache-Control", "no-cache")
	trust, err := h.trust(c)
	if err != nil {
		return err
	}
	id := cmp.Or(crlpoint.Issuer(c.request), ca.IssuerID(trust.Issuers[0]))
	list := trust.Lists[id]
	if list == nil {
		return errkind.NotFound.Errorf("no CA of this chain has the id %.64q; if it was retired, its certificates no longer hold", id)
	}
	tag := fmt.Sprintf(`"%s-%x"`, id, trust.CRLs.Digest())
	c.Header().Set("ETag", tag)
	if strings.Contains(c.request.Header.Get("If-None-Match"), tag) {
		c.begin(http.StatusNotModified)
		return nil
	}
	c.reply(http.StatusOK, "application/pkix-crl", list.Raw())
	return nil
}

func (h *Handler) serveOCSP(c *call) (err error) {
	var request []byte
	switch c.request.Method {
	case http.MethodPost:
		if request, err = c.body(maxOCSPRequest); err != nil {
			return err
		}
	case http.MethodGet:
		// Whatever does not decode gets the protocol's own refusal.
		request, _ = base64.StdEncoding.DecodeString(strings.TrimLeft(strings.TrimPrefix(c.request.URL.Path, ocspPath), "/"))
	default:
		return errkind.Invalid.Errorf("an OCSP request is a POST or a GET")
	}
	response, err := h.Backend.AnswerOCSP(c.context(), c.source(), request)
	if kind := errkind.Of(err); kind == errkind.Unavailable || kind == errkind.Exhausted {
		response, err = ocsp.TryLaterErrorResponse, nil
	}
	if err == nil {
		// A shared cache would go on saying "good" after a revocation.
		c.Header().Set("Cache-Control", "no-store")
		c.reply(http.StatusOK, "application/ocsp-response", response)
	}
	return err
}
