package console

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/http"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// probeTimeout is for calls whose silence is itself something to show. It is shorter than the
// patience of static/live.js, so that a page can tell a hanging authority from a hanging console.
const probeTimeout = 4 * time.Second

// edition is a digest that changes whenever a page may have: with the log, and with the health
// of the fleet, which changes without an entry in the log. It is empty without a status.
func edition(status *pb.StatusResponse) string {
	if status == nil {
		return ""
	}
	sum := sha256.New()
	fmt.Fprintln(sum, status.GetRevision())
	for _, f := range status.GetFrontends() {
		fmt.Fprintf(sum, "%q %t %d\n", f.GetName(), f.GetConnected(), f.GetLag())
	}
	for _, f := range status.GetFindings() {
		fmt.Fprintf(sum, "%q %d %q %q\n", f.GetSubject(), f.GetLevel(), f.GetCause(), f.GetFix())
	}
	return hex.EncodeToString(sum.Sum(nil))
}

// showEdition is polled by each visible page. An answer is the page's evidence that the console
// and the authority are both alive, and tells it whether to fetch itself again.
func (c *Console) showEdition(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), probeTimeout)
	defer cancel()
	status, err := c.admin.Status(ctx, &pb.StatusRequest{})
	if err != nil {
		cause := "The authority did not answer: " + err.Error()
		if ctx.Err() != nil {
			cause = fmt.Sprintf("The authority did not answer within %.0f seconds.", probeTimeout.Seconds())
		}
		http.Error(w, cause, http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "text/plain")
	fmt.Fprint(w, edition(status))
}
