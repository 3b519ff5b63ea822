package ca_test

import (
	"bytes"
	"crypto/x509"
	"math/big"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func serials(crl *x509.RevocationList) []int64 {
	var listed []int64
	for _, entry := range crl.RevokedCertificateEntries {
		listed = append(listed, entry.SerialNumber.Int64())
	}
	return listed
}

func TestCRLDates(t *testing.T) {
	h := newHierarchy(t, ca.ECP256)
	crl := signCRL(t, h.signer, nil, now)
	assert.Equal(t, now.Add(-day), crl.ThisUpdate)
	assert.Equal(t, now.Add(5*year), crl.NextUpdate)
	assert.Equal(t, h.root.Certificate().NotAfter, signCRL(t, h.root, nil, now).NextUpdate)

	assert.False(t, ca.CRLDue(crl, now.Add(7*day)))
	assert.True(t, ca.CRLDue(crl, now.Add(30*day)))
	assert.True(t, ca.CRLDue(crl, now.Add(-2*day)), "signed by a clock that was ahead")
	assert.True(t, ca.CRLDue(&x509.RevocationList{ThisUpdate: now, NextUpdate: now.Add(7 * day)}, now), "a short-lived import")
}

func TestCRLNumberAlwaysGrows(t *testing.T) {
	h := newHierarchy(t, ca.ECP256)
	first := signCRL(t, h.signer, nil, now)
	last := signCRL(t, h.signer, first, now)
	for name, next := range map[string]*x509.RevocationList{
		"in the same instant":       signCRL(t, h.signer, last, now),
		"clock set back":            signCRL(t, h.signer, last, now.Add(-time.Hour)),
		"older backup restored":     signCRL(t, h.signer, first, now.Add(time.Second)),
		"imported without a number": signCRL(t, h.signer, &x509.RevocationList{}, now.Add(time.Second)),
	} {
		assert.Positive(t, next.Number.Cmp(last.Number), name)
	}
}

func TestCRLListsEachSerialOnce(t *testing.T) {
	crl := signCRL(t, newHierarchy(t, ca.ECP256).signer, nil, now,
		ca.Revoked{Serial: big.NewInt(7), Time: now.Add(-2 * day), Reason: 4},
		ca.Revoked{Serial: big.NewInt(7), Time: now})
	require.Equal(t, []int64{7}, serials(crl))
	assert.Equal(t, now.Add(-2*day), crl.RevokedCertificateEntries[0].RevocationTime)
	assert.Equal(t, 4, crl.RevokedCertificateEntries[0].ReasonCode)
}

func TestCRLDropsAnExpiredCertificateOneListLater(t *testing.T) {
	signer := newHierarchy(t, ca.ECP256).signer
	revoked := []ca.Revoked{
		{Serial: big.NewInt(1), Time: now, NotAfter: now.Add(10 * day)},
		{Serial: big.NewInt(2), Time: now, NotAfter: now.Add(year)},
		{Serial: big.NewInt(3), Time: now}, // Cleaned before an import, so its end is unknown.
	}
	var crl *x509.RevocationList
	for month, want := range [][]int64{{1, 2, 3}, {1, 2, 3}, {2, 3}} {
		crl = signCRL(t, signer, crl, now.AddDate(0, month, 0), revoked...)
		assert.Equal(t, want, serials(crl), "month %d", month)
	}
}

func TestOutlineAgreesWithTheWholeCRL(t *testing.T) {
	signer := newHierarchy(t, ca.ECP256).signer
	for _, count := range []int{0, 1, 300} {
		var revoked []ca.Revoked
		for n := range count {
			revoked = append(revoked, ca.Revoked{Serial: big.NewInt(int64(n + 1)), Time: now, Reason: n % 2})
		}
		crl := signCRL(t, signer, nil, now, revoked...)
		outline, entries, err := ca.OutlineCRL(crl.Raw)
		require.NoError(t, err)
		assert.Equal(t, count, entries)
		assert.Equal(t, &x509.RevocationList{Raw: crl.Raw, Issuer: crl.Issuer, Number: crl.Number, ThisUpdate: crl.ThisUpdate, NextUpdate: crl.NextUpdate}, outline)
	}
}

func TestOutlineRefusesWhatIsNoCRL(t *testing.T) {
	signer := newHierarchy(t, ca.ECP256).signer
	crl := signCRL(t, signer, nil, now, ca.Revoked{Serial: big.NewInt(7), Time: now})
	entry := crl.RevokedCertificateEntries[0].Raw
	for name, der := range map[string][]byte{
		"empty":           nil,
		"cut short":       crl.Raw[:len(crl.Raw)-1],
		"a certificate":   signer.Certificate().Raw,
		"a mangled entry": bytes.Replace(crl.Raw, entry, make([]byte, len(entry)), 1),
	} {
		_, _, err := ca.OutlineCRL(der)
		assert.Error(t, err, name)
	}
}

func TestARootsListsFollowOneWithoutANumber(t *testing.T) {
	root := newHierarchy(t, ca.ECP256).root
	unnumbered := &x509.RevocationList{ThisUpdate: now.Add(-time.Hour).Truncate(time.Second)}
	previous := unnumbered
	for range 2 {
		der, err := root.ResignCRL(previous, now)
		require.NoError(t, err)
		previous, err = ca.ParseCRL(der)
		require.NoError(t, err)
		assert.Positive(t, ca.CompareCRLs(previous, unnumbered))
		assert.Negative(t, ca.CompareCRLs(unnumbered, previous))
	}
}
