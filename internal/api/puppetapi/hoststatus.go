package puppetapi

import (
	"crypto/sha1" //nolint:gosec // The API reports this fingerprint; nothing relies on it.
	"crypto/sha256"
	"crypto/sha512"
	"crypto/x509"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math/big"
	"net"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/skim"
)

var stateNames = map[pb.State]string{
	pb.State_STATE_REQUESTED: "requested",
	pb.State_STATE_SIGNED:    "signed",
	pb.State_STATE_REVOKED:   "revoked",
}

// hostStatus is Puppet's status object. The CLI crashes on a list that is null.
type hostStatus struct {
	Name                    string            `json:"name"`
	State                   string            `json:"state"`
	Fingerprint             string            `json:"fingerprint"`
	Fingerprints            fingerprints      `json:"fingerprints"`
	DNSAltNames             []string          `json:"dns_alt_names"`
	SubjectAltNames         []string          `json:"subject_alt_names"`
	AuthorizationExtensions map[string]string `json:"authorization_extensions"`
	Serial                  *big.Int          `json:"serial_number,omitempty"`
	NotBefore               string            `json:"not_before,omitempty"`
	NotAfter                string            `json:"not_after,omitempty"`
}

type fingerprints struct {
	SHA1    string `json:"SHA1,omitempty"`
	SHA256  string `json:"SHA256"`
	SHA512  string `json:"SHA512,omitempty"`
	Default string `json:"default"`
}

// statusOfHost never fails: one entry that cannot be parsed must not break a listing.
func statusOfHost(host *pb.Host) hostStatus {
	status := hostStatus{Name: host.GetName(), State: stateNames[state.HostState(host)], AuthorizationExtensions: map[string]string{}}
	der := describedDER(host)
	var subject ca.Subject
	if host.GetRequest() != nil {
		if request, err := ca.DecodeRequest(der); err == nil {
			subject = request.Subject
		}
	} else if cert := (x509.Certificate{}); skim.Certificate(der, &cert) {
		subject = ca.SubjectOf(&cert)
		status.Serial, status.NotBefore, status.NotAfter = cert.SerialNumber, formatTime(cert.NotBefore), formatTime(cert.NotAfter)
	}

	short, long := sha1.Sum(der), sha512.Sum512(der) //nolint:gosec // As above.
	status.Fingerprint = state.HostFingerprint(host)
	status.Fingerprints = fingerprints{ca.FormatDigest(short[:]), status.Fingerprint, ca.FormatDigest(long[:]), status.Fingerprint}
	if state.IsRedacted(host) { // Only the SHA-256 of what the agent sent is on record.
		status.Fingerprints.SHA1, status.Fingerprints.SHA512 = "", ""
	}

	status.DNSAltNames = ca.AltNames{DNS: subject.AltNames.DNS}.Labelled()
	status.SubjectAltNames = status.DNSAltNames
	for _, ip := range subject.AltNames.IPs {
		status.SubjectAltNames = append(status.SubjectAltNames, "IP:"+formatIP(ip))
	}
	for _, extension := range subject.Extensions {
		if extension.IsAuthorization() {
			status.AuthorizationExtensions[extension.Name()] = extension.Value
		}
	}
	return status
}

// describedDER returns the request if one waits, and else the certificate.
func describedDER(host *pb.Host) []byte {
	if host.GetRequest() != nil {
		return host.GetRequest().GetDer()
	}
	return host.GetCertificate()
}

