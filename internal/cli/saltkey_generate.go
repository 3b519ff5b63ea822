package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/salt/saltkey"
	"github.com/fleetpki/fleetpki/keystore"
)

// generate keeps a pair that exists, as Salt does, and prints its fingerprint.
func (s *saltKeyCall) generate(c *cli.Context) error {
	base := filepath.Join(s.given["gen-keys-dir"], s.subject)
	_, err := os.Lstat(base + ".pem")
	if errors.Is(err, fs.ErrNotExist) {
		err = writeSaltPair(base, s.keySize)
	} else if err == nil {
		notef(c, "%s.pem exists, and is kept", base)
	}
	if err != nil {
		return err
	}
	public, err := textfile.Read(base+".pub", keystore.MaxKeySize)
	if err != nil {
		return fmt.Errorf("%w; restore the public key, or move %s.pem away to get a new pair", err, base)
	}
	if s.format == "key" {
		s.format = "nested"
	}
	return s.show(c, saltValue{shape: saltMap, items: []saltValue{{name: "return", text: s.hash.Fingerprint(string(public))}}})
}

func writeSaltPair(base string, bits int) error {
	pair, err := saltkey.Generate(bits)
	if err != nil {
		return err
	}
	if err := durable.MkdirAll(filepath.Dir(base), 0o755, nil); err != nil {
		return err
	}
	// The private key comes last, because it marks the pair as complete.
	if err := durable.WriteFile(base+".pub", []byte(pair.Public), 0o644); err != nil {
		return err
	}
	return durable.WriteFile(base+".pem", []byte(pair.Private), 0o400)
}
