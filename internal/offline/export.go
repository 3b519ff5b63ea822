package offline

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"math/big"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/locate"
)

// PuppetExportOptions describe an export to a CA directory for Puppet Server.
type PuppetExportOptions struct {
	// Dir is the authority's data directory, where the signing key is.
	Dir string
	// Secrets unlock that key. The export holds it unencrypted, as Puppet Server needs.
	Secrets *custody.Secrets
	// Destination must be new or empty.
	Destination string
	// Progress, if set, hears of each page. A total of zero is unknown.
	Progress func(stage string, done, total int)
}

// PuppetExport says what an export wrote.
type PuppetExport struct {
	// Signed, Revoked and Requested count hosts, and Serials the lines of the inventory.
	Signed, Revoked, Requested, Serials int
	// LeftOut counts the waiting requests that had a challengePassword.
	LeftOut int
	// CutOff counts the revoked hosts of other CAs, which are left out, since Puppet Server would list them as signed.
	CutOff int
	// Overtaken is set if the authority changed during the export, which may then lack that change.
	Overtaken bool
}

// CheckKeyIsLocal says why dir is not one that ExportPuppet can take the signing key from.
func CheckKeyIsLocal(dir string) error {
	found, err := locate.Initialized(dir)
	if err == nil && !found {
		return fmt.Errorf("%s is not the authority's data directory, and the CA's key never crosses the network; run this on the authority's machine, with its --dir", dir)
	}
	return err
}

