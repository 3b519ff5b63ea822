package bootstrap

import (
	"bytes"
	"cmp"
	"context"
	"crypto"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"github.com/gofrs/flock"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/subprocess"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/link/statement"
	"github.com/fleetpki/fleetpki/internal/state"
)

// RenewOptions describe one tick of a host's timer.
type RenewOptions struct {
	Options
	// Within is how near its end a certificate is renewed.
	Within time.Duration
	Rekey  bool
	// Exec is a shell command that makes the host's services take up a change.
	Exec string
}

// Renewed describes what a tick has done, also one that failed part of the way.
type Renewed struct {
	// Written are the files that changed.
	Written []string
	// Certificate is the one in the ssldir, and Renewed says that it is another than before.
	Certificate      *x509.Certificate
	Renewed, Rekeyed bool
	// Executed says that the command has run, and succeeded.
	Executed bool
	// Limit says why the certificate stays as it is, although its end is near.
	Limit string
}

const (
	// A rekey takes three passes: the new key, the CRL that revokes the old one, and the report of that.
	maxPasses = 6
	execLimit = 10 * time.Minute
)

// renewer is one run of Renew.
type renewer struct {
	*server
	options RenewOptions
	dir     *ssldir
	result  Renewed
	key     crypto.Signer
	// newKey is that of a rekey whose certificate has yet to be installed.
	newKey crypto.Signer
	// refusal is why the authority did not give a certificate that was due. It does not keep the CRLs from being refreshed.
	refusal error
}

// Renew brings an enrolled host's ssldir up to date, and tells the authority what that holds.
func Renew(ctx context.Context, o RenewOptions) (Renewed, error) {
	r := &renewer{options: o, dir: &ssldir{files{options: o.Options}}}
	err := r.run(ctx)
	r.result.Written = r.dir.result.Written
	return r.result, errors.Join(r.refusal, err)
}

func (r *renewer) run(ctx context.Context) (err error) {
	o := &r.options.Options
	if err := o.TrustSSLDir(o.Dir); err != nil {
		return fmt.Errorf("%w; check --ssldir, or enrol this host with `fleetpki bootstrap puppet`", err)
	}
	lock, err := r.dir.lock(ctx, o.Timeout)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := r.dir.settleSwap(); err != nil {
		return err
	}
	if r.key, r.result.Certificate, err = r.dir.credentials(); err != nil {
		return err
	}
	// The next change may be an agent's, or that of a run by hand. Only this note lets a later tick see it.
	if r.options.Exec != "" && !r.dir.exists(r.dir.executedFile()) {
		if err := r.dir.noteExecuted(r.dir.digest()); err != nil {
			return err
		}
	}
	if r.server, err = connect(ctx, *o, r.dir.heldCRLs()); err != nil {
		return err
	}
	if r.newKey, err = r.dir.stagedKey(r.key, r.options.Rekey); err != nil {
		return err
	}
	// Each change is followed by another pass, which reports it.
	for range maxPasses {
		if changed, err := r.pass(ctx); err != nil || !changed {
			return err
		}
		r.options.Within = 0
	}
	return errors.New("the CA keeps changing; run this again")
}

func (r *renewer) pass(ctx context.Context) (changed bool, err error) {
	cert := r.result.Certificate
	reply, unanswered := r.checkIn(ctx)
	switch {
	case unanswered == nil:
		if cert, err = x509.ParseCertificate(reply.GetCertificate()); err != nil {
			return false, fmt.Errorf("the certificate that %s sent cannot be read: %w", r.Server, err)
		}
	// A frontend that has lost the authority may still have later CRLs. But its bundle could be an earlier one.
	case !r.dir.holdsBundle(r.trust) || r.trust.verifyOwn(cert) != nil || ctx.Err() != nil:
		return false, unanswered
	}
	if changed, err = r.install(cert); err != nil {
		return false, err
	}
	ran, err := r.execute(ctx)
	return changed || ran, errors.Join(unanswered, err)
}

// checkIn returns once the bundle and CRLs at hand are as recent as the authority's.
func (r *renewer) checkIn(ctx context.Context) (*pb.CheckInResponse, error) {
	for {
		reply, err := r.send(ctx)
		if err != nil {
			return nil, err
		}
		r.result.Limit = cmp.Or(r.result.Limit, display.Text(reply.GetLimit()))
		if r.result.Rekeyed = r.result.Rekeyed || reply.GetRekeyed(); reply.GetRefusal() != "" {
			r.refusal = cmp.Or(r.refusal, fmt.Errorf("the certificate was not renewed: %s", display.Text(reply.GetRefusal())))
		}
		if statement.Reaches(r.trust.holding(), reply.GetCurrent()) {
			return reply, nil
		}
		fetched := r.trust
		if err := r.fetchTrust(ctx, r.trust.orderedCRLs()); err != nil {
			r.trust = fetched
			return nil, err
		}
		if statement.Reaches(r.trust.holding(), reply.GetCurrent()) {
			return reply, nil
		}
		r.options.Within = 0
		if err := r.wait(ctx, r.Server+" to serve the authority's latest bundle and CRLs", 0); err != nil {
			return nil, err
		}
	}
}

