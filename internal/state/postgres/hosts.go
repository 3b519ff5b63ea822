package postgres

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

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
