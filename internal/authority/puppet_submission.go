package authority

import (
	"crypto/sha256"
	"crypto/x509"
	"errors"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
)

var errStrayToken = errors.New("the request holds a token outside its challengePassword; " +
	"in csr_attributes.yaml put it under custom_attributes, as 1.2.840.113549.1.9.7, then run `puppet ssl clean`")

// submission is a Puppet request that no longer holds any token.
type submission struct {
	*ca.Request
	// digest is of the request as it was sent.
	digest []byte
	// blanked means that it came with a whole token, as a stock agent sends it.
	blanked bool
	// claim and proof are what its token, if it showed one, must bear out.
	claim token.Claim
	proof *pb.TokenProof
	// tokenRefusal says why that token did not admit it.
	tokenRefusal string
}

func digestOf(der []byte) []byte {
	digest := sha256.Sum256(der)
	return digest[:]
}

func readSubmission(name string, csr []byte) (submission, error) {
	request, err := ca.ParseRequest(name, csr)
	if err != nil {
		// The cause quotes the name at fault, and refusals are recorded.
		if token.Within(err.Error()) {
			err = errStrayToken
		}
		return submission{}, err
	}
	publicKey, err := x509.MarshalPKIXPublicKey(request.PublicKey)
	if err != nil {
		return submission{}, err
	}
	password := request.ChallengePassword
	s := submission{Request: request, digest: digestOf(request.DER), claim: token.PuppetClaim(name, publicKey), proof: token.DecodeProof(password)}
	if s.blanked = token.Within(password); s.blanked {
		if secret, err := token.Parse(password); err == nil {
			s.proof = secret.Prove(s.claim)
		}
		if s.Request, err = ca.DecodeRequest(token.BlankOut(request.DER, password)); err != nil {
			return submission{}, err
		}
	}
	// Anywhere else a token would be published, and in an extension it would enter the certificate.
	if token.Within(string(s.DER)) {
		return submission{}, errStrayToken
	}
	return s, nil
}

func (s submission) showsToken() bool { return s.blanked || s.proof != nil }

// recordSigned records a request that was signed on arrival, and so never waited.
func (s submission) recordSigned(tx *state.Tx, d signer.Unrecorded, why string) {
	tx.Log(&pb.Event{Action: pb.Action_ACTION_REQUESTED, Kind: pb.Kind_KIND_PUPPET, Name: s.Name, Fingerprint: ca.FormatDigest(s.digest)})
	d.RecordHost(tx, s.digest, pb.Action_ACTION_SIGNED, why)
}
