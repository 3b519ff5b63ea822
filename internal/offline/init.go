package offline

import (
	"cmp"
	"context"
	"crypto"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/ownnames"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
)

const (
	year            = 365 * 24 * time.Hour
	rootTTL         = 20 * year
	intermediateTTL = 15 * year
)

// InitOptions describe a new CA.
type InitOptions struct {
	Dir string
	// Store, if set, is the empty database in which Init makes the store.
	Store *postgres.URL
	// Names are what clients dial, besides the host's own name and loopback.
	Names []string
	// KeyType defaults to ca.DefaultKeyType.
	KeyType ca.KeyType
	// SingleRoot makes no intermediate, for agents before Puppet 6.
	SingleRoot bool
	// RootKeyFile, if set, is a new file outside Dir for the root's key, which then is in no token.
	RootKeyFile string
	// Secrets say which token and passphrase guard the keys.
	Secrets *custody.Secrets
}

// InitResult describes the CA that Init made.
type InitResult struct {
	RootFingerprint string
	// RootKeyFile may be taken offline. It is empty for a single root.
	RootKeyFile string
	// Names are all those of the authority's certificate.
	Names []string
	// OutsideCRLsEnd is when the first CRL of an outside CA expires, if there is one.
	OutsideCRLsEnd time.Time
}

// Init makes a new CA in a directory that has none.
func Init(ctx context.Context, opts InitOptions) (InitResult, error) {
	dir := datadir.Dir(opts.Dir)
	lock, err := lockUnused(ctx, opts)
	if err != nil {
		return InitResult{}, err
	}
	defer lock.Close()
	at := locate.Location{Dir: dir, Database: opts.Store}
	if err := cmp.Or(custody.CheckNoRequest(dir), at.CheckEmpty(ctx)); err != nil {
		return InitResult{}, err
	}
	if opts.RootKeyFile != "" {
		if err := custody.CheckRootPath(dir, opts.RootKeyFile); err != nil {
			return InitResult{}, err
		}
	}
	keys, err := custody.Create(ctx, dir, opts.Secrets)
	if err != nil {
		return InitResult{}, err
	}
	defer keys.Close()
	if err := ownnames.Write(dir, opts.Names); err != nil {
		return InitResult{}, err
	}
	issuers, rootKeyFile, err := makeHierarchy(keys, opts)
	if err != nil {
		return InitResult{}, err
	}
	next := &storeDraft{dir: dir, database: at.Database}
	err = next.create(ctx, func(db *state.DB) error { return recordHierarchy(ctx, db, issuers, outsideCAs{}) })
	if errors.Is(err, postgres.ErrNotEmpty) {
		err = errors.Join(err, setKeysAside(dir))
	}
	if err != nil {
		return InitResult{}, err
	}
	result, err := finishInit(ctx, at, keys)
	result.RootKeyFile = rootKeyFile
	return result, err
}

// setKeysAside is for the loser of a race for a database, whose keys are those of no CA.
func setKeysAside(dir datadir.Dir) error {
	for _, path := range []string{dir.SigningKeys(), dir.RootKey()} {
		if _, err := durable.SetAside(path, dir.SetAside()); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// lockUnused claims a directory for a new CA.
func lockUnused(ctx context.Context, opts InitOptions) (io.Closer, error) {
	dir := datadir.Dir(opts.Dir)
	if err := ownnames.Check(opts.Names); err != nil {
		return nil, err
	}
	lock, err := dir.Lock(ctx)
	if err != nil {
		return nil, err
	}
	if err := checkUnused(dir); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

// checkUnused keeps a new CA from burying one whose store went missing, or a
// frontend's or an admin's directory.
func checkUnused(dir datadir.Dir) error {
	found, err := locate.Initialized(string(dir))
	if err != nil {
		return err
	}
	if found {
		return fmt.Errorf("%s already holds a CA; start it with `fleetpki serve`, or use another --dir for a new one", string(dir))
	}
	if _, err := os.Lstat(dir.Bundle()); err == nil {
		return fmt.Errorf("%s belongs to an existing CA, but %s is missing; %s, or use another --dir for a new CA", dir.Bundle(), dir.Store(), locate.FixRestore)
	}
	return nil
}

// makeHierarchy returns the new CAs, signer first, with their keys stored.
func makeHierarchy(keys *custody.Keys, opts InitOptions) (_ []*ca.Issuer, rootKeyFile string, err error) {
	now, keyType, generateRoot := time.Now(), cmp.Or(opts.KeyType, ca.DefaultKeyType), keys.Generate
	if opts.RootKeyFile != "" {
		generateRoot = func(keyType ca.KeyType, _ string) (crypto.Signer, error) { return keyType.Generate() }
	}
	rootKey, err := generateRoot(keyType, "root")
	if err != nil {
		return nil, "", err
	}
	root, err := ca.NewRoot(signer.NewCAName("root"), rootKey, now, rootTTL)
	if err != nil {
		return nil, "", err
	}
	if opts.SingleRoot {
		return []*ca.Issuer{root}, "", keys.Save(ca.IssuerID(root.Certificate()), rootKey)
	}
	key, err := keys.Generate(keyType, "issuer")
	if err != nil {
		return nil, "", err
	}
	intermediate, err := root.NewIntermediate(signer.NewCAName("issuer"), key, now, intermediateTTL)
	if err != nil {
		return nil, "", err
	}
	if err := keys.Save(ca.IssuerID(intermediate.Certificate()), key); err != nil {
		return nil, "", err
	}
	rootKeyFile, err = keys.SaveRoot(opts.RootKeyFile, rootKey)
	return []*ca.Issuer{intermediate, root}, rootKeyFile, err
}

func recordHierarchy(ctx context.Context, db *state.DB, issuers []*ca.Issuer, above outsideCAs) error {
	chain := &pb.Chain{IssuerIds: []string{ca.IssuerID(issuers[0].Certificate())}}
	var crls []*pb.CRL
	for _, issuer := range issuers {
		der, err := issuer.SignCRL(nil, nil, time.Now())
		if err != nil {
			return err
		}
		chain.Bundle = append(chain.Bundle, ca.EncodeCertificates(issuer.Certificate())...)
		crls = append(crls, &pb.CRL{IssuerId: ca.IssuerID(issuer.Certificate()), Der: der})
	}
	chain.Bundle, crls = append(chain.Bundle, above.bundle...), append(crls, above.crls...)
	_, err := db.Change(ctx, commit.Itself.Actor(), func(tx *state.Tx) error {
		tx.PutChain(chain)
		tx.PutCRLs(crls...)
		tx.Log(&pb.Event{Action: pb.Action_ACTION_INITIALIZED, Detail: issuers[0].Certificate().Subject.CommonName})
		return nil
	})
	return err
}

func createStore(ctx context.Context, dir datadir.Dir, fill func(*state.DB) error) error {
	return (&storeDraft{dir: dir}).create(ctx, fill)
}

// finishInit has the authority write its own files. The caller holds the lock.
func finishInit(ctx context.Context, at locate.Location, keys *custody.Keys) (InitResult, error) {
	trust, names, err := authority.Prepare(ctx, at, keys)
	if err != nil {
		return InitResult{}, err
	}
	return InitResult{RootFingerprint: trust.RootFingerprint(), Names: ownnames.Subject(trust.Chain, trust.Issuers[0], names).AltNames.Plain()}, nil
}
