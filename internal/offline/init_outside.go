package offline

import (
	"bytes"
	"cmp"
	"context"
	"crypto"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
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
)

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
	above := outsideCAs{bundle: ca.EncodeCertificates(answer.Ancestors...)}
	for i, cert := range answer.Ancestors {
		above.crls = append(above.crls, &pb.CRL{IssuerId: ca.IssuerID(cert), Der: answer.CRLs[i].Raw})
	}
	if err := createStore(ctx, dir, func(db *state.DB) error { return recordHierarchy(ctx, db, []*ca.Issuer{answer.Issuer}, above) }); err != nil {
		return InitResult{}, err
	}
	result, err := finishInit(ctx, locate.Location{Dir: dir}, keys)
	result.OutsideCRLsEnd = answer.CRLsEnd()
	return result, errors.Join(err, keys.Forget(custody.RequestedKey))
}

// outsideCAs stand above ours, and their keys are not ours.
type outsideCAs struct {
	bundle []byte
	crls   []*pb.CRL
}
