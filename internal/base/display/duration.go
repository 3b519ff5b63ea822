package display

import (
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const day = 24 * time.Hour

// ParseDuration is time.ParseDuration for positive durations, with the further
// units d, w and y. A year has 365 days, as in Puppet's settings.
func ParseDuration(text string) (time.Duration, error) {
	var total float64
	rest := strings.TrimSpace(text)
	for {
		parts := longUnits.FindStringSubmatch(rest)
		if parts == nil {
			break
		}
		count, err := strconv.ParseFloat(parts[1], 64)
		if err != nil {
			break
		}
		total += count * float64(map[string]time.Duration{"d": day, "w": 7 * day, "y": 365 * day}[parts[2]])
		rest = parts[3]
	}
	if rest != "" {
		short, err := time.ParseDuration(rest)
		if err != nil {
			return 0, errors.New("write a number and a unit, such as 90s, 15m, 12h, 30d or 2y")
		}
		total += float64(short)
	}
	switch {
	case total <= 0:
		return 0, errors.New("it must be more than zero")
	case total >= math.MaxInt64:
		return 0, errors.New("the longest is 292y")
	}
	return time.Duration(total), nil
}

var longUnits = regexp.MustCompile(`^([0-9]+(?:\.[0-9]+)?)([ywd])(.*)$`)
