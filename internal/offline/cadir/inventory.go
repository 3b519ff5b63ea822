package cadir

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	inventoryTime = "2006-01-02T15:04:05UTC"
	maxLineSize   = 32 << 10
)

// timeLayouts are those of Puppet Server, and of the Ruby masters before it.
var timeLayouts = []string{
	"2006-01-02T15:04:05MST", time.RFC3339, "2006-01-02T15:04:05-0700", "2006-01-02T15:04:05",
	"2006-01-02 15:04:05 MST", "2006-01-02 15:04:05 -0700", time.UnixDate, time.RubyDate, "Jan _2 15:04:05 2006 MST",
}

var commonName = regexp.MustCompile(`(?:^|[/,] ?)CN ?= ?(.*?)(?:[/,] ?[\w.]+ ?=|$)`)

// Line is one issuance in the inventory.
type Line struct {
	// Number is as an editor counts, from 1.
	Number int
	Serial *big.Int
	// NotBefore and NotAfter are zero if they cannot be read.
	NotBefore, NotAfter time.Time
	Name                string
	// Err says why the line is of no use.
	Err error
}

// Inventory visits each line that is neither blank nor a comment, holding one
// at a time. If there is no inventory, the error matches fs.ErrNotExist.
func (s *Source) Inventory(visit func(Line) error) error {
	f, err := textfile.Open(s.file(InventoryFile))
	if err != nil {
		return err
	}
	defer f.Close()
	lines := bufio.NewScanner(textfile.Decode(f))
	lines.Split(splitLines)
	for number := 1; lines.Scan(); number++ {
		text := textfile.Trim(lines.Text())
		if text == "" || text[0] == '#' {
			continue
		}
		line := parseLine(text)
		line.Number = number
		if err := visit(line); err != nil {
			return err
		}
	}
	return lines.Err()
}

// splitLines takes any line ending, and cuts up a run of junk that has none.
func splitLines(data []byte, atEOF bool) (int, []byte, error) {
	end := bytes.IndexAny(data, "\r\n")
	switch {
	case end >= 0 && bytes.HasPrefix(data[end:], []byte("\r\n")):
		return end + 2, data[:end], nil
	case end >= 0 && (data[end] == '\n' || end+1 < len(data) || atEOF):
		return end + 1, data[:end], nil
	case len(data) >= maxLineSize || atEOF && len(data) > 0:
		return len(data), data, nil
	}
	return 0, nil, nil
}

func parseLine(text string) Line {
	fields := strings.Fields(text)
	line := Line{Serial: parseSerial(fields[0])}
	subject := 1
	for subject < len(fields) && !strings.Contains(fields[subject], "=") && fields[subject] != "CN" {
		subject++
	}
	name := commonName.FindStringSubmatch(strings.Join(fields[subject:], " "))
	if line.Serial == nil || name == nil || name[1] == "" {
		return Line{Err: errors.New("it does not read as SERIAL NOT_BEFORE NOT_AFTER /CN=NAME")}
	}
	dates := fields[1:subject]
	line.Name, line.NotBefore, line.NotAfter = name[1], parseTime(dates[:len(dates)/2]), parseTime(dates[len(dates)/2:])
	return line
}

func parseTime(fields []string) time.Time {
	for _, layout := range timeLayouts {
		if t, err := time.ParseInLocation(layout, strings.Join(fields, " "), time.UTC); err == nil {
			return t.UTC()
		}
	}
	return time.Time{}
}

// String returns the line as Puppet Server writes it, without a newline.
func (l Line) String() string {
	return fmt.Sprintf("0x%04X %s %s /CN=%s", l.Serial, l.NotBefore.UTC().Format(inventoryTime), l.NotAfter.UTC().Format(inventoryTime), l.Name)
}