func (r *renewer) send(ctx context.Context) (*pb.CheckInResponse, error) {
	answer, err := r.call(ctx, http.MethodPost, puppetCA+"check_in", r.signStatement)
	switch {
	case err != nil:
		return nil, err
	case answer.status == http.StatusConflict, answer.reason == rpc.Blocked:
		return nil, fmt.Errorf("%s refuses this host: %s", r.Server, answer.text())
	case answer.status != http.StatusOK:
		return nil, fmt.Errorf("%w; if fleetpki is of an earlier release there, upgrade it", answer.unexpected())
	}
	reply := &pb.CheckInResponse{}
	return reply, protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(answer.body, reply)
}

func (r *renewer) signStatement() (_ []byte, err error) {
	said := &pb.CheckIn{Name: r.Name, KeyIdentity: state.KeyIdentity(r.key.Public()), Time: timestamppb.Now(), Within: durationpb.New(r.options.Within)}
	if !r.commandIsDue() {
		said.Holding = r.dir.holding(r.result.Certificate)
	}
	if r.newKey != nil {
		if said.NewKeyRequest, err = statement.NewKeyRequest(r.newKey, said.GetKeyIdentity()); err != nil {
			return nil, err
		}
	}
	request := &pb.CheckInRequest{}
	if request.Statement, err = proto.Marshal(said); err != nil {
		return nil, err
	}
	if request.Signature, err = statement.CheckIn(request).Sign(r.key); err != nil {
		return nil, err
	}
	return protojson.Marshal(request)
}

// install writes what differs, once it has verified the whole. An agent can use what each step leaves: it
// ignores the CRL of a CA that it does not know, and gets a CA before any certificate from that.
func (r *renewer) install(cert *x509.Certificate) (changed bool, err error) {
	rekeys := r.newKey != nil && ca.SameKey(cert.PublicKey, r.newKey.Public())
	if r.newKey != nil && !rekeys && r.refusal != nil {
		// Left in place, a rekey that is refused would stand in the way of every renewal.
		if r.newKey, err = nil, r.dir.dropStage(); err != nil {
			return false, err
		}
	}
	if cert.Subject.CommonName != r.Name || !rekeys && !ca.SameKey(cert.PublicKey, r.key.Public()) {
		return false, fmt.Errorf("%s sent a certificate for another key or name; check --server", r.Server)
	}
	if err := r.trust.verifyOwn(cert); err != nil {
		if r.refusal != nil && cert.Equal(r.result.Certificate) {
			return false, nil // The refusal says why the host is left with a certificate that is of no use.
		}
		return false, fmt.Errorf("nothing was written, since the host's certificate %w", err)
	}
	var steps []func() error
	if !r.dir.holdsCRLs(r.trust) {
		steps = append(steps, func() error { return r.dir.replace(crlFile, r.trust.encodeCRLs()) })
	}
	if !r.dir.holdsBundle(r.trust) {
		steps = append(steps, func() error { return r.dir.replace(bundleFile, ca.EncodeCertificates(r.trust.chain.Certificates()...)) })
	}
	renews := !cert.Equal(r.result.Certificate)
	if rekeys {
		steps = append(steps, r.dir.swapSteps(cert)...)
	} else if renews {
		steps = append(steps, func() error { return r.dir.replace(r.dir.hostFile("certs"), ca.EncodeCertificates(cert)) })
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return false, err
		}
	}
	if r.result.Certificate, r.result.Renewed = cert, r.result.Renewed || renews; rekeys {
		r.key, r.newKey = r.newKey, nil
	}
	return len(steps) > 0, nil
}

// commandIsDue reports whether the ssldir has changed since the command last succeeded. So the command makes
// up for a run that was killed or in which it failed, and also follows what an agent has fetched by itself.
func (r *renewer) commandIsDue() bool {
	return r.options.Exec != "" && !bytes.Equal(r.dir.read(r.dir.executedFile()), r.dir.digest())
}

