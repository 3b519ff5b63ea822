package authority

import (
	"crypto/x509"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// subjectAfterReplace returns what a token's request is certified as. A host
// that keeps its key is the same machine, and its catalog depends on its
// extensions and alt names. So it keeps them, although the csr_attributes.yaml
// that once asked for them is often long gone.
//
// These refusals are not errToken, after which bootstrap would exit 0 with the old certificate.
func (a *Authority) subjectAfterReplace(use hostUse, host *pb.Host, asked ca.Subject) (ca.Subject, error) {
	cert, _ := x509.ParseCertificate(host.GetCertificate())
	if cert == nil || !ca.SameKey(cert.PublicKey, asked.PublicKey) {
		return asked, nil
	}
	refuse := func(cause string) (ca.Subject, error) {
		return ca.Subject{}, errkind.Conflict.Errorf("%s keeps its key, so it must keep its extensions and alt names, but %s; "+
			"to enrol it with only what it asks for, run `fleetpki clean --kind puppet %[1]s` and try again", asked.Name, cause)
	}
	kept := ca.SubjectOf(cert)
	for _, extension := range asked.Extensions {
		switch i := slices.IndexFunc(kept.Extensions, func(e ca.Extension) bool { return e.OID.Equal(extension.OID) }); {
		case i < 0:
			kept.Extensions = append(kept.Extensions, extension)
		case kept.Extensions[i].Value != extension.Value:
			return refuse("it asks for another value of " + extension.Name())
		}
	}
	if len(asked.AltNames.Plain()) > 0 {
		kept.AltNames = ca.SortAltNames(slices.Concat(kept.AltNames.Plain(), asked.AltNames.Plain()))
	}
	// What a revocation took away, and what a limited admin hands on, is granted afresh.
	if host.GetRevoked() || len(use.token.GetGrant().GetPatterns()) > 0 {
		if kept.HasCLIAuth() {
			return refuse("this token cannot grant pp_cli_auth")
		}
		if err := a.checkTokenGrants(use, kept); err != nil {
			return refuse(err.Error())
		}
	}
	return kept, nil
}
