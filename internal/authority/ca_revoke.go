package authority

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// ToRevoke returns the certificates, in DER, that must be on the CRL of the CA
// above them before the old issuer can be retired.
func (a *Authority) ToRevoke(ctx context.Context, c Caller) ([][]byte, error) {
	if err := c.RequireFullAdmin(); err != nil {
		return nil, err
	}
	_, certs, err := a.unrevoked(ctx, a.Trust(), nil)
	ders := make([][]byte, len(certs))
	for i, cert := range certs {
		ders[i] = cert.Raw
	}
	return ders, err
}

// checkRevoked refuses to retire an issuer that clients would still reach from the root.
func (a *Authority) checkRevoked(ctx context.Context, trust *state.Trust, uploads []*x509.RevocationList) error {
	parent, certs, err := a.unrevoked(ctx, trust, uploads)
	if err != nil || len(certs) == 0 {
		return err
	}
	return errkind.Conflict.Errorf("the CRL of %q must revoke %q (serial %s), or whoever has the old key could still issue under it; "+
		"pass that CA's key with --root-key, or its new CRL with --crl, or retire without revoking by --no-revoke",
		parent.Subject.CommonName, certs[0].Subject.CommonName, ca.ListSerials(certs))
}

// unrevoked finds the highest CA that leaves the bundle with the old issuer, and
// returns its parent and those of its certificates that the parent's newest CRL
// lacks. There are none for a root, which stays.
func (a *Authority) unrevoked(ctx context.Context, trust *state.Trust, uploads []*x509.RevocationList) (parent *x509.Certificate, certs []*x509.Certificate, err error) {
	r := rotationOf(trust)
	if r.stage != pb.Stage_STAGE_ACTIVATED {
		return nil, nil, nil
	}
	path := trust.Chain.Path(r.old)
	stays := slices.IndexFunc(path, func(cert *x509.Certificate) bool { return slices.Contains(trust.Chain.Path(r.new), cert) })
	if stays < 1 {
		return nil, nil, nil
	}
	parent = path[stays]
	// A List of the Trust has no entries.
	newest, err := ca.ParseCRL(trust.Lists[ca.IssuerID(parent)].Raw)
	if err != nil {
		return nil, nil, err
	}
	for _, crl := range uploads {
		if trust.Chain.IssuerOfCRL(crl) == parent && ca.CompareCRLs(crl, newest) > 0 {
			newest = crl
		}
	}
	certs, err = a.certificatesOf(ctx, path[stays-1])
	return parent, slices.DeleteFunc(certs, func(cert *x509.Certificate) bool {
		return !ca.IssuedBy(cert, parent) || a.now().After(cert.NotAfter) || ca.Lists(newest, cert)
	}), err
}

// certificatesOf returns every certificate that the bundle has ever held for a CA's key.
// Each `ca extend` made another, with a serial of its own, and only the log remembers them.
func (a *Authority) certificatesOf(ctx context.Context, current *x509.Certificate) ([]*x509.Certificate, error) {
	certs := []*x509.Certificate{current}
	for after := uint64(0); ; {
		entries, err := state.Read(ctx, a.db, func(v *state.View) []*pb.LogEntry { return v.Entries(after, pageBytes) })
		if err != nil || len(entries) == 0 {
			return certs, err
		}
		for _, entry := range entries {
			after = entry.GetRevision()
			held, err := bundlesIn(entry)
			if err != nil {
				return nil, fmt.Errorf("%w: log entry %d: %w", state.ErrDamaged, after, err)
			}
			for _, cert := range held {
				if ca.IssuerID(cert) == ca.IssuerID(current) && !slices.ContainsFunc(certs, cert.Equal) {
					certs = append(certs, cert)
				}
			}
		}
	}
}

func bundlesIn(entry *pb.LogEntry) (certs []*x509.Certificate, err error) {
	change := &pb.Change{}
	if err := proto.Unmarshal(entry.GetChange(), change); err != nil {
		return nil, err
	}
	for _, record := range change.GetRecords() {
		if chain := record.GetChain(); chain != nil {
			bundle, err := ca.ParseCertificates(chain.GetBundle())
			if err != nil {
				return nil, err
			}
			certs = append(certs, bundle...)
		}
	}
	return certs, nil
}
