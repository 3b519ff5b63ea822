package offline

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/hierarchy"
	"github.com/fleetpki/fleetpki/internal/authority/ownnames"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/locate"
)

func (m *puppetImporter) checkSameCA() error {
	trust := m.before.trust
	if trust == nil {
		return locate.ErrNoCA(m.next.Dir)
	}
	if !trust.IssuesLeaves(m.issuerID) || ca.KeyHash(trust.Chain.Root()) != ca.KeyHash(m.source.Chain.Root()) {
		return fmt.Errorf("%s already holds another CA, %q, and this one is %q; import into an empty --dir",
			m.opts.Dir, trust.Issuers[0].Subject.CommonName, m.source.Signer.Subject.CommonName)
	}
	return nil
}

// importCA takes over the bundle, unless the directory has one already.
func (m *puppetImporter) importCA() (err error) {
	source := m.source
	if m.rootKey, err = source.RootKey(); err != nil {
		m.note("root-key", cadir.RootKeyFile, err.Error(), "left out, as serving does not need it")
	}
	if !m.result.Adopted {
		if !bytes.Equal(source.Bundle, m.before.trust.Bundle.PEM) {
			m.note("bundle-differs", cadir.BundleFile, "it differs from the bundle of the same CA here", "kept the one here")
		}
		return nil
	}
	if err := m.extendExpired(); err != nil {
		return err
	}
	for _, cert := range source.Chain.Path(source.Signer) {
		if err := m.checkCA(cert); err != nil {
			return err
		}
	}
	if err := m.checkIssuer(); err != nil {
		return err
	}
	if source.Recoded {
		m.note("bundle-recoded", cadir.BundleFile, "some clients cannot read its encoding or line endings", "served as plain text")
	}
	if source.Chain.Certificates()[0] != source.Signer {
		m.note("bundle-order", cadir.BundleFile, "the signing CA is not first, and agents before Puppet 6 read only the first CRL",
			"served as it is, with the CRLs in the same order")
	}
	if m.rootKey != nil {
		m.result.RootKeyFile = m.next.Dir.RootKey()
	}
	m.write(func(tx *state.Tx) {
		tx.PutChain(&pb.Chain{Bundle: source.Bundle, IssuerIds: []string{m.issuerID}})
		tx.Log(&pb.Event{Action: pb.Action_ACTION_IMPORTED, Detail: commit.Clip(source.Signer.Subject.CommonName, 255)})
	})
	return nil
}

func (m *puppetImporter) checkCA(cert *x509.Certificate) error {
	name := cert.Subject.CommonName
	if m.now.Before(cert.NotBefore) {
		return fmt.Errorf("the CA %q is valid only from %s, so no agent or admin could connect; check this machine's clock, or import then", name, cert.NotBefore.Format(time.RFC3339))
	}
	if !ca.SignsCRLs(cert) {
		m.noteOfCA("no-crl-sign", hierarchy.CRLSignFinding(cert))
	}
	return nil
}

// checkIssuer stops at a CA under which nobody could reach the authority, and names what only current agents refuse.
func (m *puppetImporter) checkIssuer() error {
	chain, signer := m.source.Chain, m.source.Signer
	own := ownnames.Subject(chain, signer, m.result.Names)
	m.result.Names = own.AltNames.Plain()
	own.AltNames = ca.SortAltNames(slices.Concat(m.result.Names, m.opts.Names))
	if err := chain.CheckIssuer(signer, own, m.now); errors.Is(err, ca.ErrNotAllowed) {
		return fmt.Errorf("--name: %w", err)
	} else if err != nil && !errors.Is(err, ca.ErrNoCRLSign) {
		return fmt.Errorf("no agent or admin could connect under the CA %q (%w); have it, and each CA above it, signed again so that they allow TLS servers and clients, put that in %s, and import again",
			signer.Subject.CommonName, err, cadir.BundleFile)
	}
	if len(own.AltNames.DNS) == 0 {
		m.note("name-constraints", cadir.BundleFile, "the CA may certify none of this machine's names", "imported; for agents to reach the authority, import again with a --name that it may")
	}
	for _, weak := range hierarchy.WeakCAFindings(chain, signer) {
		m.noteOfCA("weak-ca", weak)
	}
	return nil
}

