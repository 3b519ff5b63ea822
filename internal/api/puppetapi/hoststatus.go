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
	"strings"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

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

	short, long := sha1.Sum(der), sha512.Sum512(der) //nolint:gosec // Puppet's status object has a SHA-1 fingerprint.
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
	separator, listed := "[", 0
	var page []byte
	err := c.admin.Hosts(c.context(), states, func(hosts []*pb.Host) error {
		objects, err := h.statuses.encode(hosts, listed)
		if err != nil {
			return err
		}
		page, listed = page[:0], listed+len(hosts)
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

const (
	// maxCachedPerList is how many hosts of a listing, from its start, go through the cache. If all of
	// a larger fleet did, each listing would push out the very entries that the next one asks for.
	maxCachedPerList = 8192
	// maxCachedStatuses is a little more, so that a few new hosts push out nothing that is still in use.
	maxCachedStatuses = maxCachedPerList + 1024
	// maxCachedSize keeps the cache to 18 MiB of JSON. A usual status has some 900 bytes.
	maxCachedSize = 2 << 10
	// minPerWorker is the fewest statuses that are worth a goroutine.
	minPerWorker = 16
)

// statusCache spares a listing the parsing of certificates that an earlier one
// described. Each host is still read from the store, and the key covers all that
// its status is made from, so no answer can be stale. The zero value is ready.
type statusCache struct {
	once    sync.Once
	objects *lru.Cache[statusKey, []byte]
}

type statusKey struct {
	name          string
	state         pb.State
	content       [sha256.Size]byte
	requestDigest string
}

// encode returns each host's status as JSON, which the caller must not change. The hosts
// are one page of a listing that has had before others. It works on all processors.
func (s *statusCache) encode(hosts []*pb.Host, before int) ([][]byte, error) {
	s.once.Do(func() { s.objects, _ = lru.New[statusKey, []byte](maxCachedStatuses) }) // It fails only for a size below 1.
	objects, share := make([][]byte, len(hosts)), max(minPerWorker, 1+len(hosts)/runtime.GOMAXPROCS(0))
	var workers errgroup.Group
	for start := 0; start < len(hosts); start += share {
		workers.Go(func() (err error) {
			defer errkind.Recover(&err)
			for i := start; i < min(start+share, len(hosts)) && err == nil; i++ {
				objects[i], err = s.encodeOne(hosts[i], before+i)
			}
			return err
		})
	}
	return objects, workers.Wait()
}

func (s *statusCache) encodeOne(host *pb.Host, position int) ([]byte, error) {
	if position >= maxCachedPerList {
		return json.Marshal(statusOfHost(host))
	}
	key := statusKey{host.GetName(), state.HostState(host), sha256.Sum256(describedDER(host)), string(host.GetRequestDigest())}
	if object, cached := s.objects.Get(key); cached {
		return object, nil
	}
	object, err := json.Marshal(statusOfHost(host))
	if err == nil && len(object) <= maxCachedSize {
		s.objects.Add(key, object)
	}
	return object, err
}
