package ca

import (
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// maxIgnoredLines is how many unusable lines of a pattern file are reported.
const maxIgnoredLines = 10

// patternFile is an autosign.conf, indexed so that its length does not slow a request.
type patternFile struct {
	// lines has the first line of each pattern, by the pattern in lower case.
	lines   map[string]textfile.Line
	ignored []textfile.Line
}

func parsePatternFile(text []byte) patternFile {
	file := patternFile{lines: map[string]textfile.Line{}}
	for _, line := range textfile.Lines(text) {
		pattern := strings.ToLower(line.Text)
		switch _, repeated := file.lines[pattern]; {
		case !isPattern(line.Text):
			if len(file.ignored) < maxIgnoredLines {
				file.ignored = append(file.ignored, line)
			}
		case !repeated:
			file.lines[pattern] = line
		}
	}
	return file
}

// isPattern refuses the likes of "*-db.example.com", which Puppet reads as all of example.com.
func isPattern(line string) bool {
	return line == "*" || checkDNSName(strings.TrimPrefix(line, "*.")) == nil
}

// match returns the first line that covers name. As in Puppet, *.DOMAIN covers DOMAIN itself.
func (f patternFile) match(name string) (first textfile.Line, found bool) {
	covering := []string{"*", name}
	for domain, more := name, true; more; _, domain, more = strings.Cut(domain, ".") {
		covering = append(covering, "*."+domain)
	}
	for _, pattern := range covering {
		if line, listed := f.lines[pattern]; listed && (!found || line.Number < first.Number) {
			first, found = line, true
		}
	}
	return first, found
}
