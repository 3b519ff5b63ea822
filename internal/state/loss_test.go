package state

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"math/big"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func TestALostRevocationOutlastsACertificateThatCanBeRenewed(t *testing.T) {
	t.Parallel()
	public, key, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(2)}
	latest, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	require.NoError(t, err)
	ended := func(serial byte) *pb.Issuance {
		return &pb.Issuance{IssuerId: "ca", Serial: []byte{serial}, Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: "web1"}, NotAfter: timestamppb.New(time.Unix(1, 0))}
	}
	_, err = openDB(t).Change(t.Context(), &pb.Actor{}, func(tx *Tx) error {
		tx.PutChain(&pb.Chain{IssuerIds: []string{"ca"}})
		tx.PutHost(&pb.Host{Name: "web1", Certificate: latest})
		for serial, resolved := range map[byte]bool{1: true, 2: false} {
			tx.PutIssuance(ended(serial))
			lost := ended(serial)
			lost.Revocation = &pb.Revocation{}
			assert.Equal(t, resolved, tx.Resolved(&pb.Loss{Issuance: lost}, time.Now()), serial)
		}
		return assert.AnError // The chain is not one that could be stored.
	})
	require.ErrorIs(t, err, assert.AnError)
}
