package postgres

import (
	"fmt"
	"maps"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
	"github.com/fleetpki/fleetpki/test/support/storetest"
)

func parse(t *testing.T, url string) *URL {
	t.Helper()
	at, err := Parse(url)
	require.NoError(t, err)
	return at
}

func open(t *testing.T, url string) *DB {
	t.Helper()
	return openWith(t, url, func(*pace) {})
}

func openWith(t *testing.T, url string, adjust func(*pace)) *DB {
	t.Helper()
	pace := usualPace
	adjust(&pace)
	db, err := openAtPace(t.Context(), parse(t, url), pace)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}

func TestOnServer(t *testing.T) {
	server := pgtest.Start(t)
	t.Run("conformance", func(t *testing.T) {
		storetest.Run(t, func(t *testing.T) storetest.Database {
			at := parse(t, server.NewDatabase())
			return func() (store.Backend, error) { return Open(t.Context(), at) }
		})
	})
	t.Run("writers go one at a time", func(t *testing.T) { testOneWriterAtATime(t, server.NewDatabase()) })
	t.Run("single reads", func(t *testing.T) { testSingleReads(t, server.NewDatabase()) })
	t.Run("a view is one snapshot", func(t *testing.T) { testSnapshot(t, server.NewDatabase()) })
	t.Run("large values among small ones", func(t *testing.T) { testUnevenPages(t, server.NewDatabase()) })
	t.Run("hung writer", func(t *testing.T) { testHungWriter(t, server.NewDatabase()) })
	t.Run("publish", func(t *testing.T) { testPublish(t, server.NewDatabase()) })
	t.Run("passwords", func(t *testing.T) { testPasswords(t, server.NewDatabase()) })
	t.Run("parameters", func(t *testing.T) { testParameters(t, server.NewDatabase()) })
	t.Run("a database from before confirmations", func(t *testing.T) { testWithoutRecord(t, server.NewDatabase()) })
	t.Run("fence", func(t *testing.T) { testFence(t, server) })
	t.Run("crash", func(t *testing.T) { testCrash(t, server) })
}

func testOneWriterAtATime(t *testing.T, url string) {
	// Snapshot isolation by default would let a writer that waited read what was there before.
	at := parse(t, url+"&default_transaction_isolation=serializable")
	var writers sync.WaitGroup
	for range 3 {
		writers.Go(func() {
			db, err := Open(t.Context(), at)
			if !assert.NoError(t, err) { //nolint:testifylint // require must not run outside the test's goroutine.
				return
			}
			defer db.Close()
			for range 20 {
				assert.NoError(t, db.Update(t.Context(), func(w store.Writer) error {
					n, _ := strconv.Atoi(string(w.Get("n")))
					return storetest.Put("n", strconv.Itoa(n+1))(w)
				}))
			}
		})
	}
	writers.Wait()
	assert.Equal(t, "60", storetest.Contents(t, open(t, url), "")["n"])
}

func testSingleReads(t *testing.T, url string) {
	writer, reader := open(t, url), open(t, url)
	var clients sync.WaitGroup
	for client := range 8 {
		clients.Go(func() {
			key := fmt.Sprint("k\x00\xff", client)
			var want []byte
			for n := range 10 {
				got, err := reader.Get(t.Context(), key)
				assert.NoError(t, err) //nolint:testifylint // require must not run outside the test's goroutine.
				assert.Equal(t, want, got, "a read sees what was acknowledged before it")
				want = fmt.Append(nil, key, n)
				assert.NoError(t, writer.Update(t.Context(), storetest.Put(key, string(want))))
			}
		})
	}
	clients.Wait()
}

func testSnapshot(t *testing.T, url string) {
	db := open(t, url+"&default_transaction_isolation=read%20committed")
	require.NoError(t, db.Update(t.Context(), storetest.Put("a", "a1", "b", "b1", "c", "c1", "d", "d1")))
	require.NoError(t, db.View(t.Context(), func(r store.Reader) error {
		assert.Equal(t, "a1", string(r.Get("a")))
		require.NoError(t, db.Update(t.Context(), storetest.Put("b", "b2", "c", "c2", "d", "d2", "e", "e2")))
		r.(store.Prefetcher).Prefetch([]string{"b", "c", "e"})
		for key, want := range map[string]string{"b": "b1", "c": "c1", "d": "d1", "e": ""} {
			assert.Equal(t, want, string(r.Get(key)))
		}
		r.(store.Prefetcher).Expect(1)
		assert.Len(t, maps.Collect(r.Scan("", "")), 4, "a scan goes on past what was expected")
		return nil
	}))
}

