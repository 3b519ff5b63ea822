package postgres

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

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