// formatTime is Puppet's own layout, which is not RFC 3339.
func formatTime(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05UTC") }

// formatIP leaves IPv6 uncompressed, as Java does.
func formatIP(ip net.IP) string {
	if ip.To4() != nil || len(ip) != net.IPv6len {
		return ip.String()
	}
	groups := make([]string, net.IPv6len/2)
	for i := range groups {
		groups[i] = fmt.Sprintf("%x", binary.BigEndian.Uint16(ip[2*i:]))
	}
	return strings.Join(groups, ":")
}

func (h *Handler) getStatus(c *call) error {
	host, err := c.admin.Host(c.context(), c.key)
	if err != nil {
		return err
	}
	return replyJSON(c, http.StatusOK, statusOfHost(host))
}

func (h *Handler) getStatusesWithoutKey(*call) error {
	return errkind.NotFound.Errorf("add any key to the path, as in certificate_statuses/any_key")
}

// getStatuses streams its array, so that no listing holds the fleet in memory.
func (h *Handler) getStatuses(c *call) error {
	if c.key == "" {
		return errkind.Invalid.Wrap(h.getStatusesWithoutKey(c))
	}
	var states []pb.State
	for s, name := range stateNames {
		if c.request.URL.Query().Get("state") == name {
			states = append(states, s)
		}
	}
	c.Header().Set("Content-Type", "application/json")
	separator := "["
	var page []byte
	err := c.admin.Hosts(c.context(), states, func(hosts []*pb.Host) error {
		objects, err := h.statuses.encode(hosts)
		if err != nil {
			return err
		}
		page = page[:0]
		for _, object := range objects {
			page, separator = append(append(page, separator...), object...), ","
		}
		return c.stream(page)
	})
	switch {
	case err != nil && separator == "[":
		return err
	case err != nil:
		h.Logger.Warn("a listing was cut short", "error", err)
		panic(http.ErrAbortHandler) // The status has gone out; only a broken connection tells the client.
	case separator == "[":
		_ = c.stream([]byte("[]"))
	default:
		_ = c.stream([]byte("]"))
	}
	return nil
}

// The cache holds 16 MiB of objects at most. A usual one has some 900 bytes.
const (
	maxCachedStatuses = 1 << 13
	maxCachedSize     = 2 << 10
)

const (
	// minShare is the fewest statuses that are worth a goroutine.
	minShare   = 16
	admitOneIn = 16
)

// statusCache spares a listing the parsing of certificates that an earlier one
// described. Each host is still read from the store, and the key covers all that
// its status is made from, so no answer can be stale. The zero value is ready.
type statusCache struct {
	mu         sync.RWMutex
	objects    map[statusKey][]byte
	turnedAway int
}

type statusKey struct {
	name          string
	state         pb.State
	content       [sha256.Size]byte
	requestDigest string
}

func statusKeyOf(host *pb.Host) statusKey {
	return statusKey{host.GetName(), state.HostState(host), sha256.Sum256(describedDER(host)), string(host.GetRequestDigest())}
}

// encode returns each host's status as JSON, which the caller must not change.
// Those that it lacks it makes on all processors.
func (s *statusCache) encode(hosts []*pb.Host) ([][]byte, error) {
	objects := make([][]byte, len(hosts))
	var missing []int
	s.mu.RLock()
	for i, host := range hosts {
		if objects[i] = s.objects[statusKeyOf(host)]; objects[i] == nil {
			missing = append(missing, i)
		}
	}
	s.mu.RUnlock()

	var workers errgroup.Group
	for share := range slices.Chunk(missing, max(minShare, 1+len(missing)/runtime.GOMAXPROCS(0))) {
		workers.Go(func() (err error) {
			defer errkind.Recover(&err)
			for _, i := range share {
				if objects[i], err = json.Marshal(statusOfHost(hosts[i])); err != nil {
					return err
				}
				if len(objects[i]) <= maxCachedSize {
					s.add(statusKeyOf(hosts[i]), objects[i])
				}
			}
			return nil
		})
	}
	return objects, workers.Wait()
}

// add makes room only now and then, by dropping any one object. A listing of a
// larger fleet would else push out what the next is about to ask for.
func (s *statusCache) add(key statusKey, object []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.objects == nil {
		s.objects = map[statusKey][]byte{}
	}
	if len(s.objects) == maxCachedStatuses {
		if s.turnedAway++; s.turnedAway%admitOneIn != 0 {
			return
		}
	}
	for other := range s.objects {
		if len(s.objects) < maxCachedStatuses {
			break
		}
		delete(s.objects, other)
	}
	s.objects[key] = object
}
