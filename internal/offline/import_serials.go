package offline

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/big"
	"slices"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/internal/state"
)

// counterSerialBits tells the serials of Puppet's counter from random ones.
const counterSerialBits = 63

// serialUse is all that an import remembers of a serial.
type serialUse struct {
	name        string
	inInventory bool
}

// holderGrant keeps any common name fit for an index and an inventory line.
func holderGrant(name string) *pb.Grant {
	name = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return '?'
		}
		return r
	}, commit.Clip(name, 255))
	return &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: name}
}

// revocationOf returns the revocation that a serial has here, or else at the source.
func (m *puppetImporter) revocationOf(serial []byte) *pb.Revocation {
	if held := m.before.issuance(serial).GetRevocation(); held != nil {
		return held
	}
	if entry := m.revoked[string(serial)]; entry != nil {
		return &pb.Revocation{Time: timestamppb.New(entry.RevocationTime), Reason: int32(entry.ReasonCode & 0xff)}
	}
	return nil
}

// revokeIfRefusedHere revokes what the source has issued to a name without knowing that it was
// turned away here: a renewal of a revoked certificate, or a rejected request.
func (m *puppetImporter) revokeIfRefusedHere(subject string, issuance *pb.Issuance) bool {
	name := issuance.GetGrant().GetName()
	if m.before.issuance(issuance.GetSerial()) != nil || !state.IsLive(issuance, m.now) {
		return false
	}
	last := m.before.latest(name)
	revokedHere := last.GetRevocation() != nil && m.revoked[string(last.GetSerial())] == nil && m.now.Before(last.GetNotAfter().AsTime())
	if !revokedHere && !m.before.rejected(name) {
		return false
	}
	issuance.Revocation = &pb.Revocation{Time: timestamppb.New(m.now), Reason: last.GetRevocation().GetReason()}
	m.note("revoked-here", subject, name+" was revoked or rejected here, and the source has issued it a certificate since", "revoked that certificate")
	return true
}

// putSerial puts an issuance on record, with its revocation, unless it is there already.
func (m *puppetImporter) putSerial(subject string, issuance *pb.Issuance) {
	serial, name := issuance.GetSerial(), issuance.GetGrant().GetName()
	held := m.before.issuance(serial)
	first, met := m.serials[string(serial)]
	if !met {
		m.serials[string(serial)] = serialUse{name: name}
		m.countSerial(serial)
	}
	switch {
	case met && first.name == name:
	case met:
		m.shareSerial(subject, issuance, first.name)
	case held.GetGrant() == nil:
		m.recordSerial(held, issuance)
	default:
		m.revokeKnown(held)
		if !m.before.holds(name, serial) {
			m.shareSerial(subject, issuance, held.GetGrant().GetName())
		}
	}
}

func (m *puppetImporter) countSerial(serial []byte) {
	if n := new(big.Int).SetBytes(serial); n.BitLen() <= counterSerialBits && n.Cmp(m.highest) > 0 {
		m.highest = n
	}
}

func (m *puppetImporter) recordSerial(held, issuance *pb.Issuance) {
	if held == nil {
		m.result.Serials++
	}
	revoked := issuance.GetRevocation() != nil && held.GetRevocation() == nil
	if revoked {
		m.result.Revocations++
	}
	m.write(func(tx *state.Tx) {
		tx.PutIssuance(issuance)
		if revoked {
			tx.Log(&pb.Event{
				Action: pb.Action_ACTION_REVOKED, Kind: state.KindOfRole[issuance.GetGrant().GetRole()], Name: issuance.GetGrant().GetName(),
				Serial: state.FormatSerial(issuance.GetSerial()), Detail: "by import",
			})
		}
	})
}

// revokeKnown applies the source's revocation, if any, to a serial that was on record.
func (m *puppetImporter) revokeKnown(held *pb.Issuance) {
	if held.GetRevocation() != nil || m.revoked[string(held.GetSerial())] == nil {
		return
	}
	revoked := proto.CloneOf(held)
	revoked.Revocation = m.revocationOf(held.GetSerial())
	m.recordSerial(held, revoked)

	host := m.before.Host(held.GetGrant().GetName())
	cert, err := x509.ParseCertificate(host.GetCertificate())
	if err != nil || host.GetRevoked() || m.signed[host.GetName()] || string(cert.SerialNumber.Bytes()) != string(held.GetSerial()) {
		return
	}
	m.putHost(cert, revoked.GetRevocation(), time.Time{})
}

// shareSerial files one serial under a second name too, so that revoking either reaches the CRL.
func (m *puppetImporter) shareSerial(subject string, second *pb.Issuance, firstName string) {
	m.note("duplicate-serial", subject, fmt.Sprintf("serial %s of %s is also that of %s", state.FormatSerial(second.GetSerial()), second.GetGrant().GetName(), firstName),
		"kept for both; revoking either locks out both")
	if m.before.holds(second.GetGrant().GetName(), second.GetSerial()) {
		return
	}
	m.write(func(tx *state.Tx) {
		first := tx.Issuance(m.issuerID, second.GetSerial())
		if second.GetNotAfter().AsTime().After(first.GetNotAfter().AsTime()) {
			first.NotAfter = second.GetNotAfter()
		}
		// The index keeps both names; the record is the first one's. An earlier release's frontend takes the last that it gets.
		second.Revocation = first.GetRevocation()
		tx.PutIssuance(second)
		tx.PutIssuance(first)
	})
}

