package signer

import (
	"context"
	"crypto"
	"crypto/x509"
	"encoding/asn1"
	"errors"
	"slices"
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
	// MaxSerialSize is in bytes. RFC 5280 allows 20, but an imported host's may be longer.
	MaxSerialSize = cadir.MaxSerialBits / 8
)

type ocspResponse struct {
	der    []byte
	signed time.Time
}

// ocspQuestion includes the answer, so that a revocation misses the cache at once.
type ocspQuestion struct {
	// issuerName is the client's hash of it, which the response repeats. Clients spell that name in different ways.
	issuerID, issuerName, serial string
	hash                         crypto.Hash
	known, revoked               bool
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

// AnswerOCSP answers anyone's request about a leaf certificate, both in DER. Anyone may ask, so the
// CA's key is spared: responses are reused, one is signed at a time, and acquire, the client's rate limit, comes first.
func (s *Signer) AnswerOCSP(ctx context.Context, der []byte, acquire func() (release func(), err error)) ([]byte, error) {
	request, err := parseOCSPRequest(der)
	if err != nil || request.SerialNumber.Sign() < 0 || len(request.SerialNumber.Bytes()) > MaxSerialSize {
		return ocsp.MalformedRequestErrorResponse, nil
	}
	issuers := s.db.Trust().Issuers
	i := slices.IndexFunc(issuers, func(cert *x509.Certificate) bool { return ca.AsksAbout(request, cert) })
	if i < 0 {
		return ocsp.UnauthorizedErrorResponse, nil
	}
	id, serial := ca.IssuerID(issuers[i]), request.SerialNumber.Bytes()
	issuance, err := state.Read(ctx, s.db, func(v *state.View) *pb.Issuance { return v.Issuance(id, serial) })
	if err != nil {
		return nil, err
	}
	q := ocspQuestion{id, string(request.IssuerNameHash), string(serial), request.HashAlgorithm, issuance != nil, issuance.GetRevocation() != nil}
	if kept, ok := s.responses.Get(q); ok && s.clock.Now().Sub(kept.signed).Abs() <= ocspReuse {
		return kept.der, nil
	}
	release, err := acquire()
	if err != nil {
		return nil, err
	}
	defer release()
	issuer, err := s.keys.Issuer(issuers[i])
	if err != nil {
		return nil, err
	}
	var revoked *ca.Revoked
	if q.revoked {
		revoked = new(state.RevokedEntry(issuance))
	}
	s.signingOCSP.Lock()
	defer s.signingOCSP.Unlock()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if err := s.clock.Failure(); err != nil {
		return nil, err
	}
	from, length := s.clock.Span(ocspTTL)
	response, err := issuer.SignOCSP(request, q.known, revoked, from, length)
	if err == nil {
		s.responses.Add(q, ocspResponse{response, s.clock.Now()})
	}
	return response, err
}
