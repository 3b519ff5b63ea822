package presence_test

import (
	"crypto/rsa"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/recovery"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestASightingBelongsToAKeyAndStaysOutOfTheLog(t *testing.T) {
	inFleet(t, "may: [replace]", func(t *testing.T, f *fleet) {
		old := f.enrol("web1")
		lastSeen := func() *timestamppb.Timestamp { return f.list(&pb.ListRequest{})[0].GetLastSeen() }
		assert.Nil(t, lastSeen())
		before, _ := f.Feed().Revision(t.Context())
		visited := time.Now()
		f.visit(old)
		time.Sleep(2 * time.Second)
		assert.WithinDuration(t, visited, lastSeen().AsTime(), 0)
		after, _ := f.Feed().Revision(t.Context())
		assert.Equal(t, before, after)

		f.visit(old)
		f.enrol("web1")
		time.Sleep(2 * time.Second)
		assert.Nil(t, lastSeen())
	})
}

func TestAnIdleFleetWritesNothing(t *testing.T) {
	inFleet(t, "retire_after: 5s", func(t *testing.T, f *fleet) {
		f.join()
		defer f.watch()()
		before, err := os.ReadFile(datadir.Dir(f.dir).Store())
		require.NoError(t, err)
		time.Sleep(5 * time.Minute)
		after, err := os.ReadFile(datadir.Dir(f.dir).Store())
		require.NoError(t, err)
		assert.Equal(t, before, after)
	})
}

func TestRetireAfterIsTheRulesAsItStandsOrTheTokens(t *testing.T) {
	inFleet(t, "retire_after: 1h", func(t *testing.T, f *fleet) {
		dead, key := f.enrol("dead"), fleettest.NewKey(t)
		public, err := x509.MarshalPKIXPublicKey(key.Public())
		require.NoError(t, err)
		secret := f.token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: "ci1"}, Terms: &pb.Terms{RetireAfter: durationpb.New(time.Minute)}})
		f.submit("ci1", key, token.EncodeProof(secret.Prove(token.PuppetClaim("ci1", public))))
		f.setRule("renamed", "retire_after: 5s")
		time.Sleep(55 * time.Second)
		assert.Equal(t, []string{"ci1", "dead"}, f.names())
		time.Sleep(10 * time.Second)
		assert.Equal(t, []string{"dead"}, f.names())

		f.setRule("web", "retire_after: 5s")
		time.Sleep(3 * time.Second)
		assert.Empty(t, f.names())
		assert.Contains(t, string(f.Trust().Lists[ca.IssuerID(f.Trust().Issuers[0])].Raw()), string(dead.cert.SerialNumber.Bytes()), "the CRL")
		shown, err := f.Show(t.Context(), admin, &pb.ShowRequest{Name: "dead"})
		require.NoError(t, err)
		last := shown.GetHistory()[len(shown.GetHistory())-1]
		assert.Equal(t, pb.Role_ROLE_AUTHORITY, last.GetActor().GetRole())
		assert.Contains(t, last.GetEvent().GetDetail(), "not seen for 5s")
	})
}

func TestWhatRetiringSpares(t *testing.T) {
	inFleet(t, "retire_after: 1h", func(t *testing.T, f *fleet) {
		f.join()
		for i, id := range []string{"Alive", "dead", "REVOKED", "half", "natted"} {
			f.enrol(netaddr.FoldCase(id))
			f.enrolMinion(id, fleettest.SaltKey(t, i))
		}
		f.enrol("reserved")
		f.token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe2", AltNames: []string{"reserved"}}})
		f.revoke("REVOKED", salt)
		f.revoke("half", puppet)
		frontend := authority.Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"}}
		_, err := f.Presence().Report(t.Context(), frontend, &pb.ReportSightingsRequest{Sightings: []*pb.Sighting{{Kind: salt, Name: "natted"}}})
		require.NoError(t, err)
		defer f.watch("Alive")()
		f.setRule("web", "retire_after: 5s")
		time.Sleep(20 * time.Second)
		assert.ElementsMatch(t, []string{"alive", "Alive", "revoked", "REVOKED", "half", "half", "natted", "natted", "reserved"}, f.names())
	})
}

