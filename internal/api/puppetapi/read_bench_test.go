package puppetapi_test

import (
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// BenchmarkRead goes over loopback, so its figures include the client's work.
func BenchmarkRead(b *testing.B) {
	a := fleettest.StartAuthority(b)
	for i := range 250 {
		a.Enrol(fmt.Sprint("web", i))
	}
	client := a.HTTP(fleettest.Credentials(b, a.Dir, pb.Role_ROLE_ADMIN))
	for _, path := range []string{"certificate_revocation_list/ca", "certificate_status/web1", "certificate_statuses/any"} {
		b.Run(path, func(b *testing.B) {
			request, err := http.NewRequestWithContext(b.Context(), http.MethodGet, "https://"+a.PuppetAddress+"/puppet-ca/v1/"+path, nil)
			require.NoError(b, err)
			b.ReportAllocs()
			for b.Loop() {
				reply, err := client.Do(request)
				require.NoError(b, err)
				require.Equal(b, http.StatusOK, reply.StatusCode)
				_, err = io.Copy(io.Discard, reply.Body)
				require.NoError(b, err)
				require.NoError(b, reply.Body.Close())
			}
		})
	}
}
