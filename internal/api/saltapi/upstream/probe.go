package upstream

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/flow"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

const (
	// ProbeEvery is how long a repair, or a new fault, can take to show in the findings.
	ProbeEvery = 10 * time.Second

	thenReload     = ", and send the authority SIGHUP"
	restartSaltAPI = "run `systemctl restart salt-api` there"
)

var (
	untriedCheck = finding.Check{Code: "upstream-untried", Level: finding.Unknown, Fix: "ask again in half a minute"}
	reachCheck   = finding.Check{
		Code: "upstream-unreachable", Level: finding.Fault,
		Fix: "on that master, run `systemctl restart salt-api` and open its port to the authority; if the URL is wrong or no longer in use, change `upstream.urls` in the auth file" + thenReload,
	}
	tlsCheck = finding.Check{
		Code: "upstream-tls", Level: finding.Fault,
		Fix: "put the CA that issued that salt-api's ssl_crt into the file that `upstream.ca_file` names" + thenReload,
	}
	loginCheck = finding.Check{
		Code: "upstream-login", Level: finding.Fault,
		Fix: "put the service account's password, on one line, into the file that `upstream.password_file` names; " +
			"if it is right, give that account rules under external_auth on that master, and run `systemctl restart salt-master salt-api` there",
	}
	replyCheck = finding.Check{
		Code: "upstream-reply", Level: finding.Fault,
		Fix: "read the salt-api's log on that master; if the URL is not where rest_cherrypy serves, change `upstream.urls` in the auth file" + thenReload,
	}
)

// Findings returns what the latest probes found, without waiting for any.
func (c *Client) Findings() (findings []*pb.HealthFinding) {
	for _, s := range c.servers {
		if found := s.finding.Load(); found != nil {
			findings = append(findings, found)
		}
	}
	return findings
}

// Watch probes each server at once and then after each pause, until ctx ends.
func (c *Client) Watch(ctx context.Context, pause time.Duration) {
	var probes sync.WaitGroup
	defer probes.Wait()
	for _, s := range c.servers {
		probes.Go(func() {
			for found := s.probe(ctx); ctx.Err() == nil; found = s.probe(ctx) {
				s.finding.Store(found)
				// One failure may be a master that is busy.
				if isGone(found) && s.failedProbes.Add(1) > 1 {
					s.lost.Broadcast()
				}
				flow.Sleep(ctx, pause)
			}
		})
	}
}

func isGone(found *pb.HealthFinding) bool {
	return found.GetCode() == reachCheck.Code || found.GetCode() == replyCheck.Code
}

// whileAlive calls wait, and cuts it short if the master is lost. A salt-api
// whose master dies during a call may wait for it to come back, however long that takes.
func (s *server) whileAlive(ctx context.Context, wait func(context.Context) (object, error)) (object, error) {
	s.awaited.Add(1)
	defer s.awaited.Add(-1)
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	lost := s.lost.Next()
	go func() {
		select {
		case <-lost:
			stop(errMasterSilent)
		case <-ctx.Done():
		}
	}()
	result, err := wait(ctx)
	if err != nil && !notSent(err) && errors.Is(context.Cause(ctx), errMasterSilent) {
		return nil, errkind.Unavailable.Errorf("the master at %s stopped answering during the job; run `systemctl restart salt-master salt-api` there", s.url)
	}
	return result, err
}

// probe pings the server, and returns what is wrong with it or nil. It
// keeps to the session that calls use, since each login leaves a session token on the master.
func (s *server) probe(ctx context.Context) *pb.HealthFinding {
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	password, err := s.account.password()
	if err != nil {
		return loginCheck.Found(s.url, err)
	}
	// A session outlives its password by hours, and would hide a wrong new one until then.
	if current := s.session.Load(); current != nil && current.password != password {
		if current, err = s.login(ctx); err != nil {
			return s.explain(err)
		}
		s.session.Store(current)
	}
	if s.hasSyndics.Load() && !s.avoided() && s.awaited.Load() == 0 {
		// Such a master would file every ping as a job. An empty list of calls tries only its salt-api.
		_, err = s.fetch(ctx, request{method: http.MethodPost, path: "/", body: []byte("[]")}, loginTimeout)
	} else {
		err = s.pingMaster(ctx, loginTimeout)
	}
	if err != nil {
		return s.explain(err)
	}
	return nil
}