// noteOfCA reports now what the authority is going to find once it runs.
func (m *puppetImporter) noteOfCA(code string, f *pb.HealthFinding) {
	m.note(code, cadir.BundleFile, f.GetCause(), "imported; "+f.GetFix())
}

// readCRLs notes the signer's revocations, and returns the CRLs to store for the other CAs.
func (m *puppetImporter) readCRLs() ([]*pb.CRL, error) {
	lists, err := m.source.CRLs()
	lack := fmt.Sprintf("has no CRL signed by %q", m.source.Signer.Subject.CommonName)
	if errors.Is(err, fs.ErrNotExist) {
		lack = "is missing"
	} else if err != nil {
		return nil, err
	}
	newest := m.sortCRLs(lists)
	if err := m.checkNoCRLLost(lists, newest); err != nil {
		return nil, err
	}
	switch m.ownCRL = newest[m.issuerID]; {
	case m.ownCRL == nil && !m.opts.NothingRevoked:
		return nil, &RetryError{Flag: "nothing-revoked", Reason: fmt.Sprintf("%s %s, and only that says what is revoked; "+
			"restore the file from a copy, such as the crl.pem of a compiler; or make sure that this CA has never revoked a host", cadir.CRLFile, lack)}
	case m.ownCRL == nil:
		m.note("no-crl", cadir.CRLFile, "it "+lack, "no host counts as revoked at the source")
	case m.crlExpired(m.ownCRL):
		m.note("crl-expired", cadir.CRLFile, "the signing CA's CRL has expired", "its revocations go into a new one")
	}
	chain, seen := m.source.Chain, map[string]bool{m.issuerID: true}
	if !m.result.Adopted {
		chain = m.before.trust.Chain
	}
	var crls []*pb.CRL
	for _, cert := range chain.Certificates() {
		id := ca.IssuerID(cert)
		if seen[id] || !m.result.Adopted && !m.replacesCRL(id, newest[id]) {
			continue
		}
		seen[id] = true
		der, err := m.ancestorCRL(cert, newest[id])
		if err != nil {
			return nil, err
		}
		crls = append(crls, &pb.CRL{IssuerId: id, Der: der})
	}
	return crls, nil
}

// checkNoCRLLost stops at a CA whose only lists have signatures that we cannot check.
// Treating those as missing would bring back whatever they revoke.
func (m *puppetImporter) checkNoCRLLost(lists []*x509.RevocationList, newest map[string]*x509.RevocationList) error {
	for _, cert := range m.source.Chain.Certificates() {
		for _, list := range lists {
			if cause := ca.UnverifiableCRL(list); cause != nil && newest[ca.IssuerID(cert)] == nil && ca.SameName(list.RawIssuer, cert.RawSubject) {
				return fmt.Errorf("%s: the CRL of %q cannot be checked (%w); have that CA sign it again with SHA-256, and import again", cadir.CRLFile, cert.Subject.CommonName, cause)
			}
		}
	}
	return nil
}

// sortCRLs returns each CA's newest list. Every list of the signer counts for revocations.
func (m *puppetImporter) sortCRLs(lists []*x509.RevocationList) map[string]*x509.RevocationList {
	newest := map[string]*x509.RevocationList{}
	for _, list := range lists {
		issuer := m.source.Chain.IssuerOfCRL(list)
		if issuer == nil {
			m.note("foreign", cadir.CRLFile, fmt.Sprintf("no CA of the bundle signed the CRL of %q", list.Issuer.CommonName), "skipped")
			continue
		}
		id := ca.IssuerID(issuer)
		if newest[id] == nil || ca.CompareCRLs(list, newest[id]) > 0 {
			newest[id] = list
		}
		for i := range list.RevokedCertificateEntries {
			entry := &list.RevokedCertificateEntries[i]
			if id == m.issuerID && entry.SerialNumber.Sign() < 0 {
				m.note("negative-serial", cadir.CRLFile, fmt.Sprintf("it revokes the serial %#x, which fleetpki's CRLs cannot list", entry.SerialNumber),
					"authorities and frontends refuse that certificate; a compiler that is reached directly takes it until it expires, or this CA is retired")
			}
			if serial := string(entry.SerialNumber.Bytes()); id == m.issuerID && m.revoked[serial] == nil && entry.SerialNumber.Sign() >= 0 && entry.SerialNumber.BitLen() <= state.MaxSerialBits {
				m.revoked[serial] = entry
			}
		}
	}
	return newest
}

