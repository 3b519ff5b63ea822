package saltconfig

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	maxIDFile = 4 << 10
	// lookupTimeout keeps a start from waiting long for DNS.
	lookupTimeout = 5 * time.Second
	masterSuffix  = "_master"
)

// loopbackName matches the names that Salt never takes for an id.
var loopbackName = regexp.MustCompile(`^(localhost|ip6-|127[.]\d|0\.0\.0\.0|::1|ipv6-|fe00::|fe02::|1.0.0.*.ip6.arpa)`)

// cachedID returns the id that a minion once derived and kept in minion_id, if Salt would use it.
func (o options) cachedID(configDir string) string {
	if caching, set := o["minion_id_caching"]; set && !caching.truthy() {
		return ""
	}
	text, err := textfile.Read(filepath.Join(configDir, "minion_id"), maxIDFile)
	id, _, _ := strings.Cut(string(text), "\n")
	if id = strings.TrimSpace(id); err != nil || id == "localhost" {
		return ""
	}
	return id
}

// masterID is empty if no file says it. A master reads the minion_id of a minion
// on its machine too, from Salt's built-in folder and not from that of its own config.
func (o options) masterID() string {
	if o["id"].truthy() {
		return o.appendDomain(o["id"].text(""))
	}
	if id := o.cachedID(o.rooted("", "/etc/salt")); id != "" {
		return o.appendDomain(id) + masterSuffix
	}
	return ""
}

func (o options) appendDomain(id string) string {
	if domain := o["append_domain"].text(""); !strings.HasSuffix(id, domain) && !strings.HasSuffix(id, ".") {
		return id + "." + domain
	}
	return id
}

// DeriveID returns the id of a master that no file gives one, from the name of this machine.
func (m *Master) DeriveID(ctx context.Context) (string, error) {
	if function := m.opts["id_function"]; function.truthy() {
		return "", function.finding("only Salt can run it, so the master's id is not known", "pass what `salt-run config.get id` prints to --salt-master-id")
	}
	host, err := os.Hostname()
	if err != nil {
		return "", fmt.Errorf("cannot tell the Salt master's id: %w; pass --salt-master-id", err)
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	return m.opts.idOfHost(host, reverseNames(ctx, host))
}

// reverseNames is Python's gethostbyaddr of a name: the names of its first address.
func reverseNames(ctx context.Context, host string) []string {
	addresses, err := net.DefaultResolver.LookupHost(ctx, host)
	if err != nil {
		return nil
	}
	names, _ := net.DefaultResolver.LookupAddr(ctx, addresses[0]) // Without any, the plain name has to do.
	return names
}

func (o options) idOfHost(host string, reverse []string) (string, error) {
	for i, name := range reverse {
		reverse[i] = strings.TrimSuffix(name, ".")
	}
	// Python's getfqdn takes the first name with a dot, or else the first.
	id := host
	if len(reverse) > 0 {
		id = reverse[max(slices.IndexFunc(reverse, func(name string) bool { return strings.Contains(name, ".") }), 0)]
	}
	if loopbackName.MatchString(id) {
		id = host
	}
	if loopbackName.MatchString(id) {
		return "", fmt.Errorf("this machine is called %q, so the Salt master's id is not known; pass what `salt-run config.get id` prints to --salt-master-id", host)
	}
	if o["minion_id_lowercase"].truthy() {
		id = strings.ToLower(id)
	}
	if domain := o["minion_id_remove_domain"]; domain.isTrue() {
		id, _, _ = strings.Cut(id, ".")
	} else if suffix := "." + domain.text(""); domain.truthy() && len(id) >= len(suffix) && strings.EqualFold(id[len(id)-len(suffix):], suffix) {
		id = id[:len(id)-len(suffix)]
	}
	if address, err := netip.ParseAddr(id); err != nil || !address.Is4() {
		id = o.appendDomain(id)
	}
	return id + masterSuffix, nil
}