// Each case keeps web1 from being seen, and returns once that is over.
func TestAHostThatCouldNotHaveBeenSeenIsNeverRetired(t *testing.T) {
	t.Parallel()
	unknownFor := func(t *testing.T, f *fleet, why string) {
		time.Sleep(5 * time.Minute)
		gone, unknown := f.notSeen(time.Minute)
		assert.Empty(t, gone)
		assert.Contains(t, unknown, why)
	}
	jumps := func(by time.Duration) func(*testing.T, *fleet) {
		return func(_ *testing.T, f *fleet) { f.ahead.Add(int64(by)) }
	}
	for name, blind := range map[string]func(*testing.T, *fleet){
		"a frontend that never reports, and is then revoked": func(t *testing.T, f *fleet) {
			f.join()
			unknownFor(t, f, "the frontend fe1 reports no sightings")
			f.revoke("fe1", pb.Kind_KIND_FRONTEND)
		},
		"a frontend that was away": func(t *testing.T, f *fleet) {
			f.join()
			end := f.watch()
			time.Sleep(5 * time.Second)
			end()
			unknownFor(t, f, "the frontend fe1 reports no sightings")
			t.Cleanup(f.watch())
		},
		"an authority that was down": func(_ *testing.T, f *fleet) {
			f.stop()
			time.Sleep(time.Hour)
			f.start()
		},
		"an authority that lost a sighting": func(t *testing.T, f *fleet) {
			stored, err := os.ReadFile(datadir.Dir(f.dir).Store())
			require.NoError(t, err)
			f.stop()
			require.NoError(t, os.WriteFile(datadir.Dir(f.dir).Store(), stored, 0o600))
			f.start()
		},
		"a small jump":            jumps(10 * time.Minute),
		"a jump that is believed": jumps(72 * time.Hour),
		"a jump back and forth": func(_ *testing.T, f *fleet) {
			f.ahead.Add(int64(-time.Hour))
			time.Sleep(3 * time.Second)
			f.ahead.Store(0)
		},
	} {
		t.Run(name, func(t *testing.T) {
			inFleet(t, "retire_after: 1m", func(t *testing.T, f *fleet) {
				f.enrol("web1")
				time.Sleep(45 * time.Second)
				blind(t, f)
				time.Sleep(55 * time.Second)
				assert.Equal(t, []string{"web1"}, f.names())
				time.Sleep(20 * time.Second)
				assert.Empty(t, f.names(), "after a whole minute under watch")
			})
		})
	}
}

func TestAMinionThatNoMasterCanListIsUnknown(t *testing.T) {
	inFleet(t, "retire_after: 10s", func(t *testing.T, f *fleet) {
		f.join()
		sight := func(listed bool) {
			frontend := authority.Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"}}
			_, err := f.Presence().Report(t.Context(), frontend, &pb.ReportSightingsRequest{Sightings: []*pb.Sighting{{Kind: salt, Name: "moved", Listed: listed}}})
			require.NoError(t, err)
		}
		f.enrolMinion("moved", fleettest.SaltKey(t, 1))
		f.enrolMinion("missed", fleettest.SaltKey(t, 2))
		sight(true)
		time.Sleep(6 * time.Minute)
		sight(false) // It is behind NAT by now.
		defer f.watch()()
		time.Sleep(5 * time.Second)
		f.enrolMinion("dead", fleettest.SaltKey(t, 3))
		time.Sleep(time.Minute)
		assert.Equal(t, []string{"missed", "moved"}, f.names())
	})
}

func TestAMinionIsUnknownWithoutAFrontend(t *testing.T) {
	inFleet(t, "retire_after: 5s", func(t *testing.T, f *fleet) {
		f.enrolMinion("web1", fleettest.SaltKey(t, 1))
		time.Sleep(time.Minute)
		_, unknown := f.notSeen(time.Second)
		assert.Contains(t, unknown, "no frontend reads")
	})
}

func TestWatchedTimeOutlastsARestartButNotARestore(t *testing.T) {
	inFleet(t, "may: [leave]", func(t *testing.T, f *fleet) {
		time.Sleep(11 * time.Minute)
		f.stop()
		db, err := state.OpenFile(t.Context(), datadir.Dir(f.dir).Store(), time.Now)
		require.NoError(t, err)
		defer db.Close()
		_, err = db.Change(t.Context(), admin.Actor(), func(tx *state.Tx) error {
			assert.Len(t, tx.Watched(puppet), 1)
			assert.Empty(t, tx.Watched(salt), "no frontend has watched")
			recovery.BeginEpoch(tx, db.Trust())
			assert.Empty(t, tx.Watched(puppet))
			return nil
		})
		require.NoError(t, err)
	})
}

func TestACleanSparesAHostThatIsSeenAfterTheListing(t *testing.T) {
	inFleet(t, "may: [leave]", func(t *testing.T, f *fleet) {
		back := f.enrol("back")
		f.enrol("dead")
		time.Sleep(time.Minute)
		gone, _ := f.notSeen(30 * time.Second)
		require.Equal(t, []string{"back", "dead"}, gone)
		f.visit(back)
		_, err := f.CleanUnseen(t.Context(), admin, &pb.CleanRequest{Selection: fleettest.Names(gone...), NotSeen: durationpb.New(30 * time.Second)})
		require.NoError(t, err)
		assert.Equal(t, []string{"back"}, f.names())
	})
}

