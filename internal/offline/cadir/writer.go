package cadir

import (
	"bufio"
	"bytes"
	"crypto"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"math/big"
	"os"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	dirMode    = 0o750
	keyMode    = 0o640
	publicMode = 0o644
	// serialGap clears the serials that an earlier Puppet CA used and left no trace of.
	serialGap = 0x10000
)

// Writer builds a CA directory beside its destination, which appears whole at
// Commit or not at all. PutCA comes first.
type Writer struct {
	tree      *durable.Tree
	inventory *os.File
	lines     *bufio.Writer
	order     []*x509.Certificate // the CAs, signer first
	highest   int64
}

// Create starts a CA directory at path, which must be new or empty. The caller must Close the Writer.
func Create(path string) (*Writer, error) {
	tree, err := durable.NewTree(path)
	if err != nil {
		return nil, err
	}
	w := &Writer{tree: tree}
	if err := w.prepare(); err != nil {
		return nil, errors.Join(err, w.Close())
	}
	return w, nil
}

func (w *Writer) prepare() (err error) {
	if w.inventory, err = os.Create(w.tree.Path(InventoryFile)); err != nil {
		return err
	}
	w.lines = bufio.NewWriter(w.inventory)
	return errors.Join(durable.MkdirAll(w.tree.Path(SignedDir), dirMode, nil), durable.MkdirAll(w.tree.Path(RequestsDir), dirMode, nil))
}

func (w *Writer) put(name string, data []byte, mode fs.FileMode) {
	w.tree.Put(w.tree.Path(name), data, mode, time.Time{})
}

// PutCA writes the bundle, and the key of the CA in it that signs.
func (w *Writer) PutCA(bundle []byte, key crypto.Signer) error {
	rsaKey, ok := key.(*rsa.PrivateKey)
	if !ok {
		return fmt.Errorf("this CA's key is %s, and Puppet Server signs only with RSA, so it cannot take this CA over; first rotate to an RSA key, beginning with `fleetpki ca rotate publish --key-type %s`", ca.KeyTypeOf(key.Public()), ca.RSA4096)
	}
	certs, err := ca.ParseCertificates(bundle)
	if err != nil {
		return err
	}
	signer := slices.IndexFunc(certs, func(cert *x509.Certificate) bool { return ca.SameKey(cert.PublicKey, key.Public()) })
	if signer < 0 {
		return errors.New("the signing key fits no certificate of the bundle")
	}
	if certs[signer].PublicKeyAlgorithm != x509.RSA {
		return errors.New("this CA's key is for RSA-PSS alone, with which Puppet Server does not sign; move to another with `fleetpki ca rotate publish` first")
	}
	w.order = slices.Concat(certs[signer:signer+1], certs[:signer], certs[signer+1:])
	// Puppet Server takes the first certificate for its own, and Java stumbles over a byte order mark.
	if signer > 0 || !bytes.Equal(bundle, textfile.Normalize(bundle)) {
		bundle = ca.EncodeCertificates(w.order...)
	}
	for _, cert := range certs {
		w.Reserve(cert.SerialNumber)
	}
	w.put(BundleFile, bundle, publicMode)
	w.put(KeyFile, pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(rsaKey)}), keyMode)
	w.put("ca_pub.pem", pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: certs[signer].RawSubjectPublicKeyInfo}), publicMode)
	return nil
}

// PutCertificate writes a host's certificate, given in DER.
func (w *Writer) PutCertificate(name string, der []byte, since time.Time) error {
	return w.putHost(SignedDir, name, ca.EncodeCertificate(der), since)
}

// PutRequest writes a waiting request, given in DER.
func (w *Writer) PutRequest(name string, der []byte, arrived time.Time) error {
	return w.putHost(RequestsDir, name, ca.EncodeRequest(der), arrived)
}

func (w *Writer) putHost(dir, name string, text []byte, written time.Time) error {
	if !ca.CanHaveName(name) {
		return ca.CheckName(name)
	}
	// Nothing but the file's time says exactly when the host reached its state.
	w.tree.Put(w.tree.Path(dir, name+".pem"), text, publicMode, written)
	return nil
}

// PutLine adds to the inventory, and reserves the line's serial.
func (w *Writer) PutLine(line Line) {
	w.Reserve(line.Serial)
	fmt.Fprintln(w.lines, line) // Commit's Flush reports a failure.
}

// Reserve keeps Puppet Server from using a serial again.
func (w *Writer) Reserve(serial *big.Int) {
	if serial.BitLen() <= state.CounterBits {
		w.highest = max(w.highest, serial.Int64())
	}
}

// Commit writes the CRLs, given in DER by ca.IssuerID, and moves the directory into place.
func (w *Writer) Commit(crls map[string][]byte) error {
	var lists []byte
	for _, cert := range w.order {
		der := crls[ca.IssuerID(cert)]
		if der == nil {
			return fmt.Errorf("there is no CRL for the CA %q", cert.Subject.CommonName)
		}
		lists = append(lists, ca.EncodeCRL(der)...)
	}
	w.put(CRLFile, lists, publicMode)
	// A server with enable-infra-crl does not start without these. The full list is a safe short one.
	w.put("infra_crl.pem", lists, publicMode)
	w.put("infra_inventory.txt", nil, publicMode)
	w.put("infra_serials", nil, publicMode)
	w.put(SerialFile, fmt.Appendf(nil, "%04X", w.highest+serialGap), publicMode)
	if err := errors.Join(w.lines.Flush(), w.inventory.Chmod(publicMode), w.inventory.Sync(), w.inventory.Close()); err != nil {
		return err
	}
	return w.tree.Commit(dirMode)
}

// Close removes whatever was not committed, the key included.
func (w *Writer) Close() error {
	_ = w.inventory.Close()
	return w.tree.Close()
}