func (m *puppetImporter) crlExpired(list *x509.RevocationList) bool {
	return !list.NextUpdate.IsZero() && m.now.After(list.NextUpdate)
}

// crlFault says why a list cannot be served as it is, if it cannot.
func (m *puppetImporter) crlFault(list *x509.RevocationList) string {
	if list == nil {
		return "is missing"
	}
	if m.crlExpired(list) {
		return "expired on " + list.NextUpdate.Format(time.DateOnly)
	}
	if list.NextUpdate.IsZero() {
		return "has no end date, which Java demands"
	}
	return ""
}

func (m *puppetImporter) replacesCRL(id string, list *x509.RevocationList) bool {
	trust := m.before.trust
	return !trust.IssuesLeaves(id) && m.crlFault(list) == "" && ca.CompareCRLs(list, trust.Lists[id].RevocationList) > 0
}

// ancestorCRL returns a list that agents accept: they check every link of the chain.
func (m *puppetImporter) ancestorCRL(cert *x509.Certificate, list *x509.RevocationList) ([]byte, error) {
	subject, fault := fmt.Sprintf("the CRL of %q", cert.Subject.CommonName), m.crlFault(list)
	if fault == "" {
		if m.now.Before(list.ThisUpdate) {
			m.note("not-yet-valid", cadir.CRLFile, subject+" is valid only from "+list.ThisUpdate.Format(time.RFC3339), "imported; check this machine's clock")
		}
		if err := m.source.Chain.CheckCRL(list, list.ThisUpdate); err != nil {
			return nil, fmt.Errorf("%s: %s %w", cadir.CRLFile, subject, err)
		}
		return list.Raw, nil
	}
	if m.rootKey == nil || !ca.SameKey(cert.PublicKey, m.rootKey.Public()) {
		return nil, fmt.Errorf("%s %s, and agents need one for every CA; append a current one to %s, or, for the root, supply its key as %s",
			subject, fault, cadir.CRLFile, cadir.RootKeyFile)
	}
	root, err := ca.NewIssuer(cert, m.rootKey)
	if err != nil {
		return nil, err
	}
	m.note("ancestor-crl", cadir.CRLFile, subject+" "+fault, "signed a new one with "+cadir.RootKeyFile)
	return root.ResignCRL(cmp.Or(list, &x509.RevocationList{}), m.now)
}

// importCRLs stores the ancestors' lists, and signs the signer's so that it follows both histories.
func (m *puppetImporter) importCRLs(ctx context.Context, crls []*pb.CRL) error {
	previous, due := m.ownCRL, m.result.Adopted || m.result.Revocations > 0
	if !m.result.Adopted {
		held := m.before.trust.Lists[m.issuerID].RevocationList
		if previous != nil && previous.Number != nil && ca.CompareCRLs(previous, held) > 0 {
			due = true
		} else {
			previous = held
		}
	}
	if err := m.flush(ctx); err != nil {
		return err
	}
	if due && !m.opts.DryRun {
		own, err := m.signOwnCRL(ctx, previous)
		if err != nil {
			return err
		}
		crls = append(crls, own)
	}
	if due || len(crls) > 0 {
		m.write(func(tx *state.Tx) { tx.PutCRLs(crls...) })
	}
	return m.flush(ctx)
}