func TestCleaningAGoneMinionFreesAnIDThatWasReplaced(t *testing.T) {
	inFleet(t, "may: [replace]", func(t *testing.T, f *fleet) {
		f.join()
		defer f.watch()()
		for i := range 12 {
			f.enrolMinion("web1", fleettest.SaltKey(t, i))
		}
		time.Sleep(time.Minute)
		silence := durationpb.New(30 * time.Second)
		listed := f.list(&pb.ListRequest{NotSeen: silence})
		require.Len(t, listed, 1)
		target := &pb.Target{Name: "web1", Kind: salt, Fingerprint: listed[0].GetIdentity()}
		_, err := f.CleanUnseen(t.Context(), admin, &pb.CleanRequest{Selection: &pb.Selection{Targets: []*pb.Target{target}}, NotSeen: silence})
		require.NoError(t, err)
		assert.Empty(t, f.names())
	})
}

func TestExpiredGoesByTheAuthoritysClock(t *testing.T) {
	inFleet(t, "cert_ttl: 1h", func(t *testing.T, f *fleet) {
		f.enrol("web1")
		assert.Empty(t, f.list(&pb.ListRequest{Expired: true}))
		f.ahead.Add(int64(2 * time.Hour))
		assert.Len(t, f.list(&pb.ListRequest{Expired: true}), 1)
	})
}

func TestLeavingTakesTheHostsOwnSignatureForThisEnrolment(t *testing.T) {
	t.Parallel()
	for _, kind := range []pb.Kind{puppet, salt} {
		t.Run(kind.String(), func(t *testing.T) {
			inFleet(t, "may: [leave]", func(t *testing.T, f *fleet) {
				key, err := ca.RSA2048.Generate()
				require.NoError(t, err)
				enrol := func() host {
					time.Sleep(time.Second)
					if kind == puppet {
						return f.enrolKey("web1", key)
					}
					text, err := keystore.PublicText(key.Public().(*rsa.PublicKey))
					require.NoError(t, err)
					f.enrolMinion("web1", text)
					return host{kind: salt, name: "web1", key: key}
				}
				refuses := func(r *pb.LeaveRequest, why string) {
					_, err := f.Leave(t.Context(), anyone, r)
					require.ErrorContains(t, err, why)
					assert.Equal(t, []string{"web1"}, f.names())
				}
				h := enrol()
				first, forged := f.farewell(h), f.farewell(h)
				forged.Signature[9] ^= 1
				refuses(forged, "not signed by")
				reply, err := f.Leave(t.Context(), anyone, first)
				require.NoError(t, err)
				assert.True(t, reply.GetCleaned())
				assert.Empty(t, f.names())

				second := f.farewell(enrol())
				refuses(first, "not signed by")
				f.setRule("web", "may: [replace]")
				refuses(second, "may: [leave]")
				f.setRule("web", "may: [leave]")
				f.revoke("web1", kind)
				refuses(second, "is revoked")
			})
		})
	}
}

func TestAThousandHostsComeAndGoUnderFiftyNames(t *testing.T) {
	inFleet(t, "retire_after: 10s, may: [replace, leave]", func(t *testing.T, f *fleet) {
		const names, rounds = 50, 20
		live := map[string]host{}
		for round := range rounds {
			clear(live)
			var hosts [names]host
			var errs [names]error
			var boots sync.WaitGroup
			// In turn, a name's host leaves, dies and is retired, or lives until it is replaced.
			const leaves, dies, lives, fates = 0, 1, 2, 3
			for i := range names {
				boots.Go(func() {
					switch hosts[i] = f.enrol(fmt.Sprintf("web%d", i)); (i + round) % fates {
					case leaves:
						_, errs[i] = f.Leave(t.Context(), anyone, f.farewell(hosts[i]))
					case dies:
						f.visit(hosts[i])
					}
				})
			}
			boots.Wait()
			require.NoError(t, errors.Join(errs[:]...))
			for i, h := range hosts {
				if (i+round)%fates == lives {
					live[h.name] = h
				}
			}
			for range 3 {
				for _, h := range live {
					f.visit(h)
				}
				time.Sleep(5 * time.Second)
			}
			listed := f.list(&pb.ListRequest{})
			require.Len(t, listed, len(live))
			for _, e := range listed {
				require.Contains(t, live, e.GetName())
				require.Equal(t, ca.Fingerprint(live[e.GetName()].cert.Raw), e.GetFingerprint())
			}
		}
		crl, err := ca.ParseCRL(f.Trust().Lists[ca.IssuerID(f.Trust().Issuers[0])].Raw())
		require.NoError(t, err)
		assert.Len(t, crl.RevokedCertificateEntries, names*rounds-len(live))
	})
}