// ExportPuppet writes a directory that Puppet Server can sign from. It runs in
// the admin's process: the records come from the authority, and the key from the disk.
func ExportPuppet(ctx context.Context, admin pb.AdminServiceClient, opts PuppetExportOptions) (_ PuppetExport, err error) {
	dir := datadir.Dir(opts.Dir)
	keys, err := custody.OpenFiles(dir, opts.Secrets)
	if err != nil {
		return PuppetExport{}, err
	}
	defer keys.Close()
	out, err := cadir.Create(opts.Destination)
	if err != nil {
		return PuppetExport{}, err
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := admin.Export(ctx, &pb.ExportRequest{Kind: pb.Kind_KIND_PUPPET})
	if err != nil {
		return PuppetExport{}, err
	}
	e := &puppetExporter{opts: opts, out: out, keys: signer.NewKeyring(dir, keys), crls: map[string][]byte{}}
	if err := rpc.EachPage(stream, e.putPage); err != nil {
		return PuppetExport{}, err
	}
	return e.result, out.Commit(e.crls)
}

type puppetExporter struct {
	opts     PuppetExportOptions
	out      *cadir.Writer
	keys     *signer.Keyring
	issuer   *x509.Certificate
	issuerID string
	// published is the CA that a rotation has added and that does not sign, if any.
	published *x509.Certificate
	crls      map[string][]byte
	revision  uint64
	records   int
	result    PuppetExport
}

func (e *puppetExporter) putPage(page *pb.ExportResponse) (err error) {
	e.revision = cmp.Or(e.revision, page.GetRevision())
	e.result.Overtaken = page.GetRevision() != e.revision
	for _, record := range page.GetRecords() {
		switch r := record.GetValue().(type) {
		case *pb.Record_Chain:
			err = e.putChain(r.Chain)
		case *pb.Record_Host:
			err = e.putHost(r.Host)
		case *pb.Record_Issuance:
			err = e.putIssuance(r.Issuance)
		}
		if err != nil {
			return err
		}
	}
	for _, crl := range page.GetCrls().GetCrls() {
		if e.crls[crl.GetIssuerId()], err = e.lasting(crl); err != nil {
			return err
		}
	}
	if e.records += len(page.GetRecords()); e.opts.Progress != nil {
		e.opts.Progress("records", e.records, 0)
	}
	return nil
}

// lasting signs a list of --crl-ttl again for the usual time, since Puppet Server would let it run out.
func (e *puppetExporter) lasting(crl *pb.CRL) ([]byte, error) {
	if crl.GetTtl() == nil || crl.GetIssuerId() != e.issuerID {
		return crl.GetDer(), nil
	}
	short, err := ca.ParseCRL(crl.GetDer())
	if err != nil {
		return nil, err
	}
	issuer, err := e.keys.Issuer(e.issuer)
	if err != nil {
		return nil, err
	}
	return issuer.ResignCRL(short, time.Now())
}

func (e *puppetExporter) putChain(stored *pb.Chain) error {
	chain, err := ca.ParseChain(stored.GetBundle())
	if err != nil {
		return err
	}
	ids, bundle := stored.GetIssuerIds(), stored.GetBundle()
	e.issuerID, e.issuer = ids[0], chain.Find(ids[0])
	inToken := func(id string) bool { return custody.KeyInToken(datadir.Dir(e.opts.Dir), id) }
	// The new CA of a rotation leads the bundle.
	switch rotating, activated := len(ids) > 1, e.issuer == chain.Certificates()[0]; {
	case rotating && activated:
		ways := "finish the rotation with `fleetpki ca rotate retire`, or take it back with " + takeBack
		if inToken(e.issuerID) || e.issuer.PublicKeyAlgorithm != x509.RSA {
			ways = "it cannot sign with the new key, so take the rotation back with " + takeBack
		}
		return fmt.Errorf("two CAs may have hosts now, and Puppet Server can revoke under only one; %s", ways)
	case inToken(e.issuerID):
		return errors.New("the CA's key is in a PKCS#11 token and cannot leave it, and Puppet Server signs only with a key file; going back to it takes a new CA")
	case rotating:
		e.published, bundle = chain.Find(ids[1]), ca.EncodeCertificates(chain.Path(e.issuer)...)
	}
	key, err := e.keys.KeyOf(e.issuer)
	if err != nil {
		return err
	}
	return e.out.PutCA(bundle, key)
}

const takeBack = "`fleetpki ca rotate deactivate` and, once the hosts have moved back, `fleetpki ca rotate abandon`"

func (e *puppetExporter) putHost(host *pb.Host) error {
	switch state.HostState(host) {
	case pb.State_STATE_REQUESTED:
		// Puppet Server would refuse to sign it, and it would keep its agent from asking again.
		if state.IsRedacted(host) {
			e.result.LeftOut++
			return nil
		}
		e.result.Requested++
		return e.out.PutRequest(host.GetName(), host.GetRequest().GetDer(), host.GetSince().AsTime())
	case pb.State_STATE_REVOKED:
		if cert, err := x509.ParseCertificate(host.GetCertificate()); err == nil && !ca.IssuedBy(cert, e.issuer) {
			e.result.CutOff++
			return nil
		}
		e.result.Revoked++
	default:
		e.result.Signed++
	}
	return e.out.PutCertificate(host.GetName(), host.GetCertificate(), host.GetSince().AsTime())
}

// putIssuance gives lines to hosts alone: an import would take any other for a host's.
func (e *puppetExporter) putIssuance(i *pb.Issuance) error {
	serial := new(big.Int).SetBytes(i.GetSerial())
	if e.published != nil && i.GetGrant().GetRole() == pb.Role_ROLE_AGENT && i.GetIssuerId() == ca.IssuerID(e.published) {
		return fmt.Errorf("the new CA has signed for %s, and Puppet Server can revoke under only one; finish the rotation with `fleetpki ca rotate activate` and `retire`, or take it back with %s",
			display.Name(i.GetGrant().GetName()), takeBack)
	}
	if i.GetIssuerId() != e.issuerID || i.GetGrant().GetRole() != pb.Role_ROLE_AGENT {
		e.out.Reserve(serial)
		return nil
	}
	e.result.Serials++
	e.out.PutLine(cadir.Line{Serial: serial, NotBefore: i.GetNotBefore().AsTime(), NotAfter: i.GetNotAfter().AsTime(), Name: i.GetGrant().GetName()})
	return nil
}
