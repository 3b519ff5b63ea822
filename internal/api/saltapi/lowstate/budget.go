package lowstate

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/fleetpki/fleetpki/internal/base/flow"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	// maxRequest is what one request may take, in bytes like all amounts here.
	maxRequest = 16 << 20
	// allowance is not drawn from the pool, so that a login or a short call works while that is empty.
	allowance = 8 << 10
	maxWait   = 5 * time.Second
)

// ErrTooLarge means that a request is over its own limit, so that trying again does not help.
var ErrTooLarge = errors.New("the body holds too many values; send less at a time, or send JSON with large arguments as values under \"kwarg\"")

var errBusy = errkind.Exhausted.Errorf("too many large requests are under way; nothing was run, so try again")

// Pool is the memory of a class of clients. It is safe for concurrent use. A semaphore
// would not do: while one request waits for it, it refuses all that are already being parsed.
type Pool struct {
	size, share int

	mu       sync.Mutex
	used     int
	byClient map[string]int
	freed    flow.Signal
}

// NewPool returns a pool of size bytes, of which one client may hold share.
func NewPool(size, share int) *Pool {
	return &Pool{size: size, share: share, byClient: map[string]int{}}
}

// take draws n bytes if that keeps within the limits. If not, it returns a channel that says when to try again.
func (p *Pool) take(client string, n, size, share int) (retry <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.used+n > size || p.byClient[client]+n > share {
		return p.freed.Next()
	}
	p.used += n
	p.byClient[client] += n
	return nil
}

func (p *Pool) give(client string, n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.used -= n
	if p.byClient[client] -= n; p.byClient[client] == 0 {
		delete(p.byClient, client)
	}
	p.freed.Broadcast()
}

// Account is what one request has taken. It is for one goroutine at a time.
type Account struct {
	pool   *Pool
	client string
	used   int
	err    error
}

// Open returns an empty account, which must be closed.
func (p *Pool) Open(client string) *Account { return &Account{pool: p, client: client} }

// drawn returns the part of an account's use that comes from the pool.
func drawn(used int) int { return max(0, used-allowance) }

// Charge takes n bytes. It never waits, since requests that each held some memory and
// waited for more would block each other. After one failure, every charge fails.
func (a *Account) Charge(n int) error {
	switch more := drawn(a.used+n) - drawn(a.used); {
	case a.err != nil:
	case a.used+n > maxRequest:
		a.err = errkind.Invalid.Wrap(ErrTooLarge)
	case more > 0 && a.pool.take(a.client, more, a.pool.size, a.pool.share) != nil:
		a.err = errBusy
	default:
		a.used += n
	}
	return a.err
}

// Await is the first charge of a request, for a body that is yet to be read. It waits
// briefly for memory, and leaves part of the pool free for parsing the bodies that have been read.
func (a *Account) Await(ctx context.Context, n int) error {
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	for more := drawn(a.used+n) - drawn(a.used); more > 0; {
		retry := a.pool.take(a.client, more, a.pool.size/4*3, a.pool.share/2)
		if retry == nil {
			break
		}
		select {
		case <-retry:
		case <-ctx.Done():
			return errBusy
		}
	}
	a.used += n
	return nil
}

// Err returns the error of the first charge that failed.
func (a *Account) Err() error { return a.err }

// Refund gives back n bytes that were charged.
func (a *Account) Refund(n int) {
	if less := drawn(a.used) - drawn(a.used-n); less > 0 {
		a.pool.give(a.client, less)
	}
	a.used -= n
}

// Close gives back everything.
func (a *Account) Close() { a.Refund(a.used) }

// These estimate, in bytes, the memory that the parts of a body take. They include the
// copies that are made on the way to the upstream or to an event.
const (
	// ByteCost is for each byte of a body or of a repeated text.
	ByteCost = 3
	// escapeCost is for a byte that JSON writes as six.
	escapeCost = 24
	valueCost  = 96
	mapCost    = 768
	// levelCost is for each level of JSON below freeLevels. It is high, since the stack that
	// nesting takes stays with the connection.
	levelCost  = 256 << 10
	freeLevels = 64
	// yamlPunctuationCost is what the YAML library takes, while it parses, for one character of punctuation.
	yamlPunctuationCost = 768
)

// escapesCost is what text grows by when it is written as JSON.
func escapesCost(text string) int {
	cost := 0
	for _, r := range text {
		if r < ' ' && r != '\n' && r != '\r' && r != '\t' || r == '<' || r == '>' || r == '&' || r == utf8.RuneError {
			cost += escapeCost
		}
	}
	return cost
}

// jsonCost estimates the values of a JSON text from its punctuation, without making them.
func jsonCost(text []byte) int {
	cost, depth, deepest, inString := 0, 0, 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '"':
			inString = !inString
		case inString:
			if c == '\\' {
				i++
			}
		case c == ',', c == ':':
			cost += valueCost
		case c == '[':
			cost, depth = cost+valueCost, depth+1
		case c == '{':
			cost, depth = cost+mapCost, depth+1
		case c == ']', c == '}':
			depth--
		}
		deepest = max(deepest, depth)
	}
	return cost + max(0, deepest-freeLevels)*levelCost
}

// yamlParserCost estimates the tree that the YAML library builds before we see any of it.
// Every node needs some punctuation. Only a parser could tell which is inside a text, so all counts.
func yamlParserCost(text string) int {
	punctuation := 0
	for i := range len(text) {
		hyphenInWord := text[i] == '-' && i+1 < len(text) && text[i+1] > ' ' && text[i+1] < utf8.RuneSelf
		if strings.IndexByte(`-,[]{}:?&*!'"#|>%`, text[i]) >= 0 && !hyphenInWord {
			punctuation++
		}
	}
	return punctuation * yamlPunctuationCost
}

// listCost is for a value whose texts are split at their commas, as lists of minions are.
func listCost(value Value) int {
	texts, _ := Texts(value)
	cost := 0
	for _, text := range texts {
		cost += strings.Count(text, ",") * valueCost
	}
	return cost
}
