package console

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/http"
	"strconv"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

const (
	// longestWait renews what no change announces, such as when a frontend was last seen.
	longestWait = time.Minute
	statusEvery = 2 * time.Second
)

func changesAddress(status *pb.StatusResponse) string {
	return fmt.Sprintf("changes?revision=%d&health=%s", status.GetRevision(), health(status))
}

// health sums up what changes without an entry in the log. It is empty if the authority did not answer.
func health(status *pb.StatusResponse) string {
	if status == nil {
		return ""
	}
	sum := sha256.New()
	for _, f := range status.GetFrontends() {
		fmt.Fprintf(sum, "%q %t %d\n", f.GetName(), f.GetConnected(), f.GetLag())
		for _, problem := range f.GetReport().GetProblems() {
			fmt.Fprintf(sum, "%q\n", problem.GetText())
		}
	}
	return hex.EncodeToString(sum.Sum(nil))
}

// awaitChange answers once the page that asks may be out of date.
func (c *Console) awaitChange(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), longestWait)
	defer cancel()
	shown := r.URL.Query().Get("health")
	if revision, err := strconv.ParseUint(r.URL.Query().Get("revision"), 10, 64); err == nil && shown != "" {
		go func() {
			// An event and a broken stream are both news.
			defer cancel()
			if trail, err := c.audit.Trail(ctx, &pb.TrailRequest{AfterRevision: revision, Follow: true}); err == nil {
				_, _ = trail.Recv()
			}
		}()
	}
	for ctx.Err() == nil {
		if status, _ := c.admin.Status(ctx, &pb.StatusRequest{}); health(status) != shown {
			break
		}
		select {
		case <-ctx.Done():
		case <-time.After(statusEvery):
		}
	}
	w.WriteHeader(http.StatusNoContent)
}