// importInventory records the serials that have no file, so that revoking a name reaches them.
func (m *puppetImporter) importInventory(ctx context.Context) error {
	err := m.source.Inventory(func(line cadir.Line) error {
		m.importLine(line)
		return m.advance(ctx, "inventory", line.Number, 0)
	})
	if errors.Is(err, fs.ErrNotExist) {
		m.note("no-inventory", cadir.InventoryFile, "it is missing", "revoking a name will not reach certificates that it had before its current one")
		return nil
	}
	if err != nil {
		return err
	}
	var unlisted []string
	for serial, use := range m.serials {
		if !use.inInventory {
			unlisted = append(unlisted, fmt.Sprintf("it has no line for serial %s of %s", state.FormatSerial([]byte(serial)), use.name))
		}
	}
	slices.Sort(unlisted)
	for _, cause := range unlisted {
		m.note("not-in-inventory", cadir.InventoryFile, cause, "recorded from the certificate")
	}
	return nil
}

func (m *puppetImporter) importLine(line cadir.Line) {
	subject := fmt.Sprintf("%s line %d", cadir.InventoryFile, line.Number)
	if line.Err != nil {
		m.note("unreadable", subject, line.Err.Error(), "skipped")
		return
	}
	if m.describesCA(line) {
		return
	}
	serial := line.Serial.Bytes()
	issuance := &pb.Issuance{
		IssuerId: m.issuerID, Serial: serial, Grant: holderGrant(line.Name),
		NotBefore: timestamppb.New(line.NotBefore), NotAfter: timestamppb.New(line.NotAfter), Revocation: m.revocationOf(serial),
	}
	_, met := m.serials[string(serial)]
	if line.NotBefore.IsZero() || line.NotAfter.IsZero() {
		issuance.NotBefore, issuance.NotAfter = timestamppb.New(m.source.Signer.NotBefore), timestamppb.New(m.source.Signer.NotAfter)
		m.note("unreadable", subject, "its dates cannot be read", "without a certificate to say otherwise, it counts as valid for as long as the CA")
	}
	if !met && !m.revokeIfRefusedHere(subject, issuance) && state.IsLive(issuance, m.now) {
		m.note("live-without-file", subject, fmt.Sprintf("serial %s of %s is neither expired nor revoked, and has no file", state.FormatSerial(serial), line.Name),
			"it stays valid, and its name taken, until that name is revoked or cleaned")
	}
	m.putSerial(subject, issuance)
	m.serials[string(serial)] = serialUse{name: m.serials[string(serial)].name, inInventory: true}
}

// describesCA looks at the serial too, as the oldest CAs bear their server's certname.
func (m *puppetImporter) describesCA(line cadir.Line) bool {
	return slices.ContainsFunc(m.source.Chain.Certificates(), func(cert *x509.Certificate) bool {
		return strings.Join(strings.Fields(cert.Subject.CommonName), " ") == line.Name &&
			(cert.SerialNumber.Cmp(line.Serial) == 0 || ca.CheckName(line.Name) != nil)
	})
}

// importRevocations keeps the CRL entries that neither a file nor a line accounts for.
func (m *puppetImporter) importRevocations(ctx context.Context) error {
	for i, key := range slices.Sorted(maps.Keys(m.revoked)) {
		if _, met := m.serials[key]; !met {
			m.importRevocation([]byte(key))
		}
		if err := m.advance(ctx, "revocations", i+1, len(m.revoked)); err != nil {
			return err
		}
	}
	return nil
}

func (m *puppetImporter) importRevocation(serial []byte) {
	m.countSerial(serial)
	held := m.before.issuance(serial)
	if held.GetGrant() != nil {
		m.revokeKnown(held)
		return
	}
	m.note("revoked-unknown", cadir.CRLFile, "serial "+state.FormatSerial(serial)+" has neither a file nor a line in the inventory", "it stays revoked")
	if held == nil {
		m.recordSerial(nil, &pb.Issuance{IssuerId: m.issuerID, Serial: serial, Revocation: m.revocationOf(serial)})
	}
}

func (m *puppetImporter) checkSerialFile() {
	const action = "ignored, as new serials are random"
	next, err := m.source.NextSerial()
	if err != nil {
		m.note("serial-file", cadir.SerialFile, err.Error(), action)
	} else if next.Cmp(m.highest) <= 0 {
		m.note("serial-behind", cadir.SerialFile, fmt.Sprintf("it says %04X is next, but %04X is in use", next, m.highest), action)
	}
}
