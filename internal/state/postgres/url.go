package postgres

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

// These quote nothing, since a URL that cannot be read may have its password anywhere.
var (
	errNotURL    = errors.New("write a URL such as postgres://fleetpki@db.example.com/fleetpki?sslmode=verify-full")
	errEscaping  = errors.New("the URL has a character that must be percent-encoded; leave the password out, and give it in PGPASSWORD or a passfile")
	errMisplaced = errors.New("write USER@HOST:PORT with a number for the port, ? before the first parameter and & between them; give the password in PGPASSWORD or a passfile")
)

// hostList is what may stand between the user and the database. A port that is no number may be a password.
var hostList = regexp.MustCompile(`^((\[[^]]*]|[^:,]*)(:\d*)?(,|$))+$`)

// URL is a parsed connection URL: it names a database, and holds what it takes to log in there.
type URL struct {
	public      string
	hadPassword bool
	// hosts has a configuration for each host of the URL.
	hosts []*pgxpool.Config
}

// Parse reads a URL, and with it libpq's environment and password file.
func Parse(text string) (*URL, error) {
	public, password, err := withoutPassword(strings.TrimSpace(text))
	if err != nil {
		return nil, err
	}
	hosts, err := configureHosts(public, password)
	if err != nil {
		return nil, fmt.Errorf("%w; correct the URL", err)
	}
	return &URL{public, password != "", hosts}, nil
}

func withoutPassword(text string) (public, password string, err error) {
	scheme, rest, _ := strings.Cut(text, "://")
	if scheme = strings.ToLower(scheme); scheme != "postgres" && scheme != "postgresql" {
		return "", "", errNotURL
	}
	var user string
	if at := strings.LastIndex(rest, "@"); at >= 0 {
		if strings.ContainsAny(rest[:at], "/?") {
			return "", "", errEscaping
		}
		user, password, _ = strings.Cut(rest[:at], ":")
		user, rest = user+"@", rest[at+1:]
	}
	address, query, _ := strings.Cut(rest, "?")
	var kept []string
	for parameter := range strings.SplitSeq(query, "&") {
		name, value, paired := strings.Cut(parameter, "=")
		name, err := url.PathUnescape(name)
		switch name = strings.ToLower(strings.TrimSpace(name)); {
		case parameter == "":
		case err != nil || !paired:
			return "", "", errEscaping
		case name == "password":
			password = value
		case name == "sslpassword":
			return "", "", errors.New("the URL is stored, so it cannot hold sslpassword; set PGSSLPASSWORD")
		default:
			kept = append(kept, parameter)
		}
	}
	if password, err = url.PathUnescape(password); err != nil {
		return "", "", errEscaping
	}
	public = strings.TrimSuffix(scheme+"://"+user+address+"?"+strings.Join(kept, "&"), "?")
	if hosts, _, _ := strings.Cut(address, "/"); !hostList.MatchString(hosts) || strings.Contains(strings.ToLower(public), "password=") {
		return "", "", errMisplaced
	}
	return public, password, nil
}

// String returns the URL without its password.
func (u *URL) String() string { return u.public }

// HadPassword reports whether the URL itself held a password.
func (u *URL) HadPassword() bool { return u.hadPassword }

const connectTimeout = 5 * time.Second

// configureHosts parses a URL once for each of its hosts, which may differ in TLS and in their line of the password file.
func configureHosts(public, password string) ([]*pgxpool.Config, error) {
	given := queryOf(public)
	// This comes first because pgx quotes the URL in its errors, and some of what is refused is secret.
	if err := refuseUnsupported(given); err != nil {
		return nil, err
	}
	if given["hostaddr"] != "" && !namesHost(public, given) {
		public = withParameter(public, "host", given["hostaddr"])
	}
	all, err := pgconn.ParseConfig(public)
	if err != nil {
		return nil, err
	}
	listed := listedHosts(all)
	addresses := make([]string, len(listed))
	if list := all.RuntimeParams["hostaddr"]; list != "" {
		if addresses = strings.Split(list, ","); len(addresses) != len(listed) {
			return nil, fmt.Errorf("hostaddr has %d addresses for %d hosts", len(addresses), len(listed))
		}
	}
	var hosts []*pgxpool.Config
	for i, one := range listed {
		host, err := configureHost(withParameter(public, "port", strconv.Itoa(int(one.Port))), one.Host, addresses[i], given["sslmode"])
		if err != nil {
			return nil, err
		}
		host.ConnConfig.Password = cmp.Or(password, strings.TrimRight(cmp.Or(host.ConnConfig.Password, all.Password), "\r\n"))
		hosts = append(hosts, host)
	}
	return hosts, nil
}

