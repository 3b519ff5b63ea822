package puppetapi

import (
	"bytes"
	"encoding/json"
	"net/http"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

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
			waiting[i] = &pb.Target{Name: host.GetName(), Kind: pb.Kind_KIND_PUPPET, Fingerprint: ca.Fingerprint(host.GetRequest().GetDer())}
		}
		return report.sign(c, waiting)
	}); err != nil {
		return err
	}
	return replyJSON(c, http.StatusOK, report)
}
