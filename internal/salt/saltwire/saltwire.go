// Package saltwire is the minion's side of Salt's sign-in over ZeroMQ, and a reader
// of a master's event bus.
//
// A sign-in refuses the replies that a minion with the same files would refuse, with
// one sentinel error for each check, and reports what it saw also when a check
// fails. It never retries: silence can mean that the request cost the master a worker.
package saltwire

import (
	"context"
	"crypto"
	"crypto/rsa"
	"time"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/fleetpki/fleetpki/keystore"
)

// defaultTimeout is the limit for a [Master] that sets none.
const defaultTimeout = 10 * time.Second

// Master is a master as one minion knows it.
type Master struct {
	// Address is HOST:PORT, where the port is ret_port, normally 4506.
	Address string
	// CachedKey is minion_master.pub, or nil on first contact.
	CachedKey *keystore.Key
	// SigningKey is master_sign.pub, or nil without verify_master_pubkey_sign.
	// With it the signature is always checked, as with always_verify_signature.
	SigningKey *keystore.Key
	// Hash serves both encryption and signatures: SHA-1, the default, or SHA-224.
	Hash crypto.Hash
	// Timeout limits the whole exchange, from the name lookup to the reply.
	Timeout time.Duration
}

// Minion is who signs in.
type Minion struct {
	ID string
	// PublicText is minion.pub. It is sent as it is, since masters compare text.
	PublicText string
	// Key is minion.pem.
	Key *rsa.PrivateKey
}

// Outcome is a master's decision. It is empty if no reply held one.
type Outcome string

const (
	// Accepted means that the master sent its session key.
	Accepted Outcome = "accepted"
	// Pending means that the key waits for a decision.
	Pending Outcome = "pending"
	// Refused covers a rejected id, a denied key and a key that the master
	// cannot read. The reply does not tell them apart.
	Refused Outcome = "refused"
	// Full means that the master has reached max_minions.
	Full Outcome = "full"
)

// Result is what a reply said, whether or not it passed the checks. It holds no
// secret. Its texts come from the network: escape them before printing.
type Result struct {
	Outcome Outcome
	// Authenticated means that every check passed, under a key that was cached or
	// signed. It is false on first contact with a master that is not signed, and
	// without a cached key for any outcome but Accepted.
	Authenticated bool
	// MasterKey is the text of pub_key, which comes only with Accepted.
	MasterKey string
	// MasterSignature is pub_sig, for [keystore.VerifyMaster], or empty if absent.
	MasterSignature string
	// TokenReturned means that the reply echoed the sign-in token, a random value that the
	// request carries encrypted to the cached key. Only Accepted can.
	TokenReturned bool
	// Notice is what the master said in place of a decision, such as "bad load".
	Notice string
}

// SignIn signs in once. Pending, Refused and Full are outcomes, not errors.
//
// It leaves the traces that a minion would: an unknown id becomes pending, and
// a key that differs from the master's copy is filed as denied.
func SignIn(ctx context.Context, master Master, minion Minion) (Result, error) {
	if err := minion.check(); err != nil {
		return Result{}, err
	}
	return ask(ctx, master, minion)
}

// Probe tests that a master answers and, if there is a CachedKey, that it holds
// that key. It signs in under an id that no master takes, so it changes nothing
// there, needs no minion's keys, and its outcome is Refused.
func Probe(ctx context.Context, master Master) (Result, error) {
	minion, err := nobody()
	if err != nil {
		return Result{}, err
	}
	return ask(ctx, master, minion)
}

func ask(ctx context.Context, master Master, minion Minion) (Result, error) {
	a, err := newAttempt(master, minion)
	if err != nil {
		return Result{}, err
	}
	request, err := a.request()
	if err != nil {
		return Result{}, err
	}
	answer, err := exchange(ctx, a.master, request)
	if err != nil {
		return Result{}, err
	}
	return a.verify(answer)
}

// Ping asks a worker of the master at address for an echo, which it neither logs nor puts on its bus.
func Ping(ctx context.Context, address string, timeout time.Duration) error {
	request, err := msgpack.Marshal(map[string]any{"enc": "clear", "load": map[string]string{"cmd": "ping"}})
	if err == nil {
		_, err = exchange(ctx, Master{Address: address, Timeout: timeout}, request)
	}
	return err
}
