package puppetapi

import (
	"encoding/base64"
	"net/http"
	"strings"
	"time"

	"golang.org/x/crypto/ocsp"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	ocspPath = "/ocsp"
	// maxOCSPRequest leaves room for the certificates that come with a signed request.
	maxOCSPRequest = 32 << 10
)

// OCSP returns a handler that answers nothing else, for a plain HTTP port.
func (h *Handler) OCSP() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(transferTimeout))
		c := &call{ResponseWriter: w, request: r}
		if err := h.serveOCSP(c); err != nil {
			h.fail(c, err)
		}
	})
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
