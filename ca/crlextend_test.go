package ca_test

import (
	"crypto/x509"
	"math/big"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func TestAnExtendedCRLKeepsItsEntriesInPlace(t *testing.T) {
	t.Parallel()
	h := newHierarchy(t, ca.ECP256)
	revoked := func(serial int64, reason int) ca.Revoked {
		return ca.Revoked{Serial: big.NewInt(serial), Time: now, Reason: reason}
	}
	at, list := now, signCRL(t, h.signer, nil, now)
	extend := func(until time.Time, more ...ca.Revoked) {
		t.Helper()
		at = at.Add(time.Minute)
		der, err := h.signer.ExtendCRL(more, list, at, until)
		require.NoError(t, err)
		next, err := x509.ParseRevocationList(der)
		require.NoError(t, err)
		require.NoError(t, next.CheckSignatureFrom(h.signer.Certificate()))
		require.Positive(t, next.Number.Cmp(list.Number))
		list = next
	}

	extend(time.Time{})
	assert.Empty(t, serials(list))
	extend(time.Time{}, revoked(0x309, 0), revoked(0x109, 4), revoked(0x209, 0))
	assert.Equal(t, at.Add(ca.CRLLifetime), list.NextUpdate)
	first := list.RevokedCertificateEntries[0]
	assert.Equal(t, list.ThisUpdate, first.RevocationTime)

	expired := revoked(7, 0)
	expired.NotAfter = now.Add(-2 * day)
	extend(now.Add(day), revoked(9, 0), revoked(0x109, 4), expired, revoked(0x209, 1), revoked(0x209, 0))
	assert.Equal(t, []int64{0x109, 0x309, 9, 0x209}, serials(list))
	assert.Equal(t, first, list.RevokedCertificateEntries[0], "a repeat changes nothing")
	assert.Equal(t, 1, list.RevokedCertificateEntries[3].ReasonCode)
	assert.Equal(t, now.Add(day), list.NextUpdate)

	_, err := h.signer.ExtendCRL(nil, &x509.RevocationList{Raw: list.Raw[:len(list.Raw)/2]}, at, time.Time{})
	require.Error(t, err)
}

func TestTheFirstCRLOfADayIsMadeAnew(t *testing.T) {
	t.Parallel()
	noon := time.Date(2030, 5, 6, 12, 0, 0, 0, time.UTC)
	list := &x509.RevocationList{ThisUpdate: noon.Add(-ca.Backdate)}
	for later, want := range map[time.Duration]bool{-time.Second: false, 0: true, 11 * time.Hour: true, 12 * time.Hour: false, 30 * day: false} {
		assert.Equal(t, want, ca.CRLExtendable(list, noon.Add(later)), later)
	}
}
