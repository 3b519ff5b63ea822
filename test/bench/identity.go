//go:build linux

package main

import (
	"context"
	"crypto"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"go.step.sm/crypto/x509util"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

const (
	issuerURL = "https://issuer.bench.test"
	manyRules = 1000
)

// issuer signs JWTs shaped like those of AWS, with RS256 as the platforms do. Its key goes into the policy.
type issuer struct {
	key  crypto.Signer
	jwks []byte
	jose.Signer
}

func newIssuer() (i issuer, err error) {
	if i.key, err = ca.RSA2048.Generate(); err != nil {
		return i, err
	}
	key := jose.JSONWebKey{Key: i.key, KeyID: "bench", Algorithm: string(jose.RS256), Use: "sig"}
	if i.jwks, err = json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{key.Public()}}); err != nil {
		return i, err
	}
	i.Signer, err = jose.NewSigner(jose.SigningKey{Algorithm: jose.RS256, Key: key}, nil)
	return i, err
}

// policy returns so many rules, of which only the last fits the hosts. One in ten of the
// others has the same names, and is told apart only by its account or by its role's glob.
func (i issuer) policy(rules int) string {
	var text strings.Builder
	fmt.Fprintf(&text, "identities:\n  cloud: {issuer: %q, jwks: '%s'}\nprotected_extensions: [pp_role]\nrules:\n", issuerURL, i.jwks)
	for n := rules - 1; n >= 0; n-- {
		account, role, domain := 100000000000+n, fmt.Sprint("team", n), fmt.Sprintf("team%d.bench.test", n)
		if n%10 == 0 {
			domain = "bench.test"
		}
		if n%20 == 0 {
			account = 100000000000
		}
		fmt.Fprintf(&text, `  - name: %[2]s
    identity: cloud
    claims:
      "https://sts.bench.test/": {account: "%[1]d", instance: "arn:cloud:ec2:*:instance/${id}"}
      sub: "arn:cloud:iam::*:role/%[2]s-*"
    from: [127.0.0.0/8]
    names: ["${id}.%[3]s"]
    extensions: {pp_role: %[2]s, pp_instance_id: "${id}"}
    cert_ttl: 7d
`, account, role, domain)
	}
	return text.String()
}

// vouch returns the hosts with a JWT in each request, for the CA with this root.
func (i issuer) vouch(hosts []host, root *x509.Certificate) ([]host, error) {
	type details struct {
		Account  string `json:"account"`
		Instance string `json:"instance"`
	}
	vouched := make([]host, len(hosts))
	return vouched, each(runtime.GOMAXPROCS(0), len(hosts), func(_, n int) error {
		h := hosts[n]
		publicKey, err := x509.MarshalPKIXPublicKey(h.key)
		if err != nil {
			return err
		}
		id, _, _ := strings.Cut(h.name, ".")
		text, err := jwt.Signed(i).Claims(jwt.Claims{
			Issuer: issuerURL, Subject: "arn:cloud:iam::100000000000:role/team0-web", ID: id,
			Audience: jwt.Audience{token.PuppetClaim(h.name, publicKey).Audience(ca.KeyHash(root))},
			IssuedAt: jwt.NewNumericDate(time.Now()), Expiry: jwt.NewNumericDate(time.Now().Add(time.Hour)),
		}).Claims(struct {
			Details details `json:"https://sts.bench.test/"`
		}{details{"100000000000", "arn:cloud:ec2:eu-west-1:100000000000:instance/" + id}}).Serialize()
		if err != nil {
			return err
		}
		request := x509util.CertificateRequest{Subject: x509util.Subject{CommonName: h.name}, ChallengePassword: token.EncodeIdentity(text), Signer: h.signer}
		csr, err := request.GetCertificateRequest()
		if err != nil {
			return err
		}
		h.csr = ca.EncodeRequest(csr.Raw)
		vouched[n] = h
		return nil
	})
}

// measureIdentity covers target 8. A P-256 CA signs so quickly that it hides nothing of what an identity costs.
func (b *bench) measureIdentity(ctx context.Context) error {
	b.fail(b.compareIdentity(ctx, ca.ECP256, 10*b.fleet))
	return b.compareIdentity(ctx, ca.RSA4096, b.fleet)
}

func (b *bench) compareIdentity(ctx context.Context, keyType ca.KeyType, count int) error {
	hosts, err := b.agents.next(count)
	if err != nil {
		return err
	}
	platform, err := newIssuer()
	if err != nil {
		return err
	}
	autosigning, err := b.newAuthority(ctx, keyType)
	if err != nil {
		return err
	}
	defer autosigning.stop()
	autosigning.name = "autosign"
	servers, requests := []*server{autosigning.server}, map[*server][]host{autosigning.server: hosts}
	for _, rules := range []int{1, manyRules} {
		at, err := b.newSite(b.database)
		if err != nil {
			return err
		}
		// Without autosign, a certificate shows that a rule admitted its host.
		authority, err := b.serve(ctx, at, keyType, nil, "--init", "--key-type", string(keyType), "--autosign", "false")
		if err != nil {
			return err
		}
		defer authority.stop()
		file := filepath.Join(b.work, "policy.yaml")
		if err := os.WriteFile(file, []byte(platform.policy(rules)), 0o600); err != nil {
			return err
		}
		if _, err := b.cli(ctx, authority, "policy", "set", file); err != nil {
			return err
		}
		authority.name, servers = fmt.Sprint("rule ", rules, " of ", rules), append(servers, authority.server)
		if requests[authority.server], err = platform.vouch(hosts, authority.issuers[len(authority.issuers)-1]); err != nil {
			return err
		}
	}
	rates, err := inTurns(servers, func(s *server, turn int) (figure, error) {
		f, _, err := b.enrol(s, shareOf(requests[s], turn))
		return f, err
	})
	for _, byIdentity := range rates[1:] {
		b.compare("8", fmt.Sprint("Enrolment by identity, ", keyType), goal{AtLeast: 0.667}, byIdentity, rates[0])
	}
	return err
}
