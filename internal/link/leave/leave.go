package leave

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/x509"
	"fmt"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// message starts with words that nothing else which a host's key signs starts with.
func message(r *pb.LeaveRequest, enrolment []byte) []byte {
	return fmt.Appendf(nil, "fleetpki leave v1\n%d\n%q\n%x", r.GetKind(), r.GetName(), enrolment)
}

// Sign returns the signature for a request, by an RSA or ECDSA key.
func Sign(key crypto.Signer, r *pb.LeaveRequest, enrolment []byte) ([]byte, error) {
	return crypto.SignMessage(key, rand.Reader, message(r, enrolment), crypto.SHA256)
}

// Verify reports whether a request has the signature of a key.
func Verify(key crypto.PublicKey, r *pb.LeaveRequest, enrolment []byte) bool {
	algorithm := x509.SHA256WithRSA
	if _, ok := key.(*ecdsa.PublicKey); ok {
		algorithm = x509.ECDSAWithSHA256
	}
	return (&x509.Certificate{PublicKey: key}).CheckSignature(algorithm, message(r, enrolment), r.GetSignature()) == nil
}
