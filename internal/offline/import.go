package offline

import (
	"bytes"
	"cmp"
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/big"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/ownnames"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/locate"
)

// importBatch bounds both the memory of an import and the size of its log entries.
const importBatch = 200

// PuppetImportOptions describe an import of Puppet Server's CA directory.
type PuppetImportOptions struct {
	Dir, Source string
	// Names are added to those that clients may dial the authority by.
	Names []string
	// Secrets unlock the keys of a directory that has a CA, and give one that has none its passphrase.
	Secrets *custody.Secrets
	// Extend has a CA that has expired signed again.
	Extend bool
	// NothingRevoked takes a source that lacks the signing CA's CRL.
	NothingRevoked bool
	// DryRun reports the same result and writes nothing.
	DryRun bool
	// Progress, if set, hears of each item. A total of zero is unknown.
	Progress func(stage string, done, total int)
}

// RetryError stops an import that needs the operator's word, which is given by a flag.
type RetryError struct{ Reason, Flag string }

func (e *RetryError) Error() string { return e.Reason }

// PuppetImport says what an import brought in.
type PuppetImport struct {
	InitResult
	// Adopted is set if the directory had no CA before, and Changed unless its store stays as it was.
	Adopted, Changed bool
	// Signed, Revoked and Requested count the hosts that are new in each state.
	Signed, Revoked, Requested int
	// Serials and Revocations count what is new on record, with or without a host.
	Serials, Revocations int
	// ServerNames are the old CA server's, as far as the authority lacks them.
	ServerNames []string
	Findings    []Finding
}

// Finding is something odd about the source of an import.
type Finding struct {
	// Code names the sort of finding, for scripts.
	Code string
	// Subject is a file or line of the source.
	Subject string
	Cause   string
	// Action is what the import did about it.
	Action string
}

// puppetImporter decides from the source and from the store as it was, and never
// reads its own writes. So a dry run is the same run with the writes dropped.
type puppetImporter struct {
	opts     PuppetImportOptions
	source   *cadir.Source
	issuerID string
	rootKey  crypto.Signer
	now      time.Time
	before   priorState
	next     *stagingStore
	queued   []func(*state.Tx) // the writes of the next log entry
	result   PuppetImport

	ownCRL  *x509.RevocationList                 // nil for a CA that has none
	revoked map[string]*x509.RevocationListEntry // by serial
	serials map[string]serialUse
	highest *big.Int        // of the serials that a counter gave out
	signed  map[string]bool // the names that have a certificate at the source
}

// ImportPuppet adopts the CA of a Puppet CA directory, or merges the directory
// into an authority that has the same CA. It changes all or nothing.
func ImportPuppet(ctx context.Context, opts PuppetImportOptions) (PuppetImport, error) {
	dir := datadir.Dir(opts.Dir)
	names, err := ownnames.Read(dir, opts.Names)
	if err != nil {
		return PuppetImport{}, err
	}
	source, err := cadir.Open(opts.Source)
	if err != nil {
		return PuppetImport{}, err
	}
	if source.Holds(opts.Dir) {
		return PuppetImport{}, fmt.Errorf("the data directory %s is inside %s, which an import never writes to; choose another --dir", opts.Dir, opts.Source)
	}
	m := &puppetImporter{
		opts: opts, source: source, issuerID: ca.IssuerID(source.Signer), now: time.Now(), next: &stagingStore{Location: locate.Location{Dir: dir}},
		revoked: map[string]*x509.RevocationListEntry{}, serials: map[string]serialUse{}, highest: new(big.Int), signed: map[string]bool{},
	}
	m.result.Names, m.result.RootFingerprint = names, (&state.Trust{Chain: source.Chain, Issuers: []*x509.Certificate{source.Signer}}).RootFingerprint()
	if opts.DryRun {
		err = m.run(ctx)
	} else {
		err = m.runAndCommit(ctx)
	}
	if err != nil {
		return PuppetImport{}, err
	}
	return m.result, nil
}

