package console

import (
	"context"
	"net/url"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

// fleet is the authority's status, with the sums that pages show.
type fleet struct{ *pb.StatusResponse }

func (f fleet) Waiting() uint64 { return f.count(waitingStates...) }

func (f fleet) Signed() uint64 { return f.count(pb.State_STATE_SIGNED) }

func (f fleet) Accepted() uint64 { return f.count(pb.State_STATE_ACCEPTED) }

func (f fleet) count(states ...pb.State) (names uint64) {
	for _, count := range f.GetCounts() {
		if slices.Contains(states, count.GetState()) {
			names += count.GetNames()
		}
	}
	return names
}

// Examined is false for an authority of an earlier release, whose empty list of findings says nothing.
func (f fleet) Examined() bool { return finding.Listed(f.StatusResponse) }

// standing is a frontend's state in a word, and the class that colours it.
type standing struct{ Word, Tone string }

var inStep = standing{"In step", "good"}

// Standing is inStep only for a frontend that is connected, has no lag, and is the subject of no finding.
func (f fleet) Standing(frontend *pb.FrontendStatus) standing {
	// The findings come worst first.
	i := slices.IndexFunc(f.GetFindings(), func(found *pb.HealthFinding) bool { return found.GetSubject() == frontend.GetName() })
	switch {
	case !frontend.GetConnected():
		return standing{"Not connected", "bad"}
	case frontend.GetLag() > 0:
		return standing{"Behind", "warn"}
	case !f.Examined():
		return standing{"Unknown", "warn"}
	case i < 0:
		return inStep
	case f.GetFindings()[i].GetLevel() == finding.Fault:
		return standing{"Has a fault", "bad"}
	case f.GetFindings()[i].GetLevel() == finding.Warning:
		return standing{"Has a warning", "warn"}
	default:
		return standing{"Unknown", "warn"}
	}
}

// InStep counts the frontends that are.
func (f fleet) InStep() (n int) {
	for _, frontend := range f.GetFrontends() {
		if f.Standing(frontend) == inStep {
			n++
		}
	}
	return n
}

// frontends needs only the status, which every view has.
func frontends(_ context.Context, _ url.Values, v *view) error {
	v.Title = "Frontends"
	return nil
}

const (
	fewestMonths, mostMonths = 12, 72
	// soonMonths are highlighted, this one included.
	soonMonths = 3
	mostLabels = 6
)

// chart is the expiries from this month on. Its lengths are percentages, so that the picture scales and its text does not.
type chart struct {
	Bars                  []bar
	Expired, Later, Total uint64
	Peak                  bar
	BarWidth              float64
}

type bar struct {
	Month          time.Time
	Hosts          uint64
	X, Y, Height   float64
	Soon, Labelled bool
}

func (c *Console) expiries(ctx context.Context, _ url.Values, v *view) error {
	counts, err := c.admin.CountExpiries(ctx, &pb.CountExpiriesRequest{})
	v.Title, v.Content = "Expiries", newChart(counts, v.Fleet.GetTime().AsTime())
	return err
}

func newChart(counts *pb.CountExpiriesResponse, now time.Time) chart {
	c := chart{Expired: counts.GetExpired()}
	var hosts [mostMonths]uint64
	months := fewestMonths
	for _, count := range counts.GetMonths() {
		start := count.GetStart().AsTime()
		c.Total += count.GetHosts()
		if i := max(0, (start.Year()-now.Year())*12+int(start.Month()-now.Month())); i < mostMonths {
			hosts[i] += count.GetHosts()
			months = max(months, i+1)
		} else {
			c.Later += count.GetHosts()
		}
	}
	slot, labelEvery := 100/float64(months), (months+mostLabels-1)/mostLabels
	c.BarWidth = 0.8 * slot
	for i, n := range hosts[:months] {
		b := bar{
			Month: time.Date(now.Year(), now.Month()+time.Month(i), 1, 0, 0, 0, 0, time.UTC), Hosts: n,
			X: float64(i) * slot, Soon: i < soonMonths, Labelled: i%labelEvery == 0 && i+labelEvery <= months,
		}
		if c.Bars = append(c.Bars, b); n > c.Peak.Hosts {
			c.Peak = b
		}
	}
	for i := range c.Bars {
		if b := &c.Bars[i]; b.Hosts > 0 {
			// One host must still show beside a hundred thousand.
			b.Height = max(1.5, 100*float64(b.Hosts)/float64(c.Peak.Hosts))
			b.Y = 100 - b.Height
		}
	}
	return c
}