// configureHost gives a host off this machine sslmode=verify-full, unless the URL
// has an sslmode. libpq's default verifies nothing and falls back to plain text,
// and whoever can pose as the database can make itself an admin. PGSSLMODE
// cannot weaken this, since it may have been set for another program.
func configureHost(public, name, address, sslmode string) (*pgxpool.Config, error) {
	if address != "" {
		if _, err := netip.ParseAddr(address); err != nil {
			return nil, fmt.Errorf("hostaddr takes numeric addresses, not %q", address)
		}
		if isSocket(name) {
			name = address
		}
	}
	public = withParameter(public, "host", name)
	if sslmode == "" && !isSocket(name) && !netaddr.IsLoopback(cmp.Or(address, name)) {
		public = withParameter(public, "sslmode", "verify-full")
	}
	host, err := pgxpool.ParseConfig(public)
	if err != nil {
		return nil, err
	}
	conn := &host.ConnConfig.Config
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, connectTimeout)
	// A standby may not have heard of a revocation yet. This also picks the primary among the addresses of one name.
	conn.ValidateConnect = requirePrimary
	if address != "" {
		conn.LookupFunc = func(context.Context, string) ([]string, error) { return []string{address}, nil }
	}
	return host, applyParameters(conn)
}

func requirePrimary(ctx context.Context, conn *pgconn.PgConn) error {
	results, err := conn.Exec(ctx, `SELECT pg_is_in_recovery(), current_setting('default_transaction_read_only')::boolean`).ReadAll()
	if err != nil {
		return err
	}
	row := results[0].Rows[0]
	return (&role{standby: string(row[0]) == "t", fenced: string(row[1]) == "t"}).err()
}

// attempts lists the ways in which pgx tries to connect, in order: one or two for each host.
func attempts(config *pgconn.Config) []*pgconn.FallbackConfig {
	return append([]*pgconn.FallbackConfig{{Host: config.Host, Port: config.Port, TLSConfig: config.TLSConfig}}, config.Fallbacks...)
}

// listedHosts has one attempt for each host. Where a host has two, one of them is without TLS.
func listedHosts(config *pgconn.Config) []*pgconn.FallbackConfig {
	all := attempts(config)
	return slices.DeleteFunc(slices.Clone(all), func(a *pgconn.FallbackConfig) bool {
		return a.TLSConfig != nil && slices.ContainsFunc(all, func(b *pgconn.FallbackConfig) bool { return b.TLSConfig == nil && b.Host == a.Host })
	})
}

func isSocket(host string) bool {
	network, _ := pgconn.NetworkAddress(host, 0)
	return network == "unix"
}

func namesHost(public string, given map[string]string) bool {
	_, rest, _ := strings.Cut(public, "://")
	rest = rest[strings.LastIndex(rest, "@")+1:]
	return given["host"] != "" || given["service"] != "" || rest != "" && !strings.ContainsAny(rest[:1], ":/?")
}

// queryOf reads a URL's parameters as libpq does: a plus is no space, and the last of two counts.
func queryOf(public string) map[string]string {
	_, query, _ := strings.Cut(public, "?")
	// What cannot be decoded is left for pgx to refuse.
	values, _ := url.ParseQuery(strings.NewReplacer("+", "%2B", ";", "%3B").Replace(query))
	given := map[string]string{}
	for name, all := range values {
		given[name] = all[len(all)-1]
	}
	return given
}

func withParameter(public, name, value string) string {
	separator := "?"
	if strings.Contains(public, "?") {
		separator = "&"
	}
	return public + separator + name + "=" + strings.ReplaceAll(url.QueryEscape(value), "+", "%20")
}

// pgx takes each parameter that it does not know for a setting of the server, which then
// refuses the connection. So the rest of libpq's parameters are applied or refused here.

const (
	noGSS   = "fleetpki has no GSSAPI, and logs in with a password or a client certificate"
	noOAuth = "fleetpki has no OAuth, and logs in with a password or a client certificate"
	noCRL   = "fleetpki checks no CRL of the database's CA; to shut a certificate out, name another CA in sslrootcert"
	noSCRAM = "the URL is stored; give the password in PGPASSWORD or a passfile"
)

