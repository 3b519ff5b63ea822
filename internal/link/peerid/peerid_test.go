package peerid

import (
	"crypto/x509"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func newCA(t *testing.T, parent *ca.Issuer, name string) *ca.Issuer {
	t.Helper()
	key, err := ca.ECP256.Generate()
	require.NoError(t, err)
	create := ca.NewRoot
	if parent != nil {
		create = parent.NewIntermediate
	}
	issuer, err := create(name, key, time.Now(), time.Hour)
	require.NoError(t, err)
	return issuer
}

func TestNames(t *testing.T) {
	root, otherRoot := newCA(t, nil, "Example Root"), newCA(t, nil, "Example Root")
	first, second, third, sibling := newCA(t, root, "1"), newCA(t, root, "2"), newCA(t, root, "3"), newCA(t, root, "staging")
	link := func(old, next *ca.Issuer) *x509.Certificate {
		cert, err := Link(old, next.Certificate(), time.Now())
		require.NoError(t, err)
		return cert
	}
	host, err := first.Issue(ca.Subject{Name: "web1", PublicKey: sibling.Certificate().PublicKey}, ca.Node, time.Now(), time.Hour)
	require.NoError(t, err)
	type shown = []*x509.Certificate
	ours, whole := PinOf(root.Certificate(), first.Certificate()), shown{first.Certificate(), link(first, second), link(second, third)}

	for _, tt := range []struct {
		name         string
		pin          Pin
		root, issuer *ca.Issuer
		shown        shown
		want         bool
	}{
		{"never rotated", ours, root, first, nil, true},
		{"rotated twice", ours, root, third, whole, true},
		{"pinned between the rotations", PinOf(root.Certificate(), second.Certificate()), root, third, whole, true},
		{"pinned after the CA stepped down", PinOf(root.Certificate(), second.Certificate()), root, first, whole, false},
		{"a link is missing", ours, root, third, shown{whole[0], whole[2]}, false},
		{"a sibling shows our succession", ours, root, sibling, whole, false},
		{"a sibling vouches for itself", ours, root, sibling, shown{whole[0], link(sibling, sibling)}, false},
		{"a host's certificate is no link", ours, root, sibling, shown{whole[0], host}, false},
		{"our key under another root", ours, otherRoot, first, whole, false},
		{"a shared root alone", ca.KeyHash(root.Certificate()), root, sibling, nil, false},
		{"a single root that rotated", PinOf(root.Certificate(), root.Certificate()), root, first, shown{root.Certificate(), link(root, first)}, true},
	} {
		t.Run(tt.name, func(t *testing.T) {
			assert.Equal(t, tt.want, PinNames(tt.pin, tt.root.Certificate(), tt.issuer.Certificate(), tt.shown))
		})
	}
}

func TestARootMadeForOneFleetIsItsPin(t *testing.T) {
	for _, name := range []string{"fleetpki root a2b3c4d5", "Puppet Root CA: 6fbc4a8d2e91f0", "Puppet CA: puppet.example.com"} {
		root := newCA(t, nil, name)
		assert.Equal(t, ca.KeyHash(root.Certificate()), PinOf(root.Certificate(), newCA(t, root, "issuer").Certificate()), name)
	}
}
