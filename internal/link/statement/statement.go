package statement

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"math/big"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// Message is what is signed. Each kind starts with words that nothing else which a host's key signs starts with.
type Message []byte

// Leave returns the message of a request to leave.
func Leave(r *pb.LeaveRequest, enrolment []byte) Message {
	return fmt.Appendf(nil, "fleetpki leave v1\n%d\n%q\n%x", r.GetKind(), r.GetName(), enrolment)
}

// CheckIn returns the message of a check-in.
func CheckIn(r *pb.CheckInRequest) Message {
	return append([]byte("fleetpki check-in v1\n"), r.GetStatement()...)
}

// Sign returns the signature of an RSA or ECDSA key.
func (m Message) Sign(key crypto.Signer) ([]byte, error) {
	return crypto.SignMessage(key, rand.Reader, m, crypto.SHA256)
}

// Verify reports whether a signature is that of a key.
func (m Message) Verify(key crypto.PublicKey, signature []byte) bool {
	algorithm := x509.SHA256WithRSA
	if _, ok := key.(*ecdsa.PublicKey); ok {
		algorithm = x509.ECDSAWithSHA256
	}
	return (&x509.Certificate{PublicKey: key}).CheckSignature(algorithm, m, signature) == nil
}

// maxCAs and maxNumber are far more than any bundle or CRL has. They bound what a host can have stored.
const maxCAs, maxNumber = 16, 64

// ReadCheckIn returns what a request says, which is not yet verified.
func ReadCheckIn(r *pb.CheckInRequest) (*pb.CheckIn, error) {
	said := &pb.CheckIn{}
	err := proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(r.GetStatement(), said)
	held := said.GetHolding()
	if err != nil || !ca.CanHaveName(said.GetName()) || len(held.GetCas()) > maxCAs || max(len(held.GetBundleDigest()), len(held.GetIssuerId()), len(held.GetSerial())) > maxNumber ||
		slices.ContainsFunc(held.GetCas(), func(c *pb.HeldCA) bool { return max(len(c.GetId()), len(c.GetCrlNumber())) > maxNumber }) {
		return nil, errkind.Invalid.Errorf("this is no check-in of a host; send it with `fleetpki renew puppet`")
	}
	return said, nil
}

// A request for a new key names the key that it replaces. Any other request could be
// a copy of another host's, which proves nothing about who sends it.
func rekeyName(oldIdentity string) string { return "fleetpki rekey " + oldIdentity }

// NewKeyRequest returns a request in DER by which key asks to replace the key with an identity.
func NewKeyRequest(key crypto.Signer, oldIdentity string) ([]byte, error) {
	return x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: pkix.Name{CommonName: rekeyName(oldIdentity)}}, key)
}

// NewKey returns the key that a check-in asks to move to, or nil.
func NewKey(said *pb.CheckIn) (crypto.PublicKey, error) {
	if said.GetNewKeyRequest() == nil {
		return nil, nil
	}
	request, err := ca.ParseKeyRequest(said.GetNewKeyRequest())
	if err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	if request.Subject.CommonName != rekeyName(said.GetKeyIdentity()) {
		return nil, errkind.Invalid.Errorf("the new key's request was not made for this rekey; send it with `fleetpki renew puppet --rekey`")
	}
	return request.PublicKey, nil
}

// Holding describes a bundle and its CRLs. crlOf returns that of a CA's id, or nil.
func Holding(bundle []*x509.Certificate, crlOf func(id string) *x509.RevocationList) *pb.Holding {
	holding, digest := &pb.Holding{}, sha256.New()
	for _, cert := range bundle {
		digest.Write(cert.Raw)
		id := ca.IssuerID(cert)
		if crl := crlOf(id); crl != nil {
			held := &pb.HeldCA{Id: id, CrlNextUpdate: timestamppb.New(crl.NextUpdate)}
			if crl.Number != nil {
				held.CrlNumber = crl.Number.Bytes()
			}
			holding.Cas = append(holding.Cas, held)
		}
	}
	holding.BundleDigest = digest.Sum(nil)
	return holding
}

// Reaches reports whether held has the bundle of wanted, and no earlier CRL. CRLs without numbers are not compared.
func Reaches(held, wanted *pb.Holding) bool {
	number := func(c *pb.HeldCA) *big.Int { return new(big.Int).SetBytes(c.GetCrlNumber()) }
	return slices.Equal(held.GetBundleDigest(), wanted.GetBundleDigest()) && slices.EqualFunc(held.GetCas(), wanted.GetCas(), func(has, wants *pb.HeldCA) bool {
		return len(has.GetCrlNumber()) == 0 || number(has).Cmp(number(wants)) >= 0
	})
}