func testUnevenPages(t *testing.T, url string) {
	db, want := open(t, url), map[string]int{}
	require.NoError(t, db.Update(t.Context(), func(w store.Writer) error {
		for i := range 3 * firstPage {
			key := fmt.Sprintf("k/%02d", i)
			if want[key] = 1; i/firstPage == 1 {
				want[key] = maxPageBytes / 4
			}
			w.Put(key, make([]byte, want[key]))
		}
		return nil
	}))
	require.NoError(t, db.View(t.Context(), func(r store.Reader) error {
		_, size := r.(*transaction).read(selectRange("k/", beyond("k/"), largestPage))
		assert.Less(t, size, 2*maxPageBytes, "a page is bounded in memory")
		got := map[string]int{}
		for key, value := range r.Scan("k/", "") {
			got[key] += len(value)
		}
		assert.Equal(t, want, got)
		return nil
	}))
}

func testHungWriter(t *testing.T, url string) {
	// Patience bounds a writer's own pauses too, so the one that must succeed has more than a busy machine takes.
	other := openWith(t, url, func(p *pace) { p.patience = 4 * time.Second })
	hung := openWith(t, url, func(p *pace) { p.patience = 200 * time.Millisecond })
	err := hung.Update(t.Context(), func(w store.Writer) error {
		require.NoError(t, other.Update(t.Context(), storetest.Put("k", "other")))
		return storetest.Put("k", "hung")(w)
	})
	assert.Equal(t, errkind.Unavailable, errkind.Of(err))
	assert.Equal(t, "other", storetest.Contents(t, hung, "")["k"])

	// This one is beyond the server's timeout, as is a writer that stops in mid-message.
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	_, err = conn.Exec(t.Context(), `BEGIN; SELECT FROM fleetpki_head FOR UPDATE`)
	require.NoError(t, err)
	assert.NoError(t, other.Update(t.Context(), storetest.Put("k", "again")))
}

func testPublish(t *testing.T, url string) {
	source, err := bolt.Open(filepath.Join(t.TempDir(), "store.db"))
	require.NoError(t, err)
	defer source.Close()
	require.NoError(t, source.Update(t.Context(), func(w store.Writer) error {
		for i := range 3000 {
			w.Put(fmt.Sprintf("k/%04d", i), []byte(strings.Repeat("v", 2*batchBytes/3000)))
		}
		return nil
	}))
	db := open(t, url)
	require.NoError(t, db.Publish(t.Context(), source))
	require.Equal(t, storetest.Contents(t, source, ""), storetest.Contents(t, db, ""))
	require.ErrorIs(t, db.Publish(t.Context(), source), ErrNotEmpty)

	copied, err := db.Commits(t.Context())
	require.NoError(t, err)
	require.NoError(t, db.Update(t.Context(), storetest.Put("later", "1")))
	require.ErrorIs(t, db.Replace(t.Context(), source, copied), ErrChanged)
	require.Len(t, storetest.Contents(t, db, "later"), 1)
	require.NoError(t, db.Replace(t.Context(), source, copied+1))
	assert.Empty(t, storetest.Contents(t, db, "later"))
}

func testWithoutRecord(t *testing.T, url string) {
	require.NoError(t, open(t, url).Update(t.Context(), storetest.Put("k", "1")))
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	_, err = conn.Exec(t.Context(), `DROP TABLE fleetpki_confirmed`)
	require.NoError(t, err)
	assert.Equal(t, "1", storetest.Contents(t, open(t, url), "")["k"])
}

func testPasswords(t *testing.T, url string) {
	url = strings.Replace(url, "passfile=", "passfile=/missing", 1)
	open(t, strings.Replace(url, "@", ":"+pgtest.Password+"@", 1))
	_, err := Open(t.Context(), parse(t, url+"&password=hunter2"))
	require.ErrorContains(t, err, "PGPASSWORD")
	assert.NotContains(t, err.Error(), "hunter2")
	t.Setenv("PGPASSWORD", pgtest.Password+"\r\n")
	open(t, url)
}

func testCrash(t *testing.T, server *pgtest.Server) {
	db := open(t, server.NewDatabase())
	require.NoError(t, db.Update(t.Context(), storetest.Put("k", "acknowledged")))
	err := db.View(t.Context(), func(r store.Reader) error {
		server.Stop()
		assert.Nil(t, r.Get("k"))
		return nil
	})
	assert.Equal(t, errkind.Unavailable, errkind.Of(err), "a failed read is not an absent key")
	_, err = db.Get(t.Context(), "k")
	assert.Equal(t, errkind.Unavailable, errkind.Of(err))
	err = db.Update(t.Context(), storetest.Put("k", "lost"))
	assert.Equal(t, errkind.Unavailable, errkind.Of(err))
	assert.NotContains(t, err.Error(), "pgtest", "unauthenticated clients may see this")

	server.Restart()
	assert.Equal(t, "acknowledged", storetest.Contents(t, db, "")["k"])
	server.Restart()
	assert.NoError(t, db.Update(t.Context(), storetest.Put("k", "recovered")))
}

