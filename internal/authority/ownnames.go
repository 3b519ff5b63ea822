package authority

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

const maxNamesSize = 64 << 10

// ownNames returns the names of the authority's server certificate.
func ownNames(dir datadir.Dir, extra []string) ([]string, error) {
	text, err := textfile.Read(dir.Names(), maxNamesSize)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var names []string
	for _, line := range textfile.Lines(text) {
		if err := line.Check(dir.Names()); err != nil {
			return nil, err
		}
		if err := ca.CheckAltName(line.Text); err != nil {
			return nil, fmt.Errorf("%s line %d: %w", dir.Names(), line.Number, err)
		}
		names = append(names, line.Text)
	}
	if err := checkOwnNames(extra); err != nil {
		return nil, err
	}
	return ca.SortAltNames(slices.Concat(names, extra, unaskedNames())).Plain(), nil
}

// unaskedNames are those that an authority has without being given them, if its CA may certify them.
func unaskedNames() (names []string) {
	if host, err := os.Hostname(); err == nil && ca.CheckAltName(host) == nil {
		names = append(names, strings.ToLower(host))
	}
	return append(names, "localhost", "127.0.0.1", "::1")
}

// askedNames returns those of an authority's names that an operator gave it.
func askedNames(names []string) []string {
	unasked := unaskedNames()
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(unasked, name) })
}

func checkOwnNames(names []string) error {
	for _, name := range names {
		if err := ca.CheckAltName(name); err != nil {
			return fmt.Errorf("--name: %w", err)
		}
	}
	return nil
}

func writeOwnNames(dir datadir.Dir, names []string) error {
	lines := append([]string{"# The names that clients dial this authority by, one a line. It reads them when it starts."}, names...)
	return durable.WriteFile(dir.Names(), []byte(strings.Join(lines, "\n")+"\n"), 0o644)
}
