package offline

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/ownnames"
	"github.com/fleetpki/fleetpki/internal/authority/recovery"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/backup"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
)

// RestoreOptions say what to restore, and where.
type RestoreOptions struct {
	File, Dir string
	// Store, if set, is an empty database to restore into.
	Store *postgres.URL
	// Passphrase is called once, if the backup has one.
	Passphrase func() (string, error)
	// MustVouch refuses a backup that has no passphrase, which anyone could have written.
	MustVouch bool
	// DryRun restores into a temporary directory, without the keys, and leaves Dir and Store alone.
	DryRun bool
}

// Restored describes a backup that proved sound.
type Restored struct {
	Header *pb.BackupHeader
	// Keys is empty if they were left out.
	Keys custody.Archive
}

type restoration struct {
	Restored
	opts     RestoreOptions
	checksum []byte
}

// Restore makes a directory that has no CA into the authority of a backup, in a new epoch.
func Restore(ctx context.Context, opts RestoreOptions) (_ Restored, err error) {
	opts.Passphrase = sync.OnceValues(opts.Passphrase)
	r := &restoration{opts: opts}
	if err := r.check(); err != nil {
		return Restored{}, err
	}
	if opts.DryRun {
		opts.Store = nil
		if opts.Dir, err = os.MkdirTemp("", "fleetpki-restore-"); err != nil {
			return Restored{}, err
		}
		defer func() { err = errors.Join(err, os.RemoveAll(opts.Dir)) }()
	}
	dir := datadir.Dir(opts.Dir)
	lock, err := dir.Lock(ctx)
	if err != nil {
		return Restored{}, err
	}
	defer lock.Close()
	for _, path := range []string{dir.Store(), dir.StoreURL(), dir.Bundle()} {
		if durable.Exists(path) {
			return Restored{}, fmt.Errorf("%s belongs to an existing CA, and a restore overwrites nothing; use a new --dir, or move %s away", path, string(dir))
		}
	}
	next := &stagingStore{Location: locate.Location{Dir: dir, Database: opts.Store}}
	if err := errors.Join(custody.CheckNoRequest(dir), next.CheckEmpty(ctx)); err != nil {
		return Restored{}, err
	}
	defer func() { err = errors.Join(err, next.discard()) }()
	if err := r.build(ctx, next); err != nil || opts.DryRun {
		return r.Restored, err
	}
	return r.Restored, r.install(next)
}

func (r *restoration) read(load func([]*pb.StoreEntry) error) (*backup.Contents, error) {
	file, err := os.OpenFile(r.opts.File, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a plain file; a backup is read twice, so save it as one first", r.opts.File)
	}
	contents, err := backup.Read(file, r.opts.Passphrase, load)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", r.opts.File, err)
	}
	return contents, nil
}

// check reads the whole file before anything is written.
func (r *restoration) check() error {
	contents, err := r.read(func([]*pb.StoreEntry) error { return nil })
	if err != nil {
		return err
	}
	if r.opts.MustVouch && !contents.Vouched {
		return fmt.Errorf("%s was made without a passphrase, so yours cannot vouch for it, and anyone could have written it; "+
			"use another copy, or if you made it with --no-keys and trust where it was kept, restore it with neither --passphrase-file nor FLEETPKI_BACKUP_PASSPHRASE", r.opts.File)
	}
	r.Header, r.Keys, r.checksum = contents.Header, contents.Keys, contents.Checksum
	if err := ownnames.Check(r.Header.GetNames()); err != nil || len(r.Keys) == 0 {
		return err
	}
	if err := r.Keys.Check(r.Header.GetIssuerIds(), r.Header.GetIssuerKeys()); err != nil {
		return fmt.Errorf("%s: %w", r.opts.File, err)
	}
	return nil
}

func (r *restoration) build(ctx context.Context, next *stagingStore) error {
	if err := next.open(ctx); err != nil {
		return err
	}
	contents, err := r.read(func(entries []*pb.StoreEntry) error { return next.db.LoadDump(ctx, entries) })
	if err != nil {
		return err
	}
	if !bytes.Equal(contents.Checksum, r.checksum) {
		return fmt.Errorf("%s changed while it was read; try again", r.opts.File)
	}
	// Opening checks the store's format, and reads its chain.
	if err := next.reopen(ctx); err != nil {
		return err
	}
	verdict, err := next.db.Verify(ctx, string(next.Dir), nil)
	if err != nil {
		return err
	}
	if verdict.GetFault() != "" {
		return fmt.Errorf("%s is a copy of a store that was not sound: %s; use an earlier backup", r.opts.File, verdict.GetFault())
	}
	return next.change(ctx, func(tx *state.Tx) { recovery.BeginEpoch(tx, next.db.Trust()) })
}

// install writes the store last: until then the directory holds no CA, and the restore can be repeated.
func (r *restoration) install(next *stagingStore) error {
	bundle := next.db.Trust().Bundle.PEM
	undo, err := r.Keys.Install(next.Dir)
	if err == nil {
		err = ownnames.Write(next.Dir, r.Header.GetNames())
	}
	if err != nil {
		return errors.Join(err, undo())
	}
	if err := next.commit(); err != nil {
		return err
	}
	return durable.WriteFile(next.Dir.Bundle(), bundle, 0o644)
}
