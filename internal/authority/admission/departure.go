package admission

import (
	"crypto/x509"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// CheckUnrevoked fails if a machine stands revoked: in Puppet or in Salt, in any letter case.
func (g *Gate) CheckUnrevoked(v *state.View, name string) error {
	if revokedSince(v, name, time.Time{}, g.commit.Clock.Earliest()) {
		return errForAdmin(name, "is revoked")
	}
	return nil
}

// CheckDeparture fails unless a name may be freed without an admin, as when its host leaves or is retired.
func (g *Gate) CheckDeparture(v *state.View, name string) error {
	x, err := g.context(v)
	if err != nil {
		return err
	}
	names := []string{state.FoldCase(name)}
	if cert, err := x509.ParseCertificate(v.Host(name).GetCertificate()); err == nil {
		names = append(names, Names(ca.SubjectOf(cert))...)
	}
	for _, held := range names {
		if holder := x.reservedFor(v, held); holder != "" {
			return errForAdmin(name, "has a name of "+holder)
		}
	}
	for _, spelling := range v.LossSpellings(name) {
		for range v.OpenLosses(spelling, "") {
			return errForAdmin(name, "has a decision that a restore lost")
		}
	}
	return g.CheckUnrevoked(v, name)
}

func errForAdmin(name, why string) error {
	return errkind.Conflict.Errorf("%s %s, so only an admin can free the name, with `%s`", display.Name(name), why, display.Shell("fleetpki", "clean", name))
}
