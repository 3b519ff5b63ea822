package authority

import (
	"context"
	"crypto"
	"crypto/x509"
	"encoding/asn1"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/crypto/ocsp"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// ocspTTL is how long a client may rely on a response, and ocspReuse how long we serve it.
	ocspTTL, ocspReuse = time.Hour, 10 * time.Minute
	maxOCSPResponses   = 10_000
	// maxSerialSize is in bytes. RFC 5280 allows 20, but an imported host's may be longer.
	maxSerialSize = cadir.MaxSerialBits / 8
)

// ocspResponder keeps strangers from occupying the CA's key: it reuses
// responses, and signs one at a time.
type ocspResponder struct {
	signing sync.Mutex

	mu        sync.Mutex
	since     time.Time
	responses map[ocspQuestion][]byte
}

// ocspQuestion includes the answer, so that a revocation misses the cache at once.
type ocspQuestion struct {
	// issuerName is the client's hash of it, which the response repeats. Clients spell that name in different ways.
	issuerID, issuerName, serial string
	hash                         crypto.Hash
	known, revoked               bool
}

func newOCSPResponder() *ocspResponder {
	return &ocspResponder{responses: map[ocspQuestion][]byte{}}
}

func (r *ocspResponder) recall(q ocspQuestion, now time.Time) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	if now.Sub(r.since).Abs() > ocspReuse || len(r.responses) >= maxOCSPResponses {
		r.since = now
		clear(r.responses)
	}
	return r.responses[q]
}

func (r *ocspResponder) keep(q ocspQuestion, response []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.responses[q] = response
}

// parseOCSPRequest leaves out a request's signature and its signer's name, both of which
// the library refuses. They need no check, since everyone gets the same answer.
func parseOCSPRequest(der []byte) (*ocsp.Request, error) {
	// Decoding passes over the extensions and the signature, which come last.
	var request struct {
		TBS struct {
			Version   int           `asn1:"explicit,tag:0,default:0,optional"`
			Requestor asn1.RawValue `asn1:"explicit,tag:1,optional"`
			Questions asn1.RawValue
		}
	}
	if rest, err := asn1.Unmarshal(der, &request); err != nil || len(rest) > 0 {
		return nil, errors.New("not an OCSP request")
	}
	request.TBS.Requestor = asn1.RawValue{}
	unsigned, err := asn1.Marshal(request)
	if err != nil {
		return nil, err
	}
	return ocsp.ParseRequest(unsigned)
}

// AnswerOCSP answers anyone's request about a leaf certificate, both in DER.
func (a *Authority) AnswerOCSP(ctx context.Context, c Caller, der []byte) ([]byte, error) {
	request, err := parseOCSPRequest(der)
	if err != nil || request.SerialNumber.Sign() < 0 || len(request.SerialNumber.Bytes()) > maxSerialSize {
		return ocsp.MalformedRequestErrorResponse, nil
	}
	issuers := a.Trust().Issuers
	i := slices.IndexFunc(issuers, func(cert *x509.Certificate) bool { return ca.AsksAbout(request, cert) })
	if i < 0 {
		return ocsp.UnauthorizedErrorResponse, nil
	}
	id, serial := ca.IssuerID(issuers[i]), request.SerialNumber.Bytes()
	issuance, err := state.Read(ctx, a.db, func(v *state.View) *pb.Issuance { return v.Issuance(id, serial) })
	if err != nil {
		return nil, err
	}
	q := ocspQuestion{id, string(request.IssuerNameHash), string(serial), request.HashAlgorithm, issuance != nil, issuance.GetRevocation() != nil}
	if response := a.ocsp.recall(q, a.now()); response != nil {
		return response, nil
	}
	slot, err := a.settings().OCSPLimiter.Enter(ctx, c, a.now())
	if err != nil {
		return nil, err
	}
	defer slot.Release()
	issuer, err := a.keys.Issuer(issuers[i])
	if err != nil {
		return nil, err
	}
	var revoked *ca.Revoked
	if q.revoked {
		revoked = new(state.RevokedEntry(issuance))
	}
	a.ocsp.signing.Lock()
	defer a.ocsp.signing.Unlock()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if err := a.clock.Failure(); err != nil {
		return nil, err
	}
	from, length := a.clock.Span(ocspTTL)
	response, err := issuer.SignOCSP(request, q.known, revoked, from, length)
	if err == nil {
		a.ocsp.keep(q, response)
	}
	return response, err
}