func (m *puppetImporter) runAndCommit(ctx context.Context) error {
	dir := m.next.Dir
	lock, err := dir.Lock(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()
	var keys *custody.Keys
	if err = m.run(ctx); err == nil {
		keys, err = m.openKeys(ctx)
	}
	if err == nil {
		defer keys.Close()
		err = m.writeFiles(keys)
	}
	if err != nil {
		return errors.Join(err, m.next.discard())
	}
	if err := m.next.commit(); err != nil {
		return err
	}
	if _, err := finishInit(context.WithoutCancel(ctx), m.next.Location, keys); err != nil {
		return fmt.Errorf("the import is stored, and running it again will finish it: %w", err)
	}
	return nil
}

func (m *puppetImporter) run(ctx context.Context) error {
	found, err := locate.Initialized(m.opts.Dir)
	if err != nil {
		return err
	}
	if m.result.Adopted = !found; m.result.Adopted {
		if err := cmp.Or(checkUnused(m.next.Dir), custody.CheckNoRequest(m.next.Dir)); err != nil {
			return err
		}
		m.before.View = state.EmptyView()
		return m.readSource(ctx)
	}
	if m.next.Location, err = locate.Store(m.next.Dir, nil); err != nil {
		return err
	}
	m.next.continues = true
	return inspect(ctx, m.next.Location, func(db *state.DB) error {
		return db.View(ctx, func(v *state.View) error {
			m.before = priorState{v, db.Trust(), m.issuerID}
			if err := m.checkSameCA(); err != nil {
				return err
			}
			if _, err := commit.StartClock(v, db.Trust(), func() time.Time { return m.now }, "", slog.New(slog.DiscardHandler)); err != nil {
				return err
			}
			return m.readSource(ctx)
		})
	})
}

// readSource takes certificates first, as they know more than the inventory,
// which in turn knows more than the CRL.
func (m *puppetImporter) readSource(ctx context.Context) error {
	if err := m.importCA(); err != nil {
		return err
	}
	ancestors, err := m.readCRLs()
	if err != nil {
		return err
	}
	for _, stage := range []func(context.Context) error{m.importCertificates, m.importInventory, m.importRevocations, m.importRequests} {
		if err := stage(ctx); err != nil {
			return err
		}
	}
	m.checkSerialFile()
	return m.importCRLs(ctx, ancestors)
}

func (m *puppetImporter) write(change func(*state.Tx)) {
	if m.result.Changed = true; !m.opts.DryRun {
		m.queued = append(m.queued, change)
	}
}

// flush makes the queued writes one log entry.
func (m *puppetImporter) flush(ctx context.Context) error {
	defer func() { m.queued = nil }()
	return m.next.change(ctx, m.queued...)
}

// advance is called after each item of a stage. It reports progress, and flushes a full batch.
func (m *puppetImporter) advance(ctx context.Context, stage string, done, total int) error {
	if m.opts.Progress != nil {
		m.opts.Progress(stage, done, total)
	}
	if len(m.queued) >= importBatch {
		return m.flush(ctx)
	}
	return ctx.Err()
}

func (m *puppetImporter) note(code, subject, cause, action string) {
	m.result.Findings = append(m.result.Findings, Finding{code, subject, cause, action})
}

// importEvent has a fingerprint so that a later import can tell what it has seen.
func importEvent(name string, der []byte) *pb.Event {
	return &pb.Event{Action: pb.Action_ACTION_IMPORTED, Kind: pb.Kind_KIND_PUPPET, Name: name, Fingerprint: ca.Fingerprint(der), Detail: "from a Puppet CA directory"}
}

func (m *puppetImporter) openKeys(ctx context.Context) (*custody.Keys, error) {
	if !m.result.Adopted {
		return custody.Open(ctx, m.next.Dir, m.opts.Secrets)
	}
	if m.opts.Secrets != nil && m.opts.Secrets.Token != nil {
		return nil, errors.New("an imported CA's key stays a file, and cannot move into a PKCS#11 token; unset FLEETPKI_KMS")
	}
	return custody.Create(ctx, m.next.Dir, m.opts.Secrets)
}

// writeFiles comes before the store's rename: a store is of no use without its key.
func (m *puppetImporter) writeFiles(keys *custody.Keys) error {
	dir := m.next.Dir
	if !m.result.Adopted {
		return ownnames.Add(dir, m.opts.Names)
	}
	err := errors.Join(ownnames.Write(dir, m.opts.Names), keys.Save(m.issuerID, m.source.Key))
	if err == nil && m.rootKey != nil {
		_, err = keys.SaveRoot("", m.rootKey)
	}
	return err
}

// priorState is the store as it was before an import.
type priorState struct {
	*state.View
	trust    *state.Trust // nil if there was no CA
	issuerID string
}

func (p priorState) issuance(serial []byte) *pb.Issuance { return p.Issuance(p.issuerID, serial) }

func (p priorState) issuedTo(name string) []*pb.Issuance { return p.IssuedTo(pb.Role_ROLE_AGENT, name) }

func (p priorState) holds(name string, serial []byte) bool {
	return slices.ContainsFunc(p.issuedTo(name), func(i *pb.Issuance) bool { return bytes.Equal(i.GetSerial(), serial) })
}

func (p priorState) history(name string) []*pb.HistoryItem {
	return slices.DeleteFunc(p.History(name, math.MaxInt), func(item *pb.HistoryItem) bool {
		return item.GetEvent().GetKind() != pb.Kind_KIND_PUPPET
	})
}

// actionsOn returns what has happened to one request or certificate of a name.
func (p priorState) actionsOn(name string, der []byte) []pb.Action {
	var actions []pb.Action
	for _, item := range p.history(name) {
		if item.GetEvent().GetFingerprint() == ca.Fingerprint(der) {
			actions = append(actions, item.GetEvent().GetAction())
		}
	}
	return actions
}

// rejected reports whether the last that happened to a name was a rejection.
func (p priorState) rejected(name string) bool {
	history := p.history(name)
	return len(history) > 0 && history[len(history)-1].GetEvent().GetAction() == pb.Action_ACTION_REJECTED
}

// latest returns the record of a name's current certificate, or else of its last one.
func (p priorState) latest(name string) *pb.Issuance {
	if cert, err := x509.ParseCertificate(p.Host(name).GetCertificate()); err == nil {
		return p.issuance(cert.SerialNumber.Bytes())
	}
	var last *pb.Issuance
	for _, i := range p.issuedTo(name) {
		if last == nil || !i.GetNotBefore().AsTime().Before(last.GetNotBefore().AsTime()) {
			last = i
		}
	}
	return last
}
