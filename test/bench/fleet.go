//go:build linux

package main

import (
	"cmp"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"log"
	"math/big"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
)

// retiredHosts matches every second host of a fleet, from the second on.
const retiredHosts = "*.retired.test"

var waitingNames = []string{"a.waiting.test", "b.waiting.test", "c.waiting.test", "d.waiting.test", "e.waiting.test"}

var ppRole = asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1, 1, 13}

func fleetName(n int) string {
	return fmt.Sprintf("host%d.%s.test", n, [...]string{"live", "retired"}[n%2])
}

// fleetSerial is as long as a serial of ours, so that CRLs have their real size.
func fleetSerial(n int) *big.Int {
	serial := big.NewInt(int64(n))
	return serial.SetBit(serial, 126, 1)
}

// fleetSource returns a Puppet CA directory with so many hosts and five waiting
// requests. Its CA is P-256, so that signing hides nothing of what the store costs.
func (b *bench) fleetSource(size int) (string, error) {
	dir := filepath.Join(cmp.Or(b.keep, b.work), fmt.Sprint("fleet-", size))
	// The inventory is written last.
	if _, err := os.Stat(filepath.Join(dir, cadir.InventoryFile)); err == nil {
		return dir, nil
	}
	log.Printf("making a fleet of %d", size)
	key, err := ca.ECP256.Generate()
	if err != nil {
		return "", err
	}
	hostKey, err := ca.RSA2048.Generate()
	if err != nil {
		return "", err
	}
	from, until := time.Now().Add(-ca.Backdate), time.Now().AddDate(10, 0, 0)
	root := &x509.Certificate{
		Subject: pkix.Name{CommonName: "Benchmark CA"}, NotBefore: from, NotAfter: until,
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
	der, err := x509.CreateCertificate(rand.Reader, root, root, key.Public(), key)
	if err != nil {
		return "", err
	}
	if root, err = x509.ParseCertificate(der); err != nil {
		return "", err
	}
	crl, err := x509.CreateRevocationList(rand.Reader, &x509.RevocationList{Number: big.NewInt(1), ThisUpdate: from, NextUpdate: until}, root, key)
	if err != nil {
		return "", err
	}
	keyText, err := keyfile.Encode(key)
	if err != nil {
		return "", err
	}
	files := map[string]string{
		cadir.BundleFile: string(ca.EncodeCertificate(der)), cadir.CRLFile: string(ca.EncodeCRL(crl)),
		cadir.KeyFile: string(keyText), cadir.SerialFile: fleetSerial(size).Text(16),
	}
	for _, name := range waitingNames {
		h, err := newHost(name, hostKey)
		if err != nil {
			return "", err
		}
		files[filepath.Join(cadir.RequestsDir, name+".pem")] = string(h.csr)
	}
	if err := writeFiles(dir, files); err != nil {
		return "", err
	}
	inventory := make([]string, size)
	// A cadir.Writer would sync each file.
	err = each(runtime.GOMAXPROCS(0), size, func(_, n int) error {
		line := cadir.Line{Serial: fleetSerial(n), NotBefore: from, NotAfter: until, Name: fleetName(n)}
		inventory[n] = line.String() + "\n"
		der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
			SerialNumber: line.Serial, Subject: pkix.Name{CommonName: line.Name}, DNSNames: []string{line.Name}, NotBefore: from, NotAfter: until,
			ExtraExtensions:       []pkix.Extension{{Id: ppRole, Value: fmt.Appendf(nil, "\x0c\x05role%d", n%10)}},
			BasicConstraintsValid: true, KeyUsage: x509.KeyUsageDigitalSignature | x509.KeyUsageKeyEncipherment,
			ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		}, root, hostKey.Public(), key)
		if err != nil {
			return err
		}
		return writeFiles(dir, map[string]string{filepath.Join(cadir.SignedDir, line.Name+".pem"): string(ca.EncodeCertificate(der))})
	})
	if err != nil {
		return "", err
	}
	return dir, writeFiles(dir, map[string]string{cadir.InventoryFile: strings.Join(inventory, "")})
}
