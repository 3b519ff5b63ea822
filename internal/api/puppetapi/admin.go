package puppetapi

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"mime"
	"net/http"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	maxJSONBody = 4 << 20
	maxCRLBody  = 16 << 20
)

// Admin is the CA as one admin sees it. Each decision takes any number of
// targets, and returns one outcome for each.
type Admin interface {
	Host(ctx context.Context, name string) (*pb.Host, error)
	// Hosts sends the hosts in some states, or all, a page at a time.
	Hosts(ctx context.Context, states []pb.State, send func([]*pb.Host) error) error
	// Sign takes a ttl of zero for the default.
	Sign(ctx context.Context, targets []*pb.Target, ttl time.Duration) ([]*pb.Outcome, error)
	Revoke(ctx context.Context, targets []*pb.Target) ([]*pb.Outcome, error)
	Clean(ctx context.Context, targets []*pb.Target) ([]*pb.Outcome, error)
	UploadCRLs(ctx context.Context, pem []byte) error
}

var kindOfResult = map[pb.Result]errkind.Kind{
	pb.Result_RESULT_NOT_FOUND: errkind.NotFound,
	pb.Result_RESULT_REFUSED:   errkind.Conflict,
	pb.Result_RESULT_FORBIDDEN: errkind.Forbidden,
}

func targets(names ...string) []*pb.Target {
	all := make([]*pb.Target, len(names))
	for i, name := range names {
		all[i] = &pb.Target{Name: name, Kind: pb.Kind_KIND_PUPPET}
	}
	return all
}

// finish answers a decision about one name.
func (c *call) finish(outcomes []*pb.Outcome, err error) error {
	if err != nil {
		return err
	}
	if kind, failed := kindOfResult[outcomes[0].GetResult()]; failed {
		return kind.Errorf("%s", outcomes[0].GetMessage())
	}
	c.WriteHeader(http.StatusNoContent)
	return nil
}

type statusChange struct {
	DesiredState string `json:"desired_state"`
	TTL          *int64 `json:"cert_ttl"`
}

func (h *Handler) putStatus(c *call) error {
	if !isJSON(c.request.Header.Get("Content-Type")) {
		c.text(http.StatusUnsupportedMediaType, []byte("send the body as application/json\n"))
		return nil
	}
	const form = `{"desired_state":"signed" or "revoked"}, with "cert_ttl" as a positive number of seconds if at all`
	change, err := decodeBody[statusChange](c, form)
	if err != nil {
		return err
	}
	if change.TTL != nil && *change.TTL <= 0 || change.DesiredState != "signed" && change.DesiredState != "revoked" {
		return errkind.Invalid.Errorf("the body must be %s", form)
	}
	if change.DesiredState == "revoked" {
		return c.finish(c.admin.Revoke(c.context(), targets(c.key)))
	}
	var ttl time.Duration
	if change.TTL != nil {
		ttl = time.Duration(min(*change.TTL, int64(math.MaxInt64/time.Second))) * time.Second
	}
	host := targets(c.key)
	// `puppetserver ca sign --all` sends this very call for each name that waits, so its word is no sign that anyone chose this one.
	host[0].Matched = c.request.UserAgent() == "PuppetserverCaCli"
	outcomes, err := c.admin.Sign(c.context(), host, ttl)
	if err == nil && outcomes[0].GetResult() == pb.Result_RESULT_UNCHANGED {
		return errkind.Conflict.Errorf("%s is already signed, and no request waits", c.key)
	}
	return c.finish(outcomes, err)
}

func isJSON(contentType string) bool {
	mediaType, _, _ := mime.ParseMediaType(contentType)
	return contentType == "" || slices.Contains([]string{"application/json", "text/pson", "pson"}, mediaType)
}

// decodeBody reads a JSON body, whose form is described for the error.
func decodeBody[T any](c *call, form string) (T, error) {
	var value T
	body, err := c.body(maxJSONBody)
	if err == nil && json.Unmarshal(textfile.Normalize(body), &value) != nil {
		err = errkind.Invalid.Errorf("the body must be %s", form)
	}
	return value, err
}

// deleteStatus revokes too. Puppet does not, and leaves a valid certificate that no listing shows.
func (h *Handler) deleteStatus(c *call) error {
	return c.finish(c.admin.Clean(c.context(), targets(c.key)))
}

type cleanRequest struct {
	Certnames *[]string `json:"certnames"`
	Async     bool      `json:"async"`
}

