//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

var storeNames = [...]string{"PostgreSQL", "bbolt"}

// measurePostgres covers the target postgres, which has both stores whatever --store says.
func (b *bench) measurePostgres(ctx context.Context) error {
	db := b.database
	if db == nil {
		if !pgtest.Installed() {
			log.Print("SKIPPED PostgreSQL: it is not installed")
			b.compare("postgres", "PostgreSQL against bbolt", goal{AtMost: 1.5}, figure{})
			return nil
		}
		db = startDatabase(ctx)
		defer db.stop()
	}
	return errors.Join(b.compareRevocation(ctx, db), b.compareFirstList(ctx, db, b.fleet), b.compareFirstList(ctx, db, 10*b.fleet))
}

// compareStores takes turns between PostgreSQL and bbolt, which measure gets as an index of storeNames.
func (b *bench) compareStores(what string, measure func(store int) (figure, error)) error {
	return b.eachRun(func(int) error {
		rates, err := inTurns([]int{0, 1}, func(store, _ int) (figure, error) { return measure(store) })
		b.compare("postgres", what, goal{AtMost: 1.5}, rates[0].timeEach(), rates[1].timeEach())
		return err
	})
}

func (b *bench) compareRevocation(ctx context.Context, db *database) error {
	spare := b.runs * turns * revocationsPerTurn
	return b.withLongCRL(ctx, db, b.postgresRevoked, "revoke", spare, func(first *node, firstSpare *victims) error {
		return b.withLongCRL(ctx, nil, b.postgresRevoked, "revoke", spare, func(second *node, secondSpare *victims) error {
			first.name, second.name = storeNames[0], storeNames[1]
			authorities, spares := []*node{first, second}, []*victims{firstSpare, secondSpare}
			return b.compareStores(fmt.Sprintf("One more revocation and its CRL, among %d", b.postgresRevoked), func(store int) (figure, error) {
				names, serials := spares[store].take(revocationsPerTurn)
				f, _, err := authorities[store].revoke(1, names, serials)
				return f, err
			})
		})
	})
}

// compareFirstList starts an authority for each list, so that none comes from its cache.
func (b *bench) compareFirstList(ctx context.Context, db *database, size int) error {
	fleets := []*fleet{{size: size}, {size: size}}
	if err := errors.Join(b.importInto(ctx, db, fleets[0]), b.importInto(ctx, nil, fleets[1])); err != nil {
		return err
	}
	return b.compareStores(fmt.Sprintf("First list of %d hosts", size), func(store int) (f figure, err error) {
		err = b.withFleet(ctx, fleets[store], nil, func(authority *node) (err error) {
			authority.name = storeNames[store]
			f, err = authority.listOnce(fleets[store].names)
			return err
		})
		return f, err
	})
}
