//go:build !pam || !cgo || !unix

package login

import "errors"

func openPAM(settings) (checker, error) {
	return nil, errors.New("this fleetpki was built without PAM; use the file or ldap backend, " +
		"or build it with PAM's headers installed and `CGO_ENABLED=1 go build -tags pam ./cmd/fleetpki`")
}
