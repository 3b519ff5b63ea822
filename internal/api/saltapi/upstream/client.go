package upstream

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	defaultWait    = 5 * time.Minute
	maxWait        = 24 * time.Hour
	connectTimeout = 10 * time.Second
	// replyTimeout is for requests that do not wait for a job.
	replyTimeout = time.Minute
	// avoidFor is how long a server that failed is tried last.
	avoidFor = 30 * time.Second
	// secondChance is how long a call waits for such a server, if there are others.
	secondChance = 3 * time.Second
	maxFileSize  = 1 << 20
)

// Config is the upstream section of the auth file.
type Config struct {
	// URLs has one entry for each master. What goes to one master only tries them in this order.
	URLs []string `yaml:"urls"`
	// CAFile verifies the servers. Without it the system's roots do.
	CAFile       string `yaml:"ca_file"`
	Eauth        string `yaml:"eauth"`
	Username     string `yaml:"username"`
	PasswordFile string `yaml:"password_file"`
	// Timeout is how many seconds a synchronous call is waited for, unless it asks for longer.
	Timeout float64 `yaml:"timeout"`
}

// Client is safe for concurrent use.
type Client struct {
	servers []*server
	wait    time.Duration
	log     *slog.Logger
	// senderID tells the hooks that this client sent from the others on a bus.
	senderID string
	unnamed  unnamedJobs
	// tallies holds a *tally for the jid of each synchronous job under way.
	tallies sync.Map
}

// New checks the configuration and its files, without contacting any server.
func New(config Config, baseDir string, logger *slog.Logger) (*Client, error) {
	switch {
	case len(config.URLs) == 0:
		return nil, errors.New("urls is empty; list each master's salt-api, such as https://master1:8000")
	case config.Eauth == "" || config.Username == "" || config.PasswordFile == "":
		return nil, errors.New("the service account needs eauth, username and password_file")
	case !(config.Timeout >= 0 && config.Timeout <= maxWait.Seconds()):
		return nil, fmt.Errorf("timeout is %v; give seconds, at most %.0f", config.Timeout, maxWait.Seconds())
	}
	service := account{config.Eauth, config.Username, textfile.Resolve(baseDir, config.PasswordFile)}
	if _, err := service.password(); err != nil {
		return nil, err
	}
	transport, err := newTransport(textfile.Resolve(baseDir, config.CAFile))
	if err != nil {
		return nil, err
	}
	c := &Client{wait: cmp.Or(seconds(config.Timeout), defaultWait), log: logger, senderID: rand.Text()}
	for i, text := range config.URLs {
		u, err := url.Parse(text)
		if err != nil || u.Scheme != "https" || u.Hostname() == "" || u.User != nil || strings.ContainsAny(text, "?#") {
			// The text is not quoted, since it may hold a password.
			return nil, fmt.Errorf("entry %d of urls must read https://HOST[:PORT][/PATH], without credentials or a query", i+1)
		}
		s := &server{url: strings.TrimRight(u.String(), "/"), transport: transport, account: service, loggingIn: semaphore.NewWeighted(1)}
		s.finding.Store(untriedCheck.Foundf(s.url, "the salt-api has not answered its first probe yet"))
		c.servers = append(c.servers, s)
	}
	return c, nil
}

// newTransport uses no proxy, and a new HTTP/1 connection for each request: net/http
// resends requests by itself only over HTTP/2 or after reusing a connection.
func newTransport(caFile string) (*http.Transport, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if caFile != "" {
		text, err := textfile.Read(caFile, maxFileSize)
		if err != nil {
			return nil, fmt.Errorf("ca_file: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("ca_file %s holds no PEM certificate; name the one that issued the salt-api's ssl_crt", caFile)
		}
	}
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	return &http.Transport{
		DialContext: (&net.Dialer{Timeout: connectTimeout}).DialContext, TLSHandshakeTimeout: connectTimeout,
		TLSClientConfig: config, Protocols: &protocols, DisableKeepAlives: true, MaxResponseHeaderBytes: 64 << 10,
	}, nil
}

func seconds(count float64) time.Duration {
	return time.Duration(min(count, maxWait.Seconds()) * float64(time.Second))
}

// notSentError is a failure after which a call has provably not been taken.
type notSentError struct{ error }

func (e notSentError) Unwrap() error { return e.error }

func notSent(err error) bool {
	_, ok := errors.AsType[notSentError](err)
	return ok
}

// inOrder returns the servers as configured, but those that have just failed last.
func (c *Client) inOrder() []*server {
	var good, avoided []*server
	for _, s := range c.servers {
		if s.avoided() {
			avoided = append(avoided, s)
		} else {
			good = append(good, s)
		}
	}
	return slices.Concat(good, avoided)
}

// Masters returns the number of different URLs.
func (c *Client) Masters() int {
	urls := map[string]bool{}
	for _, s := range c.servers {
		urls[s.url] = true
	}
	return len(urls)
}

// ready checks that a server's master answers. A call that is sent to a dead master
// fails slowly, and in a way that does not show whether it has run.
func (c *Client) ready(ctx context.Context, s *server) error {
	limit := loginTimeout
	if s.avoided() && slices.ContainsFunc(c.servers, func(other *server) bool { return !other.avoided() }) {
		limit = secondChance
	}
	err := s.pingMaster(ctx, limit)
	if err == nil {
		return nil
	}
	c.log.Warn("a salt-api upstream cannot be used", "error", err)
	return notSentError{err}
}

// onEach calls do for all servers at once.
func onEach[Out any](servers []*server, do func(*server) Out) []Out {
	results := make([]Out, len(servers))
	var calls sync.WaitGroup
	for i, s := range servers {
		calls.Go(func() { results[i] = do(s) })
	}
	calls.Wait()
	return results
}

// onFirst tries one server after another, for as long as the call has provably not been sent.
func (c *Client) onFirst(ctx context.Context, try func(*server) error) error {
	var causes []error
	for _, s := range c.inOrder() {
		err := c.ready(ctx, s)
		if err == nil {
			err = try(s)
		}
		if !notSent(err) {
			return err
		}
		causes = append(causes, err)
	}
	return nothingRan(causes)
}

// ErrNothingRan marks a failure after which a call can safely be made again.
var ErrNothingRan = errors.New("no upstream salt-api took the call, so nothing ran")

func nothingRan(causes []error) error {
	return errkind.Unavailable.Errorf("%w: %s", ErrNothingRan, joined(causes))
}

func joined(causes []error) string {
	return strings.ReplaceAll(errors.Join(causes...).Error(), "\n", "; ")
}
