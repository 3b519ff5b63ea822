package console

import (
	"context"
	"net/url"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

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
	// After is the first month that has no bar.
	After    time.Time
	BarWidth float64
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
	c.BarWidth, c.After = 0.8*slot, time.Date(now.Year(), now.Month()+mostMonths, 1, 0, 0, 0, 0, time.UTC)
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
