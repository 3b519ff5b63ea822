package mirror

import (
	"bytes"
	"crypto/x509"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// driftFade is how long the report tells of a repair.
const driftFade = time.Hour

// bundleFile is what ca.pem, or a CA directory's certificate, holds.
type bundleFile struct {
	text  []byte
	certs []*x509.Certificate
	// ours counts the certificates that are in the chain, or once were.
	ours int
}

func readBundle(path string, chain *ca.Chain) (b bundleFile, err error) {
	b.text, err = read(path)
	b.certs, _ = ca.ParseCertificates(b.text)
	for _, cert := range b.certs {
		if chain.Find(ca.IssuerID(cert)) != nil || chain.IssuerOf(cert) != nil {
			b.ours++
		}
	}
	return b, err
}

// stray reports whether the file trusts another CA and not this one.
func (b bundleFile) stray() bool { return len(b.certs) > 0 && b.ours == 0 }

// crlFile is what crl.pem holds.
type crlFile struct {
	text []byte
	// foreign are the lists that no CA of the chain signed.
	foreign []*x509.RevocationList
	// fault says what is wrong with the text, if anything, and worthKeeping that it is someone else's.
	fault        string
	worthKeeping bool
}

// syncTrust installs ca.pem and crl.pem. Each CA's list is there before the CA is, and until it has gone.
func (m *Mirror) syncTrust(trust *state.Trust, bundle bundleFile) error {
	held, err := m.readCRLs(trust, bundle)
	if err != nil {
		return err
	}
	if held.worthKeeping {
		if err := m.keep(m.dir.crls(), held.text); err != nil {
			return err
		}
	}
	if held.fault != "" && m.installed != nil {
		if err := m.reloader.ledger.noteRepair(); err != nil {
			m.opts.Logger.Warn("cannot note that crl.pem needed repair, so reload the compiler if this frontend stops now", "cause", err)
		}
	}
	want, onDisk := m.newestCRLs(trust), held.text
	if !bytes.Equal(bundle.text, trust.Bundle.PEM) {
		both := slices.Clone(want)
		for _, list := range held.foreign {
			both = append(both, ca.EncodeCRL(list.Raw)...)
		}
		if _, err := m.dir.install(m.dir.file(m.dir.crls(), both, publicMode), onDisk); err != nil {
			return err
		}
		onDisk = both
	}
	ours := len(bundle.certs) > 0 && bundle.ours == len(bundle.certs) || bytes.HasPrefix(trust.Bundle.PEM, bundle.text)
	if err := m.replace(m.dir.bundle(), bundle.text, trust.Bundle.PEM, publicMode, !ours); err != nil {
		return err
	}
	changed, err := m.dir.install(m.dir.file(m.dir.crls(), want, publicMode), onDisk)
	if err != nil {
		return err
	}
	if changed && bytes.Equal(onDisk, want) && bytes.Equal(m.installed, want) {
		held.fault = "was given another mode or owner"
	}
	// At the start, only another CA's list beside our own bundle is a surprise.
	if held.fault != "" && (m.installed != nil || held.worthKeeping && !bundle.stray()) {
		m.problems.Note(driftCheck, "crl.pem", fmt.Errorf("%s %s, and was repaired", m.dir.crls(), held.fault), driftFade)
	}
	m.installed = want
	return nil
}

// readCRLs judges crl.pem, and remembers each list in it that is ahead of the replica.
func (m *Mirror) readCRLs(trust *state.Trust, bundle bundleFile) (held crlFile, err error) {
	if held.text, err = read(m.dir.crls()); err != nil {
		return held, err
	}
	if m.installed != nil && bytes.Equal(held.text, m.installed) {
		return held, nil
	}
	lists, _ := ca.ParseCRLs(held.text)
	var stale bool
	for _, list := range lists {
		issuer := trust.Chain.IssuerOfCRL(list)
		if issuer == nil {
			held.foreign = append(held.foreign, list)
			held.worthKeeping = held.worthKeeping || bundle.ours < len(bundle.certs) || !signedByAny(list, bundle.certs)
			continue
		}
		stale = m.remember(trust, issuer, list) || stale
	}
	switch {
	case held.worthKeeping:
		held.fault = "was overwritten with another CA's list"
	case len(held.text) == 0:
		held.fault = "was emptied or deleted"
	case len(lists) == 0 && !bytes.HasPrefix(m.installed, held.text):
		held.fault, held.worthKeeping = "was overwritten with something that is no CRL", true
	case len(lists) < len(trust.Lists):
		held.fault = "was cut short"
	case stale:
		held.fault = "was overwritten with an older list"
	}
	return held, nil
}

func signedByAny(list *x509.RevocationList, certs []*x509.Certificate) bool {
	return slices.ContainsFunc(certs, func(cert *x509.Certificate) bool { return ca.CRLSignedBy(list, cert) })
}

// remember keeps the newest list of an issuer, and reports whether this one is older.
// The compiler would accept a rollback, and its own agent may fetch a list before the replica has it.
func (m *Mirror) remember(trust *state.Trust, issuer *x509.Certificate, list *x509.RevocationList) (older bool) {
	id := ca.IssuerID(issuer)
	if known := m.newest[id]; known != nil {
		older = ca.CompareCRLs(list, known) < 0
		// The authority numbers its own lists and dates them a day back, so the date
		// of an unnumbered one from before an import must not keep them out.
		if (list.Number == nil) != (known.Number == nil) && trust.IssuesLeaves(id) {
			older = list.Number == nil
		}
	}
	if !older {
		m.newest[id] = &x509.RevocationList{Raw: list.Raw, Number: list.Number, ThisUpdate: list.ThisUpdate}
	}
	return older
}

func (m *Mirror) newestCRLs(trust *state.Trust) (text []byte) {
	for _, cert := range trust.Chain.Certificates() {
		id := ca.IssuerID(cert)
		m.remember(trust, cert, trust.Lists[id].WithRaw())
		text = append(text, ca.EncodeCRL(m.newest[id].Raw)...)
	}
	return text
}

// replace installs want in place of held, which it first keeps with worthKeeping.
func (m *Mirror) replace(path string, held, want []byte, mode fs.FileMode, worthKeeping bool) error {
	differs := !bytes.Equal(held, want)
	if worthKeeping && differs && len(held) > 0 {
		if err := m.keep(path, held); err != nil {
			return err
		}
	}
	_, err := m.dir.install(m.dir.file(path, want, mode), held)
	if err == nil && differs {
		m.opts.Logger.Info("wrote a file of the compiler's", "path", path)
	}
	return err
}

func (m *Mirror) keep(path string, text []byte) error {
	kept, err := m.dir.aside().Copy(path, text)
	if err == nil {
		m.opts.Logger.Warn("set a file of the compiler's aside", "path", path, "kept_as", kept)
	}
	return err
}

// checkCADir looks at the place where Puppet kept its CA before version 7. A stray
// CA is moved only at the start: later on, a compiler may be in the midst of making one.
func (m *Mirror) checkCADir(chain *ca.Chain, starting bool) error {
	path := m.dir.join("ca")
	legacy, _ := readBundle(m.dir.join("ca", "ca_crt.pem"), chain)
	var copied, own error
	switch {
	case len(legacy.certs) == 0:
	case !legacy.stray():
		copied = errkind.WithFix("disable its CA service in services.d/ca.cfg, then move that directory to a safe place", "%s is a copy of this CA, and a compiler needs none", path)
	case !starting:
		own = errkind.WithFix("disable its CA service in services.d/ca.cfg, then move that directory away", "%s holds a CA that the compiler made for itself", path)
	}
	m.problems.Set(caCopyCheck, copied)
	m.problems.Set(ownCACheck, own)
	if !legacy.stray() || !starting {
		return nil
	}
	moved, err := m.dir.aside().Move(path)
	if err == nil {
		m.opts.Logger.Warn("set a stray CA's directory aside; disable the compiler's CA service, or it will make another", "path", path, "kept_as", moved)
	}
	return err
}
