package proxy

import (
	"crypto"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/fleetpki/fleetpki/internal/durable"
	"github.com/fleetpki/fleetpki/proxy/internal/saltmirror"
	"github.com/fleetpki/fleetpki/proxy/internal/saltsign"
)

// saltMaster is the Salt master beside a frontend.
type saltMaster struct {
	mirrored *saltmirror.Master
	files    *saltsign.Files
}

// findSaltMaster returns nil if there is none.
func findSaltMaster(config Config) (*saltMaster, error) {
	if config.SaltPKIDir == "" {
		if config.SaltCacheDir != "" || config.SaltMasterID != "" {
			return nil, errors.New("a Salt master's cache directory or id is of no use without its keys; pass --salt-pki-dir too")
		}
		return nil, nil
	}
	if hash := config.SaltSigningHash; hash != crypto.SHA1 && hash != crypto.SHA224 {
		return nil, fmt.Errorf("minions verify SHA-1 and SHA-224, not %v", hash)
	}
	mirrored, err := saltmirror.FindMaster(config.SaltPKIDir, config.SaltCacheDir, config.SaltMasterID)
	if err != nil {
		return nil, err
	}
	in := func(name string) string { return filepath.Join(config.SaltPKIDir, name) }
	files := &saltsign.Files{Pair: in("master"), SigningPair: in("master_sign"), Signature: in("master_pubkey_signature"), KeySize: 2048}
	if os.Geteuid() == 0 {
		files.Owner, err = durable.OwnerOf(config.SaltPKIDir)
	}
	return &saltMaster{mirrored, files}, err
}
