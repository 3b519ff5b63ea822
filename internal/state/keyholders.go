package state

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state/skim"
)

// keyPage is how many records one transaction of a scan of a whole table reads.
const keyPage = 2048

// The search picks these fields out of stored records, since decoding each
// record in full takes several times as long.
var (
	hostCertificateField = fieldNumber(&pb.Host{}, "certificate")
	minionKeysField      = fieldNumber(&pb.Minion{}, "keys")
	keyIdentityField     = fieldNumber(&pb.SaltKey{}, "identity")
)

// HostIdentity returns the identity of the key in a host's certificate or request,
// in the form that Salt keys have it. It is empty if the key cannot be read.
func HostIdentity(host *pb.Host) string {
	key, ok := skim.PublicKey(host.GetCertificate())
	if !ok {
		request, err := x509.ParseCertificateRequest(host.GetRequest().GetDer())
		if err != nil {
			return ""
		}
		key = request.RawSubjectPublicKeyInfo
	}
	return string(appendIdentity(nil, key))
}

func appendIdentity(text, publicKeyInfo []byte) []byte {
	sum := sha256.Sum256(publicKeyInfo)
	return hex.AppendEncode(text, sum[:])
}

// HostsWithKeys visits the hosts whose key has one of these identities. There is
// no index of keys, so it reads every host, a short transaction at a time.
func (db *DB) HostsWithKeys(ctx context.Context, identities map[string]bool, visit func(*pb.Host)) error {
	var identity []byte
	return db.scanAll(ctx, hostPrefix, func(v *View, key string, value []byte) {
		certificate, _, _ := nextField(value, hostCertificateField)
		if info, ok := skim.PublicKey(certificate); ok {
			if identity = appendIdentity(identity[:0], info); !identities[string(identity)] {
				return
			}
		}
		if host := redact(decode[pb.Host](v, key, value)); identities[HostIdentity(host)] {
			visit(host)
		}
	})
}

// MinionsWithKeys is [DB.HostsWithKeys] for the minions that have such a key, in any state.
func (db *DB) MinionsWithKeys(ctx context.Context, identities map[string]bool, visit func(*pb.Minion)) error {
	return db.scanAll(ctx, minionPrefix, func(v *View, key string, value []byte) {
		sound := true
		for rest := value; len(rest) > 0 && sound; {
			var saltKey []byte
			saltKey, rest, sound = nextField(rest, minionKeysField)
			identity, _, soundKey := nextField(saltKey, keyIdentityField)
			// Decoding it in full then finds the match, or reports the damage.
			sound = sound && soundKey && !identities[string(identity)]
		}
		if sound {
			return
		}
		minion := decode[pb.Minion](v, key, value)
		if slices.ContainsFunc(minion.GetKeys(), func(k *pb.SaltKey) bool { return identities[k.GetIdentity()] }) {
			visit(minion)
		}
	})
}

// scanAll visits every record of a table, keyPage of them in each transaction. visit must not wait for the network.
func (db *DB) scanAll(ctx context.Context, table string, visit func(v *View, key string, value []byte)) (err error) {
	for after, read := "", keyPage; read == keyPage && err == nil; {
		read = 0
		err = db.View(ctx, func(v *View) error {
			v.expect(keyPage)
			for key, value := range v.r.Scan(table, after) {
				visit(v, key, value)
				if after, read = key, read+1; read == keyPage {
					break
				}
			}
			return ctx.Err()
		})
	}
	return err
}

func fieldNumber(m proto.Message, name string) protowire.Number {
	return m.ProtoReflect().Descriptor().Fields().ByTextName(name).Number()
}

// nextField returns the first value of a field of bytes in an encoded message,
// or nil, and what follows it. sound is false if the encoding is broken.
func nextField(message []byte, wanted protowire.Number) (value, rest []byte, sound bool) {
	for len(message) > 0 {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			return nil, nil, false
		}
		if number == wanted && kind == protowire.BytesType {
			_, _, tag := protowire.ConsumeTag(message)
			value, _ = protowire.ConsumeBytes(message[tag:])
			return value, message[size:], true
		}
		message = message[size:]
	}
	return nil, nil, true
}