func (r *renewer) execute(ctx context.Context) (ran bool, err error) {
	if !r.commandIsDue() {
		return false, nil
	}
	seen := r.dir.digest()
	if output, err := subprocess.RunLine(ctx, execLimit, r.options.Exec); err != nil {
		if output != "" {
			err = fmt.Errorf("%w: %s", err, display.Text(output))
		}
		return false, fmt.Errorf("the files are in place, but --exec failed (%w); mend that, and the next run tries it again", err)
	}
	r.result.Executed = true
	return true, r.dir.noteExecuted(seen)
}

// lock keeps out another run on the same ssldir. An agent's own lock is of no use for that: an agent that finds it taken fails.
func (d *ssldir) lock(ctx context.Context, limit time.Duration) (*flock.Flock, error) {
	lock := flock.New(d.options.Dir, flock.SetFlag(os.O_RDONLY))
	if runtime.GOOS == "windows" { // It cannot lock a directory.
		lock = flock.New(d.path("fleetpki.lock"))
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	_, err := lock.TryLockContext(ctx, shortestPause)
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("another `fleetpki renew` is still at work on %s; wait for it, or stop it", d.options.Dir)
	}
	if err != nil {
		return nil, fmt.Errorf("the ssldir cannot be locked (%w); run this as its owner, or as root", err)
	}
	return lock, nil
}

// credentials returns the host's key and its certificate.
func (d *ssldir) credentials() (crypto.Signer, *x509.Certificate, error) {
	key, err := d.readKey(d.hostFile("private_keys"))
	if err != nil {
		return nil, nil, err
	}
	certs, err := ca.ParseCertificates(d.read(d.hostFile("certs")))
	if err != nil || !ca.SameKey(certs[0].PublicKey, key.Public()) {
		return nil, nil, fmt.Errorf("%s is missing, or is no certificate of the host's key; check --name, or get it with `fleetpki bootstrap puppet`", d.path(d.hostFile("certs")))
	}
	return key, certs[0], nil
}

// holding describes the files as they are now. It is nil if the bundle cannot be read.
func (d *ssldir) holding(cert *x509.Certificate) *pb.Holding {
	chain, err := ca.ParseChain(d.read(bundleFile))
	if err != nil {
		return nil
	}
	held := &trust{chain: chain, crls: map[string]*x509.RevocationList{}}
	for _, crl := range d.heldCRLs() {
		_ = held.add(crl) // One that an agent could not use does not count.
	}
	holding := held.holding()
	if holding.Serial = cert.SerialNumber.Bytes(); chain.IssuerOf(cert) != nil {
		holding.IssuerId = ca.IssuerID(chain.IssuerOf(cert))
	}
	return holding
}

// holdsBundle and holdsCRLs go by content, since an agent saves the same in its own spelling.
func (d *ssldir) holdsBundle(t *trust) bool {
	held, _ := ca.ParseCertificates(d.read(bundleFile))
	return slices.EqualFunc(held, t.chain.Certificates(), (*x509.Certificate).Equal)
}

func (d *ssldir) holdsCRLs(t *trust) bool {
	return slices.EqualFunc(d.heldCRLs(), t.orderedCRLs(), func(held, crl *x509.RevocationList) bool { return bytes.Equal(held.Raw, crl.Raw) })
}

// replace changes a public file.
func (d *ssldir) replace(name string, data []byte) error {
	d.noteWritten(name)
	return d.writeLike(name, name, data, "")
}

// writeLike gives a file the mode and owner of another, if that exists, since a service may read it through those.
func (d *ssldir) writeLike(model, name string, data []byte, stageDir string) error {
	info, err := os.Stat(d.path(model))
	if errors.Is(err, fs.ErrNotExist) {
		return write(d.path(name), data, publicMode)
	}
	file := durable.File{Path: d.path(name), Data: data, StageDir: stageDir}
	if err == nil && os.Geteuid() == 0 {
		file.Owner, err = durable.OwnerOf(d.path(model))
	}
	if err != nil {
		return err
	}
	file.Mode = info.Mode().Perm()
	return file.Write()
}

// executedFile has the digest of the files as the command last saw them.
func (d *ssldir) executedFile() string { return filepath.Join("private", d.options.Name+".ran") }

func (d *ssldir) noteExecuted(digest []byte) error {
	return cmp.Or(d.mkdir("private", 0o750), write(d.path(d.executedFile()), digest, publicMode))
}

// digest stands for the certificate, the bundle and the CRLs, however they are spelled.
func (d *ssldir) digest() []byte {
	sum := sha256.New()
	for _, name := range []string{d.hostFile("certs"), bundleFile} {
		certs, _ := ca.ParseCertificates(d.read(name))
		for _, cert := range certs {
			sum.Write(cert.Raw)
		}
	}
	for _, crl := range d.heldCRLs() {
		sum.Write(crl.Raw)
	}
	return hex.AppendEncode(nil, sum.Sum(nil))
}
