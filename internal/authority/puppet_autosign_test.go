package authority_test

import (
	"bytes"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestAutosignNeverAdmitsServersOrAdmins(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) {
		o.Autosign, o.AllowAltNames, o.Names, o.PuppetAdmins = "true", true, []string{"ca.example.test"}, []string{"Foreman"}
	})
	a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "c1", AltNames: []string{"puppet"}})
	for _, name := range []string{"ca.example.test", "localhost", "c1", "puppet", "foreman"} {
		submit(t, a, name)
	}
	submit(t, a, "sly", withAltNames("PUPPET"))
	before := revision(t, a)
	submit(t, a, "web1", withAltNames("www"))

	assert.Equal(t, []string{"web1 SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{States: []pb.State{pb.State_STATE_SIGNED}})))
	assert.Equal(t, before+1, revision(t, a))
	assert.Contains(t, show(t, a, "sly").GetEntries()[0].GetNote(), "puppet is a name of an authority or a frontend")
}

func TestAutosignHoldsAltNamesForApproval(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.Autosign = "true" })
	submit(t, a, "lb1", withAltNames("www"))
	assert.Contains(t, show(t, a, "lb1").GetEntries()[0].GetNote(), "fleetpki sign --allow-alt-names lb1")
	assert.Equal(t, http.StatusNotFound, a.Puppet().Get("certificate/lb1").Status)
}

func TestAutosignRaceIssuesOneCertificate(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.Autosign = "true" })
	agent := a.Puppet()
	var admitted atomic.Int32
	var wg sync.WaitGroup
	for range 20 {
		csr := fleettest.CSR(t, "web1", fleettest.NewKey(t))
		wg.Go(func() {
			if agent.Submit("web1", csr).Status == http.StatusOK {
				admitted.Add(1)
			}
		})
	}
	wg.Wait()
	require.EqualValues(t, 1, admitted.Load())
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")}))
	assert.Len(t, agent.CRLs()[0].RevokedCertificateEntries, 1)
}

func TestALargeRequestDoesNotJoinALongQueue(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.RequestRate = 1000 })
	agent, key := a.Puppet(), fleettest.NewKey(t)
	put := func(i, size int) int {
		name := fmt.Sprint("web", i)
		template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: name}}
		for member := range size >> 9 {
			template.ExtraExtensions = append(template.ExtraExtensions, pkix.Extension{Id: asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1, 2, member}, Value: bytes.Repeat([]byte("x"), 490)})
		}
		der, err := x509.CreateCertificateRequest(rand.Reader, template, key)
		require.NoError(t, err)
		return agent.Submit(name, ca.EncodeRequest(der)).Status
	}
	for i := range 100 {
		require.Equal(t, http.StatusOK, put(i, 9<<10))
	}
	assert.Equal(t, http.StatusTooManyRequests, put(100, 9<<10))
	assert.Equal(t, http.StatusOK, put(100, 7<<10))
}
