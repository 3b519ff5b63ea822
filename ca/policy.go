package ca

import (
	"fmt"
	"strings"
)

// Policy says which of the risky parts of a request may be signed. The zero
// Policy allows none.
type Policy struct {
	// AltNames let a certificate pass for other servers, such as "puppet".
	AltNames bool
	// AuthorizationExtensions can match rules in Puppet's auth.conf.
	AuthorizationExtensions bool
}

// Check returns an ErrNotAllowed if s asks for more than p grants.
func (p Policy) Check(s Subject) error {
	if others := s.AltNames.Besides(s.Name).Labelled(); len(others) > 0 && !p.AltNames {
		return fmt.Errorf("%w: %s asks for the alt names %s, with which it could pass for those servers; if that is right, run `fleetpki sign --allow-alt-names %[2]s`",
			ErrNotAllowed, s.Name, strings.Join(others, ", "))
	}
	for _, extension := range s.Extensions {
		if extension.IsAuthorization() && !p.AuthorizationExtensions {
			return fmt.Errorf("%w: %s asks for the authorization extension %s; reject it, or start the authority with --allow-authorization-extensions",
				ErrNotAllowed, s.Name, extension.Name())
		}
	}
	return nil
}