func TestParseKeepsThePasswordApart(t *testing.T) {
	for _, tt := range []struct{ text, public, password string }{
		{"postgres://u:hunter2@db/pki", "postgres://u@db/pki", "hunter2"},
		{" PostgreSQL://u:hunter2@%2F@a:1,b:2/pki?sslmode=disable\r\n", "postgresql://u@a:1,b:2/pki?sslmode=disable", "hunter2@/"},
		{"postgres://db/pki?Password=hunter2&user=u", "postgres://db/pki?user=u", "hunter2"},
		{text: "postgres://u:12/hunter2@db/pki"},
		{text: "postgres://u:hunter2%zz@db/pki"},
		{text: "postgres://db/pki?password=a&hunter2"},
		{text: "postgres://db/pki?sslpassword=hunter2"},
		{text: "postgres://u:hunter2@db:port/pki"},
		{text: "host=db password=hunter2"},
		{text: "mysql://u:hunter2@db/pki"},
	} {
		at, err := Parse(tt.text)
		if tt.public == "" {
			require.Error(t, err, tt.text)
			assert.NotContains(t, err.Error(), "hunter2")
			continue
		}
		require.NoError(t, err, tt.text)
		assert.Equal(t, tt.public, at.String())
		assert.Equal(t, tt.password, at.hosts[0].ConnConfig.Password)
		assert.True(t, at.HadPassword())
	}
}

func TestAMisplacedPasswordIsNotQuoted(t *testing.T) {
	for _, rest := range []string{
		"u@db/ca&password=hunter2", "u@db/ca Password=hunter2", "u@db/ca?sslmode=disable;password=hunter2",
		"u@db/ca?sslmode=disable?password=hunter2", "u:hunter2/ca", "u:hunter2:db:5432/ca",
	} {
		_, err := Parse("postgres://" + rest)
		require.Error(t, err, rest)
		require.NotContains(t, err.Error(), "hunter2")
	}
	for _, rest := range []string{"/ca?host=/run/postgresql", "u@[::1]:5432,db2:5433,db3/ca", "u@%2Frun%2Fpostgresql/ca"} {
		_, err := Parse("postgres://" + rest)
		require.NoError(t, err, rest)
	}
}

func TestHostsOffLoopbackAreVerifiedUnlessTheURLSaysOtherwise(t *testing.T) {
	t.Setenv("PGHOST", "from-env")
	t.Setenv("PGSSLMODE", "prefer")
	for url, want := range map[string][]string{
		"u@db/pki":                                     {"db verified"},
		"u@192.0.2.1/pki?sslmode=":                     {"192.0.2.1 verified"},
		"u@/pki":                                       {"from-env verified"},
		"u@localhost/pki?host=db":                      {"db verified"},
		"u@db/pki?options=sslmode%3Dx":                 {"db verified"},
		"u@a:1,[::1]:2,b:3/pki":                        {"a verified", "::1 unverified", "::1 plain", "b verified"},
		"u@localhost/pki":                              {"localhost unverified", "localhost plain"},
		"u@/pki?host=/run/postgresql":                  {"/run/postgresql plain"},
		"u@localhost/pki?hostaddr=192.0.2.1":           {"localhost verified"},
		"u@/pki?hostaddr=192.0.2.1,192.0.2.2&port=1,2": {"192.0.2.1 verified", "192.0.2.2 verified"},
		"u@db/pki?sslmode=disable":                     {"db plain"},
		"u@db/pki?user=u&sslmode=allow":                {"db plain", "db unverified"},
	} {
		at, err := Parse("postgres://" + url)
		require.NoError(t, err, url)
		var got []string
		var all []*pgconn.FallbackConfig
		for _, host := range at.hosts {
			all = append(all, attempts(&host.ConnConfig.Config)...)
		}
		for _, attempt := range all {
			how := " unverified"
			if attempt.TLSConfig == nil {
				how = " plain"
			} else if !attempt.TLSConfig.InsecureSkipVerify && attempt.TLSConfig.ServerName == attempt.Host {
				how = " verified"
			}
			got = append(got, attempt.Host+how)
		}
		assert.Equal(t, want, got, url)
		assert.Equal(t, "postgres://"+url, at.String())
	}
}
