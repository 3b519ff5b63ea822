package postgres

import (
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/fleetpki/fleetpki/internal/loopback"
)

// verifyRemoteHosts gives each host off this machine sslmode=verify-full, unless
// the URL has an sslmode. libpq's default verifies nothing and falls back to plain
// text, and whoever can pose as the database can make itself an admin. PGSSLMODE
// cannot weaken this, since it may have been set for another program.
func verifyRemoteHosts(config *pgconn.Config, url string) error {
	_, query, hasQuery := strings.Cut(url, "?")
	given := attempts(config)
	if strings.Contains("&"+query, "&sslmode=") && !strings.Contains("&"+query+"&", "&sslmode=&") || !slices.ContainsFunc(given, isRemote) {
		return nil
	}
	separator := "?"
	if hasQuery {
		separator = "&"
	}
	strict, err := pgconn.ParseConfig(url + separator + "sslmode=verify-full")
	if err != nil {
		return err
	}
	var chosen []*pgconn.FallbackConfig
	for _, verified := range attempts(strict) {
		if isRemote(verified) {
			chosen = append(chosen, verified)
			continue
		}
		for _, local := range given {
			if local.Host == verified.Host && local.Port == verified.Port {
				chosen = append(chosen, local)
			}
		}
	}
	config.TLSConfig, config.Fallbacks = chosen[0].TLSConfig, chosen[1:]
	return nil
}

// attempts lists the ways in which pgx tries to connect, in order: one or two for each host.
func attempts(config *pgconn.Config) []*pgconn.FallbackConfig {
	return append([]*pgconn.FallbackConfig{{Host: config.Host, Port: config.Port, TLSConfig: config.TLSConfig}}, config.Fallbacks...)
}

func isRemote(attempt *pgconn.FallbackConfig) bool {
	network, _ := pgconn.NetworkAddress(attempt.Host, attempt.Port)
	return network != "unix" && !loopback.Is(attempt.Host)
}