var errMasterSilent = errors.New("its salt-master does not answer")

// pingMaster publishes to an empty list of minions, which runs nothing but takes an answer from the master
// itself. Salt allows saltutil.find_job to every account, and assigns it a jid only if there are syndics.
func (s *server) pingMaster(ctx context.Context, limit time.Duration) error {
	reply, err := s.post(ctx, object{"client": "local_async", "fun": "saltutil.find_job", "arg": list{"0"}, "tgt": list{}, "tgt_type": "list"}, false, limit)
	switch {
	// A master that does not enable local_async cannot be asked.
	case err == nil, !notSent(err) && hasStatus(err, http.StatusBadRequest):
		s.hasSyndics.Store(reply["jid"] != nil || err != nil)
		s.failedAt.Store(nil)
		s.failedProbes.Store(0)
		return nil
	case !errors.Is(ctx.Err(), context.Canceled):
		s.failedAt.Store(new(time.Now()))
	}
	if hasStatus(err, http.StatusInternalServerError) || !notSent(err) && errors.Is(err, context.DeadlineExceeded) {
		return errkind.Unavailable.Errorf("the salt-api at %s takes calls, but %w; run `systemctl restart salt-master salt-api` there", s.url, errMasterSilent)
	}
	return err
}

func (s *server) explain(err error) *pb.HealthFinding {
	answer, answered := errors.AsType[statusError](err)
	untrusted, isUntrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	switch {
	case isUntrusted:
		return tlsCheck.Found(s.url, errkind.WithFix(certificateFix(untrusted.Err), "the salt-api's certificate is not trusted: %w", untrusted.Err))
	case notTLS:
		return tlsCheck.Found(s.url, errkind.WithFix("on that master, set ssl_crt and ssl_key under rest_cherrypy, remove disable_ssl, and "+restartSaltAPI,
			"the salt-api does not speak TLS"))
	case answer.status == http.StatusUnauthorized:
		return loginCheck.Foundf(s.url, "the salt-api refuses the service account %q of the eauth %q", s.account.name, s.account.eauth)
	case answer.status == http.StatusServiceUnavailable:
		return replyCheck.Found(s.url, errkind.WithFix("on that master, run `systemctl start salt-master salt-api`",
			"the salt-api answers 503, as it does while its master is down"))
	case errors.Is(err, errMasterSilent):
		return replyCheck.Found(s.url, errkind.WithFix("on that master, run `systemctl restart salt-master salt-api`", "the salt-api takes calls, but %w", errMasterSilent))
	case answered:
		return replyCheck.Foundf(s.url, "the salt-api answers %d %s", answer.status, http.StatusText(answer.status))
	case errors.Is(err, errOddReply):
		return replyCheck.Foundf(s.url, "what answers there is not a salt-api")
	default:
		return reachCheck.Found(s.url, err)
	}
}

// certificateFix is empty where the fix is to trust the issuer.
func certificateFix(err error) string {
	if _, misnamed := errors.AsType[x509.HostnameError](err); misnamed {
		return "give that salt-api an ssl_crt that has the URL's host as an alt name, and " + restartSaltAPI +
			"; or use a name that it has in `upstream.urls`" + thenReload
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return "if the authority's clock is right, renew that salt-api's ssl_crt and " + restartSaltAPI +
			"; if it has a new issuer, or is self-signed, put that into `upstream.ca_file`" + thenReload
	}
	return ""
}
