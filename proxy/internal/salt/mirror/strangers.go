package mirror

import (
	"fmt"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

var strangersCheck = finding.Check{
	Code: "salt-key-outside", Level: finding.Warning,
	Fix: "point each at its own master and remove its file there, or add its id to --salt-keys and restart the frontend",
}

// strangers are the first few ids outside the scope whose keys wait on this master. Such a key is not
// offered, since a rule could then admit it to other masters, and its file stays as the evidence.
type strangers struct {
	ids   []string
	total int
}

func (s *strangers) add(id string) {
	i, known := slices.BinarySearch(s.ids, id)
	if known {
		return
	}
	s.ids = slices.Insert(s.ids, i, id)
	if s.total = len(s.ids); s.total > maxExamples {
		s.ids, s.total = s.ids[:maxExamples], display.Uncounted
	}
}

// describe returns nil if there is none.
func (s *strangers) describe(master *Master) error {
	if len(s.ids) == 0 {
		return nil
	}
	names := display.Few(s.ids, maxExamples, s.total)
	return fmt.Errorf("minions outside --salt-keys have knocked at the Salt master, and are not let in: %s; their keys are in minions_pre or minions_denied of %s",
		strings.Join(names, ", "), master.keys.Path())
}
