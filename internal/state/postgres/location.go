package postgres

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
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
