//go:build faults && linux

package faults

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// site is a fleet with two authorities, three frontends and a replicated database, any of which can be broken.
type site struct {
	*judge
	*cluster
	// disks holds each server's tmpfs, unless none can be mounted.
	disks map[*server]string
	// links are each frontend's ways to the authorities.
	links map[*frontend][]*relay
	// launched are the servers that were started while a fault lasted, which they may refuse.
	launched []*server
	refusals int
}

func startSite(t *testing.T) *site {
	t.Helper()
	s := &site{cluster: startCluster(t), disks: map[*server]string{}, links: map[*frontend][]*relay{}}
	onDisk := func(start func(parent string) *server) {
		disk, err := smallDisk(t)
		if err != nil {
			t.Log(err)
			start(t.TempDir())
			return
		}
		s.disks[start(disk)] = disk
	}
	var f *fleet
	onDisk(func(parent string) *server {
		f = startFleet(t, parent, "--store", s.url)
		return f.authority.server
	})
	onDisk(func(parent string) *server { return f.addSecondAuthority(parent, "--store", s.url).server })
	for i := range 3 {
		onDisk(func(parent string) *server {
			first, second := startRelay(t, f.authorities[i%2].grpc), startRelay(t, f.authorities[(i+1)%2].grpc)
			front := f.addFrontendUnder(parent, first.address, second.address)
			s.links[front] = []*relay{first, second}
			return front.server
		})
	}
	s.plantTrigger(t)
	// At full speed the load would leave the servers no processor to recover with.
	f.rest = time.Second
	s.judge = newJudge(f)
	return s
}

// round is some faults that overlap. They begin in the order given, and end in another.
type round struct {
	faults []fault
	victims
	// patient has the faults last until the fleet's timeouts have passed, if it needs those to carry on.
	patient bool
}

// plan deals the faults of each part of the site like cards, so that no kind is left out.
// The short form deals each kind once.
func (s *site) plan(dice *rand.Rand) (rounds []round) {
	total := 0
	for _, p := range parts {
		total += len(p.faults)
	}
	decks := make([][]fault, len(parts))
	for left := times(total, 500); left > 0; {
		r := round{victims: victims{s.authorities[dice.IntN(2)], s.frontends[dice.IntN(3)]}, patient: *long && dice.IntN(6) == 0}
		for i, p := range parts {
			if len(decks[i]) == 0 && (*long || len(rounds) == 0) {
				decks[i] = shuffled(dice, p.faults)
			}
			if len(decks[i]) > 0 && left > 0 && (!*long || dice.Float64() < p.chance) {
				r.faults, decks[i] = append(r.faults, decks[i][0]), decks[i][1:]
				left--
			}
		}
		r.faults = shuffled(dice, r.faults)
		if i := slices.IndexFunc(r.faults, func(f fault) bool { return f.needsCommits }); i > 0 {
			r.faults[0], r.faults[i] = r.faults[i], r.faults[0]
		}
		if len(r.faults) > 0 {
			rounds = append(rounds, r)
		}
	}
	return rounds
}

func shuffled[T any](dice *rand.Rand, items []T) []T {
	items = slices.Clone(items)
	dice.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	return items
}

func (r round) String() string {
	var names []string
	for _, f := range r.faults {
		names = append(names, f.name)
	}
	return fmt.Sprintf("%s (authority %s, frontend %s)", strings.Join(names, "; "), r.authority.address, r.frontend.address)
}

// play reports whether the fleet was made to carry on while the faults lasted.
func (s *site) play(r round, dice *rand.Rand) (carriedOn bool) {
	idle := func() { time.Sleep(time.Duration(dice.Int64N(int64(300 * time.Millisecond)))) }
	var ends []func()
	for _, f := range r.faults {
		ends = append(ends, f.begin(s, r.victims))
		idle()
	}
	worst := slices.MaxFunc(r.faults, func(a, b fault) int { return cmp.Compare(a.effect, b.effect) }).effect
	if carriedOn = worst == carriesOn || worst == stallsUntilTimeout && r.patient; carriedOn {
		s.awaitMore(1, directEnrolment, frontendEnrolment, revocation)
	}
	for _, end := range shuffled(dice, ends) {
		idle()
		end()
	}
	return carriedOn
}

// awaitRecovery is what keeps the run from passing by doing nothing. After each round
// every kind of change must be acknowledged again, a further revocation must be
// called in force, and OpenSSL must have judged every frontend.
func (s *site) awaitRecovery() {
	for _, server := range s.launched {
		// A service manager would start it again. A panic has another status, and is no refusal.
		if server.awaitLaunch(); server.hasEnded() {
			require.Equal(s.t, 1, server.cmd.ProcessState.ExitCode(), "%s", server.log)
			s.t.Logf("%s refused to start: %s", server.address, lastLine(server.log.String()))
			s.refusals++
			server.start()
		}
	}
	s.launched = nil
	before, _, _ := s.counts()
	s.awaitMore(1, everyChange...)
	eventually(s.t, func() error {
		if now, _, _ := s.counts(); now == before {
			return fmt.Errorf("no revocation is called in force after the %d so far", before)
		}
		return nil
	})
	s.holdAll()
}

func lastLine(text string) string {
	text = strings.TrimSpace(text)
	return text[strings.LastIndexByte(text, '\n')+1:]
}

func TestMixedFaults(t *testing.T) {
	t.Parallel()
	s := startSite(t)
	dice := rand.New(rand.NewPCG(*seed, 0))
	stopLoad, stopJudge := s.startLoad(), s.start()
	defer func() {
		if t.Failed() {
			report, _ := s.tryCLI("doctor")
			t.Logf("-seed %d failed, and doctor says:\n%s", *seed, report)
			stopJudge()
			stopLoad()
			t.Logf("the authority departs from the ledger in: %q", s.breaches())
		}
	}()
	s.awaitRecovery()

	began, rounds := time.Now(), s.plan(dice)
	dealt, carriedOn := map[string]int{}, 0
	var recoveries []time.Duration
	for i, r := range rounds {
		t.Logf("round %d of %d, at %v: %s", i+1, len(rounds), time.Since(began).Round(time.Second), r)
		for _, f := range r.faults {
			dealt[f.name]++
		}
		if s.play(r, dice) {
			carriedOn++
		}
		ended := time.Now()
		s.awaitRecovery()
		recoveries = append(recoveries, time.Since(ended))
		if t.Failed() {
			return
		}
	}
	eventually(t, func() error {
		if _, minions, _ := s.counts(); minions == 0 {
			return fmt.Errorf("in %d rounds no Salt revocation was called in force", len(rounds))
		}
		return nil
	})
	stopJudge()
	stopLoad()
	clear(s.shown) // OpenSSL now sees every host again.
	s.holdAll()
	s.verify()

	for _, name := range slices.Sorted(maps.Keys(dealt)) {
		t.Logf("%3d times: %s", dealt[name], name)
	}
	hosts, minions, looks := s.counts()
	t.Logf("called in force: %d hosts and %d minions; OpenSSL judged %d CRLs of ready frontends", hosts, minions, looks)
	slices.Sort(recoveries)
	t.Logf("%d rounds, in %d of which the fleet had to carry on; %d starts were refused; recovery took %v at the median and %v at most",
		len(rounds), carriedOn, s.refusals, recoveries[len(rounds)/2].Round(100*time.Millisecond), slices.Max(recoveries).Round(100*time.Millisecond))
}
