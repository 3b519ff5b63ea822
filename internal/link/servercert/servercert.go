package servercert

import (
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
)

// fileSpace is ample for a key with its chain.
const fileSpace = 32 << 10

// keyTypes are in order of preference: P-256 makes handshakes cheap, and RSA is
// there for the clients that know nothing else.
var keyTypes = []ca.KeyType{ca.ECP256, ca.RSA2048}

// Trust is what a listener needs of the CA chain. It is zero until there is one.
type Trust struct {
	Chain *ca.Chain
	// Signer issues new certificates, and Succession leads to it from the fleet's first CA.
	Signer     *x509.Certificate
	Succession []*x509.Certificate
	ClientCAs  *x509.CertPool
	// Verify checks the certificate that a client shows.
	Verify func(*x509.Certificate, x509.ExtKeyUsage, time.Time) error
}

// Certificates are the server certificates of one process, each kept in one
// file with its key. It is safe for concurrent use.
type Certificates struct {
	dir   string
	trust func() Trust

	mu     sync.Mutex
	held   map[ca.KeyType]pair
	config *tls.Config // made from held and chain, or nil
	chain  *ca.Chain
}

type pair struct {
	cert *x509.Certificate
	key  crypto.Signer
}

// Source says where certificates come from.
type Source struct {
	// Outdated reports whether a certificate must be replaced although it is not yet due.
	Outdated func(*x509.Certificate) bool
	// Certify has a key certified.
	Certify func(context.Context, crypto.Signer) (*x509.Certificate, error)
}

// Open reads the certificates in dir. One that is missing or
// unreadable is left for Refresh to make.
func Open(dir string, trust func() Trust) *Certificates {
	c := &Certificates{dir: dir, trust: trust, held: map[ca.KeyType]pair{}}
	for _, keyType := range keyTypes {
		text, _ := textfile.ReadRegular(c.path(keyType))
		certs, certErr := ca.ParseCertificates(text)
		key, keyErr := keyfile.Parse(text)
		if certErr == nil && keyErr == nil && ca.SameKey(certs[0].PublicKey, key.Public()) {
			c.held[keyType] = pair{certs[0], key}
		}
	}
	return c
}

func (c *Certificates) path(keyType ca.KeyType) string {
	return filepath.Join(c.dir, string(keyType)+".pem")
}

// Held returns the certificates that handshakes show.
func (c *Certificates) Held() (certs []*x509.Certificate) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, held := range c.held {
		certs = append(certs, held.cert)
	}
	return certs
}

// Ready reports whether a handshake can succeed.
func (c *Certificates) Ready() bool {
	_, err := c.currentConfig()
	return err == nil
}

// Refresh replaces, with a new key, each certificate that is missing, outdated,
// from another issuer, or past the middle of its life. It needs a chain, and one caller at a time.
func (c *Certificates) Refresh(ctx context.Context, source Source, now time.Time) error {
	trust := c.trust()
	for _, keyType := range keyTypes {
		c.mu.Lock()
		cert := c.held[keyType].cert
		c.mu.Unlock()
		if cert != nil && !ca.RenewalDue(cert, trust.Signer, now) && !source.Outdated(cert) {
			continue
		}
		if err := c.replace(ctx, source, keyType); err != nil {
			return fmt.Errorf("get a server certificate: %w", err)
		}
	}
	return nil
}

func (c *Certificates) replace(ctx context.Context, source Source, keyType ca.KeyType) error {
	key, err := keyType.Generate()
	if err != nil {
		return err
	}
	keyPEM, err := keyfile.Encode(key)
	if err != nil {
		return err
	}
	if err := durable.MkdirAll(c.dir, 0o700, nil); err != nil {
		return err
	}
	// Each attempt on a full disk would put one more certificate on record that nobody holds.
	if err := durable.CheckSpace(c.dir, fileSpace); err != nil {
		return err
	}
	cert, err := source.Certify(ctx, key)
	if err != nil {
		return err
	}
	if err := durable.WriteFile(c.path(keyType), append(ca.EncodeCertificates(c.trust().Chain.Path(cert)...), keyPEM...), 0o600); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.held[keyType], c.config = pair{cert, key}, nil
	return nil
}

// TLSConfig returns a server configuration that follows renewals and the chain.
// It sends every issuer, and verifies a client certificate if one is shown.
func (c *Certificates) TLSConfig() *tls.Config {
	return &tls.Config{
		MinVersion:         tls.VersionTLS12,
		GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return c.currentConfig() },
	}
}

// TLSConfigWithSuccession also sends the succession, after the root, to the clients that
// ask for it. Others may refuse what is no part of the path.
func (c *Certificates) TLSConfigWithSuccession() *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS12,
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			config, err := c.currentConfig()
			if err != nil {
				return nil, err
			}
			var succession []*x509.Certificate
			if slices.Contains(hello.SupportedProtos, peerid.WantsSuccession) {
				succession = c.trust().Succession
			}
			config = config.Clone()
			// crypto/tls can verify all that we issue, and its alert then tells the client why it was refused.
			config.ClientAuth, config.VerifyConnection = tls.VerifyClientCertIfGiven, nil
			config.Certificates = slices.Clone(config.Certificates)
			for i := range config.Certificates {
				cert := &config.Certificates[i]
				for _, link := range succession {
					cert.Certificate = append(slices.Clip(cert.Certificate), link.Raw)
				}
			}
			return config, nil
		},
	}
}

func (c *Certificates) currentConfig() (*tls.Config, error) {
	trust := c.trust()
	c.mu.Lock()
	defer c.mu.Unlock()
	if trust.Chain == nil || len(c.held) == 0 {
		return nil, errors.New("no server certificate yet")
	}
	if c.config != nil && c.chain == trust.Chain {
		return c.config, nil
	}
	var certs []tls.Certificate
	for _, keyType := range keyTypes {
		if held, ok := c.held[keyType]; ok {
			cert := tls.Certificate{PrivateKey: held.key, Leaf: held.cert}
			for _, link := range trust.Chain.Path(held.cert) {
				cert.Certificate = append(cert.Certificate, link.Raw)
			}
			certs = append(certs, cert)
		}
	}
	c.chain, c.config = trust.Chain, &tls.Config{
		MinVersion:   tls.VersionTLS12,
		Certificates: certs,
		ClientAuth:   tls.RequestClientCert,
		ClientCAs:    trust.ClientCAs,
		// Small first records help a browser to draw early. Our clients need whole replies, and each record is a system call.
		DynamicRecordSizingDisabled: true,
		VerifyConnection: func(conn tls.ConnectionState) error {
			if len(conn.PeerCertificates) == 0 {
				return nil
			}
			return c.trust().Verify(conn.PeerCertificates[0], x509.ExtKeyUsageClientAuth, time.Now())
		},
	}
	return c.config, nil
}