func (h *Handler) putClean(c *call) error {
	const form = `{"certnames":["NAME",...]}, without "async"`
	request, err := decodeBody[cleanRequest](c, form)
	if err != nil {
		return err
	}
	if request.Certnames == nil || request.Async {
		return errkind.Invalid.Errorf("the body must be %s", form)
	}
	var certified []*pb.Target
	var skipped []string
	for _, target := range targets(distinct(*request.Certnames)...) {
		host, err := c.admin.Host(c.context(), target.GetName())
		if err != nil && errkind.Of(err) != errkind.NotFound {
			return err
		}
		if len(host.GetCertificate()) == 0 {
			skipped = append(skipped, fmt.Sprintf("%q", target.GetName()))
			continue
		}
		// This endpoint leaves requests alone, also one that arrives meanwhile.
		target.Fingerprint = ca.Fingerprint(host.GetCertificate())
		certified = append(certified, target)
	}
	outcomes, err := c.admin.Clean(c.context(), certified)
	if err != nil {
		return err
	}
	for _, outcome := range outcomes {
		if kind, failed := kindOfResult[outcome.GetResult()]; failed && kind != errkind.NotFound {
			return kind.Errorf("%s was not cleaned: %s", outcome.GetName(), outcome.GetMessage())
		}
	}
	reply := fmt.Sprintf("Cleaned %d.", len(certified))
	if len(skipped) > 0 {
		reply += " These have no certificate: [" + strings.Join(skipped, " ") + "]"
	}
	c.text(http.StatusOK, []byte(reply+"\n"))
	return nil
}

func distinct(names []string) []string {
	seen := map[string]bool{}
	return slices.DeleteFunc(names, func(name string) bool {
		repeat := seen[name]
		seen[name] = true
		return repeat
	})
}

func (h *Handler) putCRLs(c *call) error {
	body, err := c.body(maxCRLBody)
	if err == nil {
		err = c.admin.UploadCRLs(c.context(), body)
	}
	if err == nil {
		c.text(http.StatusOK, []byte("The CRLs are up to date.\n"))
	}
	return err
}

// signReport has all three lists, even when they are empty.
type signReport struct {
	Signed []string `json:"signed"`
	NoCSR  []string `json:"no-csr"`
	Errors []string `json:"signing-errors"`
}

type schemaViolation struct {
	Kind    string `json:"kind"`
	Message string `json:"msg"`
}

func newSignReport() *signReport { return &signReport{[]string{}, []string{}, []string{}} }

func (r *signReport) sign(c *call, targets []*pb.Target) error {
	outcomes, err := c.admin.Sign(c.context(), targets, 0)
	for _, outcome := range outcomes {
		list := &r.NoCSR
		if outcome.GetResult() == pb.Result_RESULT_CHANGED {
			list = &r.Signed
		} else if host, _ := c.admin.Host(c.context(), outcome.GetName()); host.GetRequest() != nil || outcome.GetResult() == pb.Result_RESULT_FORBIDDEN {
			list = &r.Errors
		}
		*list = append(*list, outcome.GetName())
	}
	return err
}

func (h *Handler) postSign(c *call) error {
	body, err := c.body(maxJSONBody)
	if err != nil {
		return err
	}
	body = textfile.Normalize(body)
	var request struct {
		Certnames []string `json:"certnames"`
	}
	// JSON's null decodes to an empty name.
	if len(bytes.TrimSpace(body)) > 0 && json.Unmarshal(body, &request) != nil || slices.Contains(request.Certnames, "") {
		return replyJSON(c, http.StatusUnprocessableEntity, schemaViolation{"schema-violation", `the body must be {"certnames":["NAME",...]}`})
	}
	report := newSignReport()
	if err := report.sign(c, targets(distinct(request.Certnames)...)); err != nil {
		return err
	}
	return replyJSON(c, http.StatusOK, report)
}

func (h *Handler) postSignAll(c *call) error {
	if c.key != "all" {
		return forbidden(c)
	}
	report := newSignReport()
	if err := c.admin.Hosts(c.context(), []pb.State{pb.State_STATE_REQUESTED}, func(hosts []*pb.Host) error {
		waiting := make([]*pb.Target, len(hosts))
		for i, host := range hosts {
			waiting[i] = &pb.Target{Name: host.GetName(), Kind: pb.Kind_KIND_PUPPET, Fingerprint: ca.Fingerprint(host.GetRequest().GetDer()), Matched: true}
		}
		return report.sign(c, waiting)
	}); err != nil {
		return err
	}
	return replyJSON(c, http.StatusOK, report)
}
