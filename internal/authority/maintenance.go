package authority

import (
	"context"
	"crypto"
	"errors"
	"path/filepath"
	"slices"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	maintenanceInterval = time.Minute
	// pulse is how soon maintenance follows the end of a fault that held it up.
	pulse = time.Second
	// localAdmin is the admin whose certificate lives in the data directory.
	localAdmin = "local"
	// adminSpace is ample for that admin's key and chain.
	adminSpace = 32 << 10
)

// Maintain renews the CRLs and the authority's own certificates until ctx ends.
// It follows a change of the chain or of the settings at once.
func (a *Authority) Maintain(ctx context.Context) {
	var jobs sync.WaitGroup
	defer jobs.Wait()
	jobs.Go(func() { a.signer.WatchKeys(ctx) })
	jobs.Go(func() { a.presence.Run(ctx) })
	jobs.Go(func() { a.watchDistributionPoint(ctx) })
	jobs.Go(func() { a.keepPools(ctx) })
	jobs.Go(func() { a.keepPruned(ctx) })
	jobs.Go(func() { a.catalog.Run(ctx) })
	jobs.Go(func() {
		a.cluster.Run(ctx, &a.news, func() []*pb.HealthFinding {
			return append(warningFindings(a.settings().Warnings()), a.ownFindings()...)
		})
	})
	ticker, pulses := time.NewTicker(maintenanceInterval), time.NewTicker(pulse)
	defer ticker.Stop()
	defer pulses.Stop()
	var kept *ca.Chain
	var keptBy *settings
	for ctx.Err() == nil {
		changed, mended, reloaded := a.db.TrustChanged(), a.signer.Mended(), a.reloaded.Next()
		if chain, settings := a.Trust().Chain, a.settings(); chain != kept || settings != keptBy || a.listener.Lost(ctx) {
			kept, keptBy = chain, settings
			if err := a.maintainOnce(ctx); err != nil && ctx.Err() == nil {
				a.log.Error("maintenance failed, and will be tried again in a minute", "error", err)
			}
			a.news.Broadcast() // A rotation may be waiting to hear of this.
		}
		if a.awaitMaintenance(ctx, kept, changed, reloaded, mended, ticker.C, pulses.C) {
			kept = nil
		}
	}
}

// awaitMaintenance reports whether maintenance is due even if the chain and the settings are the same.
func (a *Authority) awaitMaintenance(ctx context.Context, kept *ca.Chain, changed, reloaded, mended <-chan struct{}, ticks, pulses <-chan time.Time) bool {
	for newCRL := false; ; {
		select {
		case <-ticks:
			a.recovery.Prune(ctx)
			return true
		case <-pulses:
			if a.clock.Moved() || a.disk.Recovered(ctx) {
				return true
			}
			if newCRL {
				return false
			}
		case <-mended:
			return true
		case <-reloaded:
			return false
		case <-changed:
			// Whether a CRL lists this authority's own certificate is asked once a pulse, and not for each revocation.
			if changed, newCRL = a.db.TrustChanged(), true; a.Trust().Chain != kept {
				return false
			}
		case <-ctx.Done():
			return false
		}
	}
}

func (a *Authority) maintainOnce(ctx context.Context) error {
	// By a clock that is not believed, every file would look due for replacement.
	clockErr := a.commit.LogStep(ctx, revokePostdatedTokens)
	if err := a.clock.Failure(); err != nil {
		return err
	}
	a.signer.CheckKeys(ctx)
	return errors.Join(clockErr, a.signer.RefreshCRLs(ctx), a.db.IndexEarlierCompromises(ctx), a.reserveAdmins(ctx),
		a.ca.KeepSuccession(ctx), a.listener.KeepBundle(), a.listener.Keep(ctx), a.keepLocalAdmin(ctx), a.masters.KeepEndorsement(ctx), a.ca.MarkCutOff(ctx))
}

// reserveAdmins keeps the other authorities of a database from giving away the certnames that this one takes for admins.
func (a *Authority) reserveAdmins(ctx context.Context) error {
	names, until := a.settings().PuppetAdmins, a.now().Add(year)
	if a.db.Shared() == nil || len(names) == 0 {
		return nil
	}
	due, err := state.Read(ctx, a.db, func(v *state.View) bool {
		return slices.ContainsFunc(names, func(name string) bool { return until.Sub(v.ReservedUntil(name)) > year/2 })
	})
	if due {
		_, err = a.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
			for _, name := range names {
				tx.Reserve(name, until)
			}
			return nil
		})
	}
	return err
}

// revokePostdatedTokens revokes the tokens that would outlast their --ttl by as much as the clock was ahead.
func revokePostdatedTokens(tx *state.Tx, future time.Time) {
	for _, t := range unspentTokens(tx, func(t *pb.Token) bool { return t.GetCreated().AsTime().After(future) }) {
		revokeToken(tx, t)
	}
}

// keepLocalAdmin sees that whoever can read the data directory is an admin.
func (a *Authority) keepLocalAdmin(ctx context.Context) error {
	const role = pb.Role_ROLE_ADMIN
	key, keyErr := keyfile.Read(a.dir.Key(role))
	certs, certErr := keyfile.ReadCertificates(a.dir.Certificate(role))
	sound := false
	if keyErr == nil && certErr == nil && ca.SameKey(key.Public(), certs[0].PublicKey) {
		issuance, err := state.Read(ctx, a.db, func(v *state.View) *pb.Issuance { return a.db.Trust().IssuanceOf(v, certs[0]) })
		if err != nil {
			return err
		}
		sound = issuance != nil && issuance.GetRevocation() == nil && !a.now().Before(certs[0].NotBefore)
	}
	if sound && !ca.RenewalDue(certs[0], a.Trust().Issuers[0], a.now()) {
		return nil
	}
	// A certificate that cannot be saved would be signed again each minute.
	if err := durable.CheckSpace(string(a.dir), adminSpace); err != nil {
		return err
	}
	oldKey := key
	if !sound {
		// Foreman and older Puppet tools read no other type.
		var err error
		if key, err = ca.RSA2048.Generate(); err != nil {
			return err
		}
	}
	d, err := a.signMember(&pb.Grant{Role: role, Name: localAdmin}, key.Public(), memberTTL)
	if err != nil {
		return err
	}
	if err := a.commitOwn(ctx, commit.Itself, d, "for the data directory"); err != nil {
		return err
	}
	// A new key is written only now, so that a failure to sign or to store leaves the old pair whole.
	if !sound {
		if err := a.writeLocalAdminKey(key); err != nil {
			return err
		}
	}
	err = durable.WriteFile(a.dir.Certificate(role), ca.EncodeCertificates(a.Trust().Chain.Path(d.Cert)...), 0o644)
	if err != nil && !sound && keyErr == nil {
		err = errors.Join(err, a.writeLocalAdminKey(oldKey))
	}
	return err
}

func (a *Authority) writeLocalAdminKey(key crypto.Signer) error {
	path := a.dir.Key(pb.Role_ROLE_ADMIN)
	if err := durable.MkdirAll(filepath.Dir(path), 0o700, nil); err != nil {
		return err
	}
	return keyfile.Write(path, key)
}
