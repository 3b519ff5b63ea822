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
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/state"
)

// crlAttempts is ample: any list that another authority began after our call serves as well as ours.
const crlAttempts = 10

// RefreshCRLs returns once the served CRLs hold every revocation committed
// before the call. Callers that arrive during one signing share the next.
func (s *Signer) RefreshCRLs(ctx context.Context) error {
	// A revocation that is committed gets its CRL even if its caller has left.
	ctx = context.WithoutCancel(ctx)
	for attempt := 1; ; attempt++ {
		if err := s.tryCRLs(ctx); !errors.Is(err, state.ErrOvertaken) || attempt == crlAttempts {
			return err
		}
	}
}

// Refreshing reports whether RefreshCRLs has found a list out of date, and has yet to store the next.
func (s *Signer) Refreshing() bool { return s.refreshing.Load() > 0 }

// ChangeAndRefresh commits a change that may revoke, and returns once the CRLs hold it.
func (s *Signer) ChangeAndRefresh(ctx context.Context, c commit.Caller, fn func(*state.Tx) error) error {
	if _, err := s.commit.Change(ctx, c, fn); err != nil {
		return err
	}
	return s.RefreshCRLs(ctx)
}

func (s *Signer) tryCRLs(ctx context.Context) error {
	trust, err := s.db.CurrentTrust(ctx)
	if err != nil {
		return err
	}
	for _, issuer := range trust.Issuers {
		needed, err := s.db.LastRevocation(ctx, ca.IssuerID(issuer))
		if err != nil {
			return err
		}
		if err := s.refreshCRL(ctx, issuer, needed); err != nil {
			return err
		}
	}
	return nil
}

func (s *Signer) crlReaches(issuerID string, revision uint64) bool {
	trust := s.db.Trust()
	list := trust.Lists[issuerID]
	return !trust.IssuesLeaves(issuerID) || list.Revision >= revision && !s.crlDue(list)
}

// crlDue gives a list the benefit of any doubt about the time. Otherwise two authorities
// that differ in that doubt could each find the other's list due, without end.
// A list with a lifetime of its own goes by the clock, since it must not end even if that is right.
func (s *Signer) crlDue(list *state.List) bool {
	if ttl := s.settings().CRLTTL; ttl != list.TTL {
		return true
	} else if ttl > 0 {
		return ca.CRLDueFor(list.RevocationList, s.clock.Now(), ttl)
	}
	at := s.clock.Earliest()
	if list.ThisUpdate.After(at) && !list.ThisUpdate.After(s.clock.Now()) {
		at = list.ThisUpdate
	}
	return ca.CRLDue(list.RevocationList, at)
}

func (s *Signer) refreshCRL(ctx context.Context, cert *x509.Certificate, needed uint64) error {
	id := ca.IssuerID(cert)
	if s.crlReaches(id, needed) {
		return nil
	}
	s.refreshing.Add(1)
	defer s.refreshing.Add(-1)
	s.TrustLock.Lock()
	defer s.TrustLock.Unlock()
	if s.crlReaches(id, needed) {
		return nil
	}
	crl, err := s.SignCRL(ctx, s.db.Trust().Chain.Find(id))
	if err != nil {
		return err
	}
	_, err = s.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		tx.PutCRLs(crl)
		return nil
	})
	return err
}

// SignCRL signs the next list of an issuer. The caller holds TrustLock until that is stored.
func (s *Signer) SignCRL(ctx context.Context, cert *x509.Certificate) (*pb.CRL, error) {
	return s.signCRL(ctx, cert, s.settings().CRLTTL)
}

// SignLastCRL is SignCRL for a CA that stays trusted but signs no more, so that its list must not be short.
func (s *Signer) SignLastCRL(ctx context.Context, cert *x509.Certificate) (*pb.CRL, error) {
	return s.signCRL(ctx, cert, 0)
}

func (s *Signer) signCRL(ctx context.Context, cert *x509.Certificate, ttl time.Duration) (*pb.CRL, error) {
	issuer, err := s.keys.Issuer(cert)
	if err != nil {
		return nil, err
	}
	crl := &pb.CRL{IssuerId: ca.IssuerID(cert)}
	from, length := s.clock.Span(ttl)
	var (
		previous *x509.RevocationList
		revoked  []ca.Revoked
		extends  bool
	)
	if err := s.db.View(ctx, func(v *state.View) error {
		var list *state.List
		listed := 0
		if list, revoked, extends = v.Unlisted(crl.GetIssuerId()); list != nil {
			previous, listed = list.RevocationList, list.Revoked
		}
		crl.Revision, previous = v.Head().Revision, state.AboveFloor(previous, v.Epoch())
		if extends = extends && previous == list.RevocationList && ca.CRLExtendable(previous, from); extends {
			previous = list.WithRaw()
		} else {
			revoked = slices.AppendSeq(make([]ca.Revoked, 0, listed+listed/8), v.Revocations(crl.GetIssuerId()))
		}
		return nil
	}); err != nil {
		return nil, err
	}
	var until time.Time
	if ttl > 0 {
		crl.Ttl, until = durationpb.New(ttl), from.Add(length)
	}
	switch {
	case extends:
		crl.Der, err = issuer.ExtendCRL(revoked, previous, from, until)
	case ttl > 0:
		crl.Der, err = issuer.SignCRLUntil(revoked, previous, from, until)
	default:
		crl.Der, err = issuer.SignCRL(revoked, previous, from)
	}
	return crl, err
}

const (
	// ocspTTL is how long a client may rely on a response, and ocspReuse how long we serve it.
	ocspTTL, ocspReuse = time.Hour, 10 * time.Minute
	maxOCSPResponses   = 10_000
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
	if err != nil || request.SerialNumber.Sign() < 0 || request.SerialNumber.BitLen() > state.MaxSerialBits {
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
