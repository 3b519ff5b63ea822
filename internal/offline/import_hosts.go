package offline

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/ownnames"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/internal/state"
)

// importCertificates leaves misnamed files to the end, so that a spare copy never displaces the real one.
func (m *puppetImporter) importCertificates(ctx context.Context) error {
	files, err := m.source.Files(cadir.SignedDir)
	if err != nil {
		return err
	}
	total, done := len(files), 0
	for i := 0; i < len(files); i++ {
		cert, written, err := m.source.Certificate(files[i])
		switch {
		case err != nil && cert != nil && m.namesSigner(cert):
			err = m.keepSerialOnly(string(files[i]), files[i].Name(), cert, err)
		case err != nil:
			err = m.skipFile(files[i], "unreadable", err)
		case i < total && cert.Subject.CommonName != files[i].Name():
			files = append(files, files[i])
			continue
		default:
			err = m.importCertificate(files[i], cert, written)
		}
		if done++; err == nil {
			err = m.advance(ctx, "certificates", done, total)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// skipFile reports a bad file. One that this user may not read is not bad, and stops the import.
func (m *puppetImporter) skipFile(file cadir.File, code string, cause error) error {
	if errors.Is(cause, fs.ErrPermission) {
		return fmt.Errorf("%s: %w", file, cause)
	}
	m.note(code, string(file), cause.Error(), "skipped")
	return nil
}

func (m *puppetImporter) importCertificate(file cadir.File, cert *x509.Certificate, written time.Time) error {
	subject, name, serial := string(file), cert.Subject.CommonName, cert.SerialNumber.Bytes()
	issuer := m.source.Chain.IssuerOf(cert)
	own := issuer != nil && ca.IssuerID(issuer) == m.issuerID
	if issuer != nil && slices.ContainsFunc(cert.URIs, peerid.Reserved) {
		if err := m.checkRoleClaim(subject, cert, own); err != nil || !own || m.isMemberSerial(serial) {
			return err
		}
	}
	if cause := ca.Unverifiable(cert); m.namesSigner(cert) && (cause != nil || cert.SerialNumber.Sign() < 0) {
		return m.keepSerialOnly(subject, name, cert, cause)
	}
	if !own || m.source.Chain.Find(ca.IssuerID(cert)) != nil {
		m.note("foreign", subject, fmt.Sprintf("it is not a host's certificate with a sound signature of this CA; it names %q as its issuer", cert.Issuer.CommonName), "skipped")
		return nil
	}
	issuance, refused := m.issuanceOf(subject, name, cert)
	if m.canBeHost(file, cert) && !refused {
		m.remarkOn(subject, cert, issuance)
		m.mergeCertificate(subject, cert, issuance.GetRevocation(), written)
	}
	m.putSerial(subject, issuance)
	return nil
}

// issuanceOf returns the record of a certificate of the signer, and whether its name was refused here.
func (m *puppetImporter) issuanceOf(subject, name string, cert *x509.Certificate) (_ *pb.Issuance, refused bool) {
	issuance := state.NewIssuance(cert, m.source.Signer, holderGrant(name))
	issuance.Revocation = m.revocationOf(issuance.GetSerial())
	return issuance, m.revokeIfRefusedHere(subject, issuance)
}

// namesSigner reports whether a certificate says that it is a leaf of the signer, whatever its signature.
func (m *puppetImporter) namesSigner(cert *x509.Certificate) bool {
	signer := m.source.Signer
	return ca.SameName(cert.RawIssuer, signer.RawSubject) && ca.PointsAt(cert, signer) && m.source.Chain.Find(ca.IssuerID(cert)) == nil
}

// keepSerialOnly is for a certificate that we cannot check. The fleet's own
// programs may take it, so its name must stay taken, and revoking that must reach it.
func (m *puppetImporter) keepSerialOnly(subject, name string, cert *x509.Certificate, cause error) error {
	if cert.SerialNumber.Sign() < 0 {
		return fmt.Errorf("%s: its serial is negative, so fleetpki could not revoke it; run `puppetserver ca clean` for it, and import again", subject)
	}
	m.note("unreadable", subject, cause.Error(), "only its serial is recorded, which keeps its name taken; clean the name and enrol the host again")
	issuance, _ := m.issuanceOf(subject, name, cert)
	m.putSerial(subject, issuance)
	return nil
}

func (m *puppetImporter) isMemberSerial(serial []byte) bool {
	grant := m.before.issuance(serial).GetGrant()
	return grant != nil && grant.GetRole() != pb.Role_ROLE_AGENT
}

// checkRoleClaim stops at a certificate that could pass for the authority.
// Revoking it quietly would not do: a client that is yet to join has no CRL.
func (m *puppetImporter) checkRoleClaim(subject string, cert *x509.Certificate, own bool) error {
	const cause = "it has a URI name that is reserved for fleetpki's own certificates"
	serial := cert.SerialNumber.Bytes()
	switch {
	case own && m.isMemberSerial(serial):
		m.note("reserved-uri", subject, cause, "skipped, as this authority issued it")
	case m.now.After(cert.NotAfter) || own && m.revocationOf(serial) != nil:
		m.note("reserved-uri", subject, cause, "it is expired or revoked; see that its key is destroyed")
	default:
		return fmt.Errorf("%s: %s, so its holder could pass for the authority; destroy its key, revoke it with `puppetserver ca clean`, and import again", subject, cause)
	}
	return nil
}

// canBeHost reports whether a certificate may be the one that is served for its name.
func (m *puppetImporter) canBeHost(file cadir.File, cert *x509.Certificate) bool {
	const serialOnly = "only its serial is recorded, and revoking its name reaches it"
	subject, name := string(file), cert.Subject.CommonName
	invalid := ca.CheckName(name)
	if invalid != nil && !ca.CanHaveName(name) {
		m.note("invalid-name", subject, invalid.Error(), serialOnly)
		return false
	}
	if cert.IsCA {
		m.note("subordinate-ca", subject, "it is a CA, and can sign certificates that the whole fleet trusts", serialOnly)
		return false
	}
	if m.signed[name] {
		m.note("name-mismatch", subject, "it certifies "+name+", which has another file", serialOnly)
		return false
	}
	if name != file.Name() {
		m.note("name-mismatch", subject, "it certifies "+name, "imported under that name")
	}
	if invalid != nil {
		m.note("invalid-name", subject, invalid.Error(), "imported, but it cannot be renewed; enrol the host under another certname before it expires")
	}
	m.signed[name] = true
	return true
}

// remarkOn reports what an operator should know of a certificate that is not revoked.
func (m *puppetImporter) remarkOn(subject string, cert *x509.Certificate, issuance *pb.Issuance) {
	switch {
	case issuance.GetRevocation() != nil:
		return
	case m.now.After(cert.NotAfter):
		m.note("expired", subject, "it expired on "+cert.NotAfter.Format(time.DateOnly), "imported; it can renew until the renewal grace is over, and then its name is freed")
		return
	case m.now.Before(cert.NotBefore):
		m.note("not-yet-valid", subject, "it is valid only from "+cert.NotBefore.Format(time.RFC3339), "imported; check this machine's clock")
	}
	if ca.SignedWithSHA1(cert) {
		m.note("sha1", subject, "it is signed with SHA-1, which fleetpki's listeners refuse from a client", "imported; clean the name and enrol the host again")
	}
	// Java takes the CRL for the issuer's, but looks its entries up under the name as it is written.
	if cert.Issuer.String() != m.source.Signer.Subject.String() {
		m.note("issuer-spelling", subject, "it has the CA's name with other capitals or spaces, so Java would not find it on a CRL",
			"imported; enrol the host again, or a Puppet Server that ends TLS itself may serve it after it is revoked")
	}
	holder := ca.SubjectOf(cert)
	if holder.HasCLIAuth() {
		m.note("cli-auth", subject, "it has pp_cli_auth", "imported; its holder is an admin of the Puppet CA API until it is revoked")
	}
	if m.source.Signer.Subject.CommonName == "Puppet CA: "+holder.Name || holder.HasCLIAuth() && slices.Contains(cert.DNSNames, "puppet") {
		names := slices.Concat(m.result.ServerNames, []string{holder.Name}, holder.AltNames.Plain())
		m.result.ServerNames = ownnames.Missing(m.result.Names, slices.DeleteFunc(names, func(name string) bool { return ca.CheckAltName(name) != nil }))
	}
}

// mergeCertificate makes cert its name's current one, unless that would undo a decision made here.
func (m *puppetImporter) mergeCertificate(subject string, cert *x509.Certificate, revocation *pb.Revocation, written time.Time) {
	name := cert.Subject.CommonName
	held := m.before.Host(name)
	switch {
	case bytes.Equal(held.GetCertificate(), cert.Raw):
		if revocation == nil || held.GetRevoked() {
			return
		}
	case len(m.before.actionsOn(name, cert.Raw)) > 0 || m.before.issuance(cert.SerialNumber.Bytes()).GetRevocation() != nil:
		m.note("decided-here", subject, "it has been revoked, cleaned or replaced here", "kept the decision")
		m.keepHeld(held)
		return
	case !m.givesWay(held, cert):
		m.note("decided-here", subject, name+" has a certificate here that is newer, or was signed here", "kept that one; revoking the name reaches both")
		m.keepHeld(held)
		return
	}
	m.putHost(cert, revocation, written)
}

// keepHeld still lets the source revoke the certificate that stays.
func (m *puppetImporter) keepHeld(held *pb.Host) {
	cert, err := x509.ParseCertificate(held.GetCertificate())
	if err == nil && !held.GetRevoked() && m.revoked[string(cert.SerialNumber.Bytes())] != nil {
		m.putHost(cert, m.revocationOf(cert.SerialNumber.Bytes()), time.Time{})
	}
}

// givesWay reports whether the source has the last word on what a name holds here.
func (m *puppetImporter) givesWay(held *pb.Host, cert *x509.Certificate) bool {
	current, err := x509.ParseCertificate(held.GetCertificate())
	if err != nil || m.revoked[string(current.SerialNumber.Bytes())] != nil {
		return true
	}
	return !cert.NotBefore.Before(current.NotBefore) && slices.Contains(m.before.actionsOn(held.GetName(), current.Raw), pb.Action_ACTION_IMPORTED)
}

// since returns when a host reached its state. A file's time is the more exact,
// but counts only where it fits the signed one, since copying changes it.
func (m *puppetImporter) since(cert *x509.Certificate, revocation *pb.Revocation, written time.Time) *timestamppb.Timestamp {
	stated, slack := ca.SignedAt(cert.NotBefore), time.Minute
	if revocation != nil {
		// A backdated CRL gives its own date to every later revocation.
		if stated = revocation.GetTime().AsTime(); m.ownCRL != nil && stated.Equal(m.ownCRL.ThisUpdate) {
			slack += ca.Backdate
		}
	}
	if written.After(stated) && written.Sub(stated) < slack {
		return timestamppb.New(written)
	}
	return timestamppb.New(stated)
}

func (m *puppetImporter) putHost(cert *x509.Certificate, revocation *pb.Revocation, written time.Time) {
	name := cert.Subject.CommonName
	host := &pb.Host{Name: name, Certificate: cert.Raw, Revoked: revocation != nil, Since: m.since(cert, revocation, written)}
	if host.GetRevoked() {
		m.result.Revoked++
	} else {
		m.result.Signed++
	}
	event := importEvent(name, cert.Raw)
	event.Serial = state.FormatSerial(cert.SerialNumber.Bytes())
	held := m.before.Host(name)
	known := bytes.Equal(held.GetCertificate(), cert.Raw)
	if known {
		host.RequestDigest = held.GetRequestDigest()
	}
	m.write(func(tx *state.Tx) {
		if tx.PutHost(host); !known {
			tx.Log(event)
		}
	})
}

func (m *puppetImporter) importRequests(ctx context.Context) error {
	files, err := m.source.Files(cadir.RequestsDir)
	if err != nil {
		return err
	}
	for i, file := range files {
		request, arrived, err := m.source.Request(file)
		if err != nil {
			err = m.skipFile(file, "bad-request", err)
		} else {
			m.mergeRequest(string(file), request, arrived)
		}
		if err == nil {
			err = m.advance(ctx, "requests", i+1, len(files))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (m *puppetImporter) mergeRequest(subject string, request *ca.Request, arrived time.Time) {
	name := request.Name
	held := m.before.Host(name)
	// The source has cleaned a name if it has revoked the certificate and has no file for it.
	cleaned := len(held.GetCertificate()) > 0 && m.revoked[string(m.before.latest(name).GetSerial())] != nil
	switch {
	case m.signed[name]:
		m.note("signed-and-requested", subject, name+" also has a certificate", "kept the certificate; to let the host ask again, clean the name")
	case held.GetRequest() != nil && state.HostFingerprint(held) == ca.Fingerprint(request.DER):
	case len(m.before.actionsOn(name, request.DER)) > 0:
		m.note("decided-here", subject, "it has been signed, rejected or cleaned here", "kept the decision")
	case held != nil && !cleaned:
		m.note("decided-here", subject, name+" has another request or a certificate here", "kept that one")
	default:
		m.result.Requested++
		m.write(func(tx *state.Tx) {
			tx.PutHost(&pb.Host{Name: name, Request: &pb.Request{Der: request.DER}, Since: timestamppb.New(arrived)})
			tx.Log(importEvent(name, request.DER))
		})
	}
}