// unsupported lists parameters with the values, if any, that ask for what happens anyway.
var unsupported = map[string]struct {
	harmless []string
	reason   string
}{
	"gssdelegation":        {[]string{"0"}, noGSS},
	"gssencmode":           {[]string{"disable", "prefer"}, "fleetpki encrypts with TLS only, which sslmode sets"},
	"gsslib":               {nil, noGSS},
	"load_balance_hosts":   {[]string{"disable", "random"}, "all hosts are asked at once, and the primary is used"},
	"oauth_ca_file":        {nil, noOAuth},
	"oauth_client_id":      {nil, noOAuth},
	"oauth_client_secret":  {nil, noOAuth},
	"oauth_issuer":         {nil, noOAuth},
	"oauth_scope":          {nil, noOAuth},
	"replication":          {[]string{"0", "false", "no", "off"}, "fleetpki needs an ordinary connection"},
	"requirepeer":          {nil, "fleetpki does not check who owns a socket; keep it in a directory that only PostgreSQL can write to"},
	"requiressl":           {nil, "sslmode has replaced it"},
	"scram_client_key":     {nil, noSCRAM},
	"scram_server_key":     {nil, noSCRAM},
	"sslcompression":       {[]string{"0"}, "fleetpki does not compress TLS"},
	"sslcrl":               {nil, noCRL},
	"sslcrldir":            {nil, noCRL},
	"sslkeylogfile":        {nil, "fleetpki logs no secret"},
	"target_session_attrs": {[]string{"any", "prefer-standby", "primary", "read-write"}, "fleetpki uses only the primary"},
	"tcp_user_timeout":     {[]string{"0"}, "fleetpki leaves a silent server by itself"},
}

var tlsVersions = map[string]uint16{"": 0, "tlsv1": tls.VersionTLS10, "tlsv1.1": tls.VersionTLS11, "tlsv1.2": tls.VersionTLS12, "tlsv1.3": tls.VersionTLS13}

// refuseUnsupported quotes no value, since some are secret.
func refuseUnsupported(given map[string]string) error {
	for _, name := range slices.Sorted(maps.Keys(given)) {
		switch known, listed := unsupported[name]; {
		case !listed || given[name] == "" || slices.Contains(known.harmless, given[name]):
		case known.harmless == nil:
			return fmt.Errorf("the parameter %s is not supported: %s", name, known.reason)
		default:
			return fmt.Errorf("the parameter %s can only be %s: %s", name, strings.Join(known.harmless, " or "), known.reason)
		}
	}
	return nil
}

// settings are the parameters that pgx has left over, from the URL or a service file.
type settings map[string]string

func (s settings) take(name string) string {
	defer delete(s, name)
	return s[name]
}

func applyParameters(config *pgconn.Config) error {
	left := settings(config.RuntimeParams)
	if err := refuseUnsupported(left); err != nil {
		return err
	}
	for name := range unsupported {
		delete(left, name)
	}
	delete(left, "hostaddr")
	if left["client_encoding"] == "auto" {
		delete(left, "client_encoding")
	}
	left["application_name"] = cmp.Or(left["application_name"], left.take("fallback_application_name"), "fleetpki")
	return cmp.Or(applyKeepalives(config, left), applyTLSVersions(config, left))
}

func applyKeepalives(config *pgconn.Config, left settings) (err error) {
	number := func(name, otherwise string) int {
		n, parseErr := strconv.ParseUint(cmp.Or(left.take(name), otherwise), 10, 15)
		if parseErr != nil {
			err = fmt.Errorf("the parameter %s takes a number from 0 to 32767", name)
		}
		return int(n)
	}
	// A negative KeepAlive leaves the choice to Enable.
	dialer := &net.Dialer{KeepAlive: -1, KeepAliveConfig: net.KeepAliveConfig{
		Enable:   number("keepalives", "1") != 0,
		Idle:     time.Duration(number("keepalives_idle", "0")) * time.Second,
		Interval: time.Duration(number("keepalives_interval", "0")) * time.Second,
		Count:    number("keepalives_count", "0"),
	}}
	config.DialFunc = dialer.DialContext
	return err
}

func applyTLSVersions(config *pgconn.Config, left settings) (err error) {
	version := func(name string) uint16 {
		known, ok := tlsVersions[strings.ToLower(left.take(name))]
		if !ok {
			err = fmt.Errorf("the parameter %s takes TLSv1.2 or TLSv1.3", name)
		}
		return known
	}
	least, most := max(version("ssl_min_protocol_version"), tls.VersionTLS12), version("ssl_max_protocol_version")
	if most != 0 && most < least {
		return errors.New("the parameter ssl_max_protocol_version must be at least TLSv1.2, and at least ssl_min_protocol_version")
	}
	for _, attempt := range attempts(config) {
		if attempt.TLSConfig != nil {
			attempt.TLSConfig.MinVersion, attempt.TLSConfig.MaxVersion = least, most
		}
	}
	return err
}
