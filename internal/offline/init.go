package offline

import (
	"bytes"
	"cmp"
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/ownnames"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/authority/signer/outsideca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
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
	// RootKeyFile, if set, is a new file outside Dir for the root's key, which then is in no PKCS#11 token.
	RootKeyFile string
	// Secrets say which PKCS#11 token and passphrase guard the keys.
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
	err = createStore(ctx, at, issuers, nil, nil)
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

// createStore makes the store of a new CA. The issuers, signer first, are those whose keys we
// hold. Above them may stand outside CAs, each with the CRL that it signed.
func createStore(ctx context.Context, at locate.Location, issuers []*ca.Issuer, outside []*x509.Certificate, outsideCRLs []*x509.RevocationList) error {
	var certs []*x509.Certificate
	var crls []*pb.CRL
	for _, issuer := range issuers {
		der, err := issuer.SignCRL(nil, nil, time.Now())
		if err != nil {
			return err
		}
		certs, crls = append(certs, issuer.Certificate()), append(crls, &pb.CRL{IssuerId: ca.IssuerID(issuer.Certificate()), Der: der})
	}
	for i, cert := range outside {
		certs, crls = append(certs, cert), append(crls, &pb.CRL{IssuerId: ca.IssuerID(cert), Der: outsideCRLs[i].Raw})
	}
	next := &stagingStore{Location: at}
	if err := next.change(ctx, func(tx *state.Tx) {
		tx.PutChain(&pb.Chain{Bundle: ca.EncodeCertificates(certs...), IssuerIds: []string{ca.IssuerID(certs[0])}})
		tx.PutCRLs(crls...)
		tx.Log(&pb.Event{Action: pb.Action_ACTION_INITIALIZED, Detail: certs[0].Subject.CommonName})
	}); err != nil {
		return errors.Join(err, next.discard())
	}
	return next.commit()
}

// finishInit has the authority write its own files. The caller holds the lock.
func finishInit(ctx context.Context, at locate.Location, keys *custody.Keys) (InitResult, error) {
	trust, names, err := authority.Prepare(ctx, at, keys)
	if err != nil {
		return InitResult{}, err
	}
	return InitResult{RootFingerprint: trust.RootFingerprint(), Names: ownnames.Subject(trust.Chain, trust.Issuers[0], names).AltNames.Plain()}, nil
}

// RequestCA writes a request for an outside CA to sign, and returns its
// fingerprint. It makes a key unless one waits already, and makes no CA.
func RequestCA(ctx context.Context, opts InitOptions, path string) (string, error) {
	if err := checkRequestPath(path); err != nil {
		return "", err
	}
	lock, err := lockUnused(ctx, opts)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	dir, open := datadir.Dir(opts.Dir), custody.Create
	if custody.Holds(dir, custody.RequestedKey) {
		open = custody.Open
	}
	keys, err := open(ctx, dir, opts.Secrets)
	if err != nil {
		return "", err
	}
	defer keys.Close()
	key, err := keyToCertify(dir, keys, opts.KeyType)
	if err != nil {
		return "", err
	}
	id, err := signer.FutureIssuerID(key)
	if err != nil {
		return "", err
	}
	der, err := ca.IntermediateRequest(peerid.GuestName(id), key)
	if err != nil {
		return "", err
	}
	return ca.Fingerprint(der), errors.Join(keepOwnNames(dir, opts.Names), durable.WriteFile(path, ca.EncodeRequest(der), 0o644))
}

// checkRequestPath lets a request replace only an earlier one.
func checkRequestPath(path string) error {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil && info.Mode().IsRegular() {
		text, err := textfile.Read(path, 64<<10)
		if err == nil && (len(text) == 0 || bytes.HasPrefix(text, []byte("-----BEGIN CERTIFICATE REQUEST"))) {
			return nil
		}
	}
	return cmp.Or(err, fmt.Errorf("%s exists and is not a request; name a new file", path))
}

func keyToCertify(dir datadir.Dir, keys *custody.Keys, keyType ca.KeyType) (crypto.Signer, error) {
	key, err := keys.Load(custody.RequestedKey)
	if errors.Is(err, fs.ErrNotExist) {
		if key, err = keys.Generate(cmp.Or(keyType, ca.DefaultKeyType), "issuer"); err != nil {
			return nil, err
		}
		return key, keys.Save(custody.RequestedKey, key)
	}
	if err != nil {
		return nil, err
	}
	if held := ca.KeyTypeOf(key.Public()); keyType != "" && keyType != held {
		return nil, fmt.Errorf("a key of type %s already waits for its certificate; leave out --key-type, or remove %s to start again", held, custody.Path(dir, custody.RequestedKey))
	}
	return key, nil
}

// keepOwnNames adds to the names of an earlier step.
func keepOwnNames(dir datadir.Dir, names []string) error {
	if _, err := os.Stat(dir.Names()); err == nil {
		return ownnames.Add(dir, names)
	}
	return ownnames.Write(dir, names)
}

// InitFromChain makes the CA that RequestCA asked for, from files of
// certificates and of CRLs. If they fail a check, nothing changes.
func InitFromChain(ctx context.Context, opts InitOptions, chainFiles, crlFiles []string) (InitResult, error) {
	dir := datadir.Dir(opts.Dir)
	if !custody.Holds(dir, custody.RequestedKey) {
		return InitResult{}, cmp.Or(checkUnused(dir), fmt.Errorf("no key in %s waits for a certificate; check --dir, or begin with `fleetpki init --csr FILE`", opts.Dir))
	}
	lock, err := lockUnused(ctx, opts)
	if err != nil {
		return InitResult{}, err
	}
	defer lock.Close()
	keys, err := custody.Open(ctx, dir, opts.Secrets)
	if err != nil {
		return InitResult{}, err
	}
	defer keys.Close()
	key, err := keyToCertify(dir, keys, opts.KeyType)
	if err != nil {
		return InitResult{}, err
	}
	names, err := ownnames.Read(dir, opts.Names)
	if err != nil {
		return InitResult{}, err
	}
	own := ca.Subject{Name: "fleetpki authority", AltNames: ca.SortAltNames(ownnames.Asked(names)), URI: peerid.Authority()}
	answer, err := outsideca.Read(chainFiles, crlFiles, key, own, time.Now())
	if err != nil {
		return InitResult{}, err
	}
	if err := errors.Join(keepOwnNames(dir, opts.Names), keys.Save(ca.IssuerID(answer.Issuer.Certificate()), key)); err != nil {
		return InitResult{}, err
	}
	at := locate.Location{Dir: dir}
	if err := createStore(ctx, at, []*ca.Issuer{answer.Issuer}, answer.Ancestors, answer.CRLs); err != nil {
		return InitResult{}, err
	}
	result, err := finishInit(ctx, at, keys)
	result.OutsideCRLsEnd = answer.CRLsEnd()
	return result, errors.Join(err, keys.Forget(custody.RequestedKey))
}
