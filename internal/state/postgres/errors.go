package postgres

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	fixStandby = "bring that standby back, or take it out of synchronous_standby_names on the primary and never promote it"
	fixPrimary = "start the primary, or promote a standby that the URL lists"
)

var (
	errStandbyAway   = errkind.WithFix(fixStandby, "PostgreSQL's synchronous standby is not connected, so no change can be confirmed")
	errStandbyStalls = errkind.WithFix(fixStandby, "PostgreSQL's synchronous standby has not confirmed the last change, which may still take effect")
	errWaitCancelled = errkind.WithFix(fixStandby, "the wait for PostgreSQL's synchronous standby was cancelled, so the last change is not confirmed, and may still take effect")
	errSlowCommit    = errkind.WithFix("check PostgreSQL's disk and log", "PostgreSQL has not finished the last commit, which may still take effect")

	errFenced     = errkind.WithFix("turn that off, or promote a standby that the URL lists", "PostgreSQL's primary is fenced by default_transaction_read_only")
	errSuperseded = errkind.WithFix("start the server that was promoted; if that is lost for good, restart the authority",
		"PostgreSQL's old primary answers, but a standby was promoted in its place")
	errNotPrimary = errkind.WithFix(fixPrimary, "no PostgreSQL primary answers, only a standby")
	errSilent     = errkind.WithFix(fixPrimary, "PostgreSQL's primary has stopped answering")
	errReplaced   = errkind.WithFix("try again", "PostgreSQL was restarted or replaced during the call")

	errNoHead = errkind.WithFix("put it back with INSERT INTO fleetpki_head (commits) SELECT max(version) FROM fleetpki_data", "the row of fleetpki_head was deleted")
)

// diagnoses name no address and no user, and have their own fix. Where the hosts of a URL fail in different ways, the first here tells most.
var diagnoses = []error{
	errStandbyAway, errStandbyStalls, errWaitCancelled, errSlowCommit, errFenced, errSuperseded, errNotPrimary, errSilent, errReplaced, errNoHead,
}

func diagnosis(err error) error {
	if i := slices.IndexFunc(diagnoses, func(known error) bool { return errors.Is(err, known) }); i >= 0 {
		return diagnoses[i]
	}
	return nil
}

func sqlState(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Code
	}
	return ""
}

// withAdvice adds the fix to an error of Open, which only an admin sees.
func withAdvice(err error) error {
	var advice string
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	switch state := sqlState(err); {
	case unverified || strings.Contains(err.Error(), "server refused TLS"):
		advice = "give the server a certificate for the URL's host, and name its CA's file with sslrootcert= in the URL; on a network that you trust, sslmode=prefer there verifies nothing"
	case state == "28P01", state == "28000":
		advice = "check the user and pg_hba.conf, and give the password in PGPASSWORD, or in the file that passfile= in the URL names, which this user must be able to read"
	case state == "3D000":
		advice = "create the database first, with `createdb --owner USER NAME`"
	case state == "42501", state == "3F000":
		advice = "make this user the owner of the database"
	case state == "42704", state == "22023", state == "55P02", state == "42601", state == "42602":
		advice = "correct that parameter in the URL or in PGOPTIONS, or leave it out"
	case strings.Contains(err.Error(), "protocol version not supported"):
		advice = "have ssl_min_protocol_version and ssl_max_protocol_version in the URL allow a version that the server does"
	case diagnosis(err) != nil:
		return err
	default:
		advice = "see that PostgreSQL runs there, and is the primary"
	}
	return fmt.Errorf("%w; %s", err, advice)
}

// outage keeps the database's address and user out of its text, which unauthenticated clients may be shown.
type outage struct{ cause error }

func (o outage) Unwrap() error { return o.cause }

func (o outage) Error() string {
	if known := diagnosis(o.cause); known != nil {
		return "the authority cannot use its database: " + known.Error()
	}
	reason := "no connection"
	if _, connecting := errors.AsType[*pgconn.ConnectError](o.cause); !connecting && sqlState(o.cause) != "" {
		reason = o.cause.Error()
	}
	return fmt.Sprintf("the authority cannot use its database (%s); try again shortly", reason)
}

// IsOutage reports whether err is a failure of the database, which may pass.
func IsOutage(err error) bool { return errors.As(err, &outage{}) }

// Cause returns all that is known of an error of this package, for the log.
func Cause(err error) error {
	if o, ok := errors.AsType[outage](err); ok {
		return o.cause
	}
	return err
}

func unavailable(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	return cmp.Or(ctx.Err(), errkind.Unavailable.Wrap(outage{err}))
}
