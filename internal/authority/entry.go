package authority

import (
	"crypto/x509"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// bareHostEntry and bareMinionEntries parse nothing, for a listing of names and states.
func bareHostEntry(host *pb.Host) *pb.Entry {
	return &pb.Entry{Name: host.GetName(), Kind: pb.Kind_KIND_PUPPET, State: state.HostState(host)}
}

func bareMinionEntries(minion *pb.Minion) []*pb.Entry {
	var entries []*pb.Entry
	for _, key := range minion.GetKeys() {
		entries = append(entries, &pb.Entry{Name: minion.GetId(), Kind: pb.Kind_KIND_SALT, State: key.GetState()})
	}
	return entries
}

// certnameEntries describes a name's host, and then each certificate that has none.
func certnameEntries(n state.Certname, describe func(*pb.Host) *pb.Entry) []*pb.Entry {
	var entries []*pb.Entry
	if n.Host != nil {
		entries = append(entries, describe(n.Host))
	}
	for _, issuance := range n.SerialOnly {
		entries = append(entries, &pb.Entry{
			Name: n.Name, Kind: pb.Kind_KIND_PUPPET, State: pb.State_STATE_SIGNED, Serial: state.FormatSerial(issuance.GetSerial()), SerialOnly: true,
			Since: issuance.GetNotBefore(), NotBefore: issuance.GetNotBefore(), NotAfter: issuance.GetNotAfter(),
			Note: "only its serial is on record",
		})
	}
	return entries
}

// hostEntry describes a host. One that cannot be parsed is still listed, so that it can be cleaned.
func (a *Authority) hostEntry(host *pb.Host) *pb.Entry {
	e := &pb.Entry{
		Name: host.GetName(), Kind: pb.Kind_KIND_PUPPET, State: state.HostState(host),
		Fingerprint: state.HostFingerprint(host), Since: host.GetSince(),
	}
	subject, err := a.describeDER(e, host)
	if err != nil {
		e.Note = "it cannot be read: " + err.Error()
		return e
	}
	e.AltNames, e.Extensions = subject.AltNames.Besides(host.GetName()).Labelled(), state.ExtensionValues(subject)
	return e
}

func (a *Authority) describeDER(e *pb.Entry, host *pb.Host) (ca.Subject, error) {
	if waiting := host.GetRequest(); waiting != nil {
		request, err := ca.DecodeRequest(waiting.GetDer())
		if err != nil {
			return ca.Subject{}, err
		}
		e.Source, e.Note, e.Pem = waiting.GetSource(), waiting.GetHeldBecause(), string(ca.EncodeRequest(request.DER))
		if waiting.GetFrontend() != "" {
			e.SeenBy = []string{waiting.GetFrontend()}
		}
		if err := a.settings().Allows().Check(request.Subject); err != nil && e.GetNote() == "" {
			e.Note = err.Error()
		}
		return request.Subject, nil
	}
	cert, err := x509.ParseCertificate(host.GetCertificate())
	if err != nil {
		return ca.Subject{}, err
	}
	e.Serial, e.Pem = state.FormatSerial(cert.SerialNumber.Bytes()), string(ca.EncodeCertificate(cert.Raw))
	e.NotBefore, e.NotAfter = timestamppb.New(cert.NotBefore), timestamppb.New(cert.NotAfter)
	if !host.GetRevoked() && a.now().After(cert.NotAfter) {
		e.Note = "expired"
	}
	return ca.SubjectOf(cert), nil
}

func minionEntries(minion *pb.Minion) []*pb.Entry {
	conflict := state.Claims(minion).Conflict()
	var entries []*pb.Entry
	for _, key := range minion.GetKeys() {
		e := &pb.Entry{
			Name: minion.GetId(), Kind: pb.Kind_KIND_SALT, State: key.GetState(), Fingerprint: keystore.Fingerprint(key.GetText()),
			Since: key.GetSince(), SeenBy: key.GetSeenBy(), Conflict: conflict, Identity: key.GetIdentity(), Pem: key.GetText(),
		}
		if parsed, err := keystore.ParseKey([]byte(key.GetText())); err == nil {
			e.Note = parsed.Warning()
		}
		entries = append(entries, e)
	}
	return entries
}

// memberEntries describes each live client certificate of a frontend or admin, or else its last one.
func (a *Authority) memberEntries(v *state.View, kind pb.Kind, name string) []*pb.Entry {
	all := slices.DeleteFunc(v.IssuedTo(memberRoles[kind], name), (*pb.Issuance).GetListener)
	slices.SortFunc(all, func(x, y *pb.Issuance) int { return x.GetNotBefore().AsTime().Compare(y.GetNotBefore().AsTime()) })
	var entries []*pb.Entry
	for i, issuance := range all {
		if !state.IsLive(issuance, a.now()) && (i < len(all)-1 || len(entries) > 0) {
			continue
		}
		grant := issuance.GetGrant()
		e := &pb.Entry{
			Name: name, Kind: kind, State: pb.State_STATE_SIGNED, Serial: state.FormatSerial(issuance.GetSerial()),
			Since:     timestamppb.New(issuance.GetNotBefore().AsTime().Add(ca.Backdate)),
			NotBefore: issuance.GetNotBefore(), NotAfter: issuance.GetNotAfter(), AltNames: ca.SortAltNames(grant.GetAltNames()).Labelled(),
		}
		if revocation := issuance.GetRevocation(); revocation != nil {
			e.State, e.Since = pb.State_STATE_REVOKED, revocation.GetTime()
		}
		if a.now().After(issuance.GetNotAfter().AsTime()) {
			e.Note = "expired"
		} else if len(grant.GetPatterns()) > 0 {
			e.Note = "limited to " + strings.Join(grant.GetPatterns(), " ")
		}
		entries = append(entries, e)
	}
	return entries
}
