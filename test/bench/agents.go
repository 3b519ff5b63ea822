//go:build linux

package main

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"io"
	"math/big"
	"math/bits"
	"runtime"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/ca"
)

type host struct {
	name   string
	key    crypto.PublicKey
	csr    []byte
	signer crypto.Signer
}

func newHost(name string, key crypto.Signer) (host, error) {
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: pkix.Name{CommonName: name}}, key)
	return host{name, key.Public(), ca.EncodeRequest(der), key}, err
}

const (
	primesPerKey = 2048 / 64
	exponent     = 65537
)

// agents makes hosts that each have an RSA-2048 key of their own, as real agents do. A million
// real keys would take a day to make, and their requests longer to sign than to enrol. These keys
// are products of 32 small primes. They cost a server the same and protect nothing.
type agents struct {
	// prefix keeps these hosts apart from those that a peer already has.
	prefix string
	// primes has two for each place, and the bits of a host's number choose between them.
	primes [primesPerKey][2]prime
	made   int
}

type prime struct {
	value *big.Int
	// private is the private exponent modulo value-1.
	private uint64
}

func newAgents() (*agents, error) {
	a := &agents{prefix: strings.ToLower(rand.Text()[:6])}
	for n := 0; n < 2*primesPerKey; {
		p, err := rand.Prime(rand.Reader, 64)
		if err != nil {
			return nil, err
		}
		// Primes this near to 2^64 give a product of the full length.
		private := new(big.Int).ModInverse(big.NewInt(exponent), new(big.Int).SetUint64(p.Uint64()-1))
		if p.Uint64()>>58 == 63 && private != nil {
			a.primes[n/2][n%2] = prime{p, private.Uint64()}
			n++
		}
	}
	return a, nil
}

// next returns hosts whose names and keys are new.
func (a *agents) next(count int) ([]host, error) {
	return a.named(count, func(n int) string { return fmt.Sprintf("%s-%d.bench.test", a.prefix, n) })
}

// named returns hosts whose keys are new.
func (a *agents) named(count int, name func(n int) string) ([]host, error) {
	hosts, first := make([]host, count), a.made
	a.made += count
	return hosts, each(runtime.GOMAXPROCS(0), count, func(_, n int) (err error) {
		hosts[n], err = newHost(name(first+n), a.key(first+n))
		return err
	})
}

func (a *agents) key(n int) *weakKey {
	k := &weakKey{public: rsa.PublicKey{N: big.NewInt(1), E: exponent}}
	for place := range a.primes {
		k.primes[place] = &a.primes[place][n>>place&1]
		k.public.N.Mul(k.public.N, k.primes[place].value)
	}
	return k
}

// weakKey signs requests. Package rsa would not make use of its many primes.
type weakKey struct {
	public rsa.PublicKey
	primes [primesPerKey]*prime
}

func (k *weakKey) Public() crypto.PublicKey { return &k.public }

// sha256Info comes before the digest in a PKCS #1 v1.5 signature.
const sha256Info = "\x30\x31\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x01\x05\x00\x04\x20"

// Sign works modulo each prime, and joins the results as RFC 8017 does in section 5.2.1.
func (k *weakKey) Sign(_ io.Reader, digest []byte, opts crypto.SignerOpts) ([]byte, error) {
	if opts != crypto.SHA256 {
		return nil, errors.New("this key signs only with PKCS #1 v1.5 and SHA-256")
	}
	padding := bytes.Repeat([]byte{0xff}, k.public.Size()-3-len(sha256Info)-len(digest))
	padded := slices.Concat([]byte{0, 1}, padding, []byte{0}, []byte(sha256Info), digest)
	message, signature, product := new(big.Int).SetBytes(padded), new(big.Int), big.NewInt(1)
	var quotient, step, inverse, scratch big.Int
	for _, p := range k.primes {
		quotient.QuoRem(message, p.value, &step)
		step.SetUint64(power(step.Uint64(), p.private, p.value.Uint64()))
		quotient.QuoRem(signature, p.value, &scratch)
		step.Sub(&step, &scratch)
		quotient.QuoRem(product, p.value, &scratch)
		inverse.SetUint64(power(scratch.Uint64(), p.value.Uint64()-2, p.value.Uint64()))
		step.Mod(scratch.Mul(&step, &inverse), p.value)
		signature.Add(signature, scratch.Mul(&step, product))
		product.Mul(product, p.value)
	}
	return signature.FillBytes(padded), nil
}

// power is big.Int's Exp for one word, at a tenth of the cost. base must be below the modulus.
func power(base, exponent, modulus uint64) uint64 {
	times := func(a, b uint64) uint64 {
		high, low := bits.Mul64(a, b)
		_, rest := bits.Div64(high, low, modulus)
		return rest
	}
	result := uint64(1)
	for ; exponent > 0; exponent, base = exponent>>1, times(base, base) {
		if exponent&1 == 1 {
			result = times(result, base)
		}
	}
	return result
}