func (m *puppetImporter) signOwnCRL(ctx context.Context, previous *x509.RevocationList) (*pb.CRL, error) {
	issuer, err := ca.NewIssuer(m.source.Signer, m.source.Key)
	if err != nil {
		return nil, err
	}
	if err := m.next.open(ctx); err != nil {
		return nil, err
	}
	crl := &pb.CRL{IssuerId: m.issuerID}
	return crl, m.next.db.View(ctx, func(v *state.View) (err error) {
		crl.Revision = v.Head().Revision
		crl.Der, err = issuer.SignCRL(slices.Collect(v.Revocations(m.issuerID)), previous, m.now)
		return err
	})
}

// extendExpired signs the expired CAs above the hosts again, if the operator agrees.
// Only their end changes, since the hosts' certificates may name their serials.
func (m *puppetImporter) extendExpired() error {
	source := m.source
	expired := slices.DeleteFunc(source.Chain.Path(source.Signer), func(cert *x509.Certificate) bool { return m.now.Before(cert.NotAfter) })
	if len(expired) == 0 {
		return nil
	}
	root, key := source.Chain.Root(), m.rootKey
	if ca.SameKey(root.PublicKey, source.Key.Public()) {
		key = source.Key
	}
	// An expired issuer can sign nothing, so the advice begins at the top.
	slices.Reverse(expired)
	for _, cert := range expired {
		if ca.KeyHash(cert) != ca.KeyHash(root) && !ca.IssuedBy(cert, root) {
			return fmt.Errorf("%s; %s", expiryOf(cert), signAgainAdvice(cert, source.Chain))
		}
	}
	if key == nil {
		return &RetryError{Flag: "extend", Reason: fmt.Sprintf("%s, and the source has no usable key of the root; %s; or add the root's key to the source, unencrypted, as %s",
			expiryOf(expired[0]), signAgainAdvice(expired[0], source.Chain), cadir.RootKeyFile)}
	}
	if !m.opts.Extend {
		return &RetryError{Flag: "extend", Reason: expiryOf(expired[0]) + "; agree that the import signs it again, which keeps the hosts' certificates valid"}
	}
	issuer, err := ca.NewIssuer(root, key)
	if err != nil {
		return err
	}
	// A root that is still valid stays as the hosts have it.
	ttl := root.NotAfter.Sub(m.now)
	if ttl <= 0 {
		ttl = intermediateTTL
	}
	issuer, extended, err := issuer.Extend(expired, m.now, ttl)
	if err != nil {
		return err
	}
	for _, cert := range expired {
		m.note("extended", cadir.BundleFile, fmt.Sprintf("the CA %q expired on %s", cert.Subject.CommonName, cert.NotAfter.Format(time.DateOnly)),
			fmt.Sprintf("signed again until %s; a host cannot fetch that with its expired copy, so put %s in place of each host's certs/ca.pem", m.now.Add(ttl).UTC().Format(time.DateOnly), m.next.Dir.Bundle()))
	}
	return source.Replace(append(extended, issuer.Certificate()))
}

func expiryOf(cert *x509.Certificate) string {
	return fmt.Sprintf("the CA %q expired on %s, so no agent or admin could connect", cert.Subject.CommonName, cert.NotAfter.Format(time.DateOnly))
}

// signAgainAdvice is for whoever holds the key above cert. OpenSSL signs a certificate
// that is not self-signed only by way of a request, which loses the key identifier.
func signAgainAdvice(cert *x509.Certificate, chain *ca.Chain) string {
	command := "openssl x509 -in EXPIRED.pem -signkey ITS.key"
	if ca.KeyHash(cert) != ca.KeyHash(chain.Root()) {
		command += " -x509toreq -copy_extensions copyall | openssl x509 -req -copy_extensions copyall -CA ISSUER.pem -CAkey ISSUER.key"
		if len(cert.SubjectKeyId) > 0 {
			command += fmt.Sprintf(" -extfile <(echo subjectKeyIdentifier=%X)", cert.SubjectKeyId)
		}
	}
	return fmt.Sprintf("have it signed again with the same serial, key identifier and extensions, as `%s -set_serial %#x -days 3650` does, and put that in its place in %s",
		command, cert.SerialNumber, cadir.BundleFile)
}
