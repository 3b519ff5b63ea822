package cli

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/term"
)

const (
	barWidth       = 30
	redrawInterval = 100 * time.Millisecond
)

// progressBar shows one stage of a long task at a time, on a single line.
type progressBar struct {
	to    io.Writer // nil keeps it quiet
	stage string
	drawn time.Time
	width int // of what is on the line
}

// newProgressBar is quiet unless to is a terminal: redrawn lines would flood a log.
func newProgressBar(to io.Writer) *progressBar {
	if file, ok := to.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		return &progressBar{to: to}
	}
	return &progressBar{}
}

// update is cheap enough to call for every item. A total of zero is unknown.
func (p *progressBar) update(stage string, done, total int) {
	if p.to == nil || stage == p.stage && done != total && time.Since(p.drawn) < redrawInterval {
		return
	}
	line := fmt.Sprintf("%-12s %d", stage, done)
	if total > 0 {
		filled := strings.Repeat("=", barWidth*min(done, total)/total)
		line = fmt.Sprintf("%-12s [%-*s] %d/%d", stage, barWidth, filled, done, total)
	}
	// Spaces rub out the old line on terminals that know no escape sequences too.
	fmt.Fprintf(p.to, "\r%-*s", p.width, line)
	p.stage, p.drawn, p.width = stage, time.Now(), len(line)
}

// clear leaves the line empty for what is printed next.
func (p *progressBar) clear() {
	if p.width > 0 {
		fmt.Fprintf(p.to, "\r%*s\r", p.width, "")
		p.width = 0
	}
}
