package proxy

import (
	"cmp"
	"context"
	"crypto"
	"errors"
	"fmt"

	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/proxy/internal/saltmirror"
	"github.com/fleetpki/fleetpki/proxy/internal/saltsign"
)

// saltMaster is the Salt master beside a frontend.
type saltMaster struct {
	settings *saltconfig.Master
	mirrored *saltmirror.Master
	files    *saltsign.Files
}

// findSaltMaster returns nil if there is none.
func findSaltMaster(ctx context.Context, config Config) (*saltMaster, error) {
	settings, err := saltSettings(config)
	if settings == nil {
		return nil, err
	}
	if hash := config.SaltSigningHash; hash != crypto.SHA1 && hash != crypto.SHA224 {
		return nil, fmt.Errorf("minions verify SHA-1 and SHA-224, not %v", hash)
	}
	if settings.Refusals != nil {
		return nil, settings.Refusals
	}
	if settings.ID == "" {
		if settings.ID, err = settings.DeriveID(ctx); err != nil {
			return nil, err
		}
	}
	if config.SaltConfig != "" {
		if err := saltmirror.MakeDirs(settings); err != nil {
			return nil, fmt.Errorf("%s: %w", config.SaltConfig, err)
		}
	}
	master := &saltMaster{settings: settings}
	if master.mirrored, err = saltmirror.FindMaster(settings); err != nil {
		return nil, err
	}
	master.files = &saltsign.Files{
		Pair: settings.Pair, SigningPair: settings.SigningPair, Signatures: settings.Signatures(),
		KeySize: settings.KeySize, Owner: master.mirrored.Owner(),
	}
	return master, nil
}

// saltSettings reads the master's configuration, and puts what the frontend was told in its place.
func saltSettings(config Config) (settings *saltconfig.Master, err error) {
	switch details := config.SaltCacheDir + config.SaltMasterID + config.SaltSockDir; {
	case config.SaltConfig != "" && (config.SaltPKIDir != "" || config.SaltCacheDir != ""):
		err = errors.New("--salt-config names the master's directories; leave out --salt-pki-dir and --salt-cache-dir")
	case config.SaltConfig != "":
		settings, err = saltconfig.ReadMaster(config.SaltConfig)
	case config.SaltPKIDir != "":
		settings, err = saltconfig.MasterAt(config.SaltPKIDir, config.SaltCacheDir)
	case details != "":
		err = errors.New("a Salt master's cache directory, socket directory or id is of no use without its keys; pass --salt-pki-dir too")
	}
	if settings == nil {
		return nil, err
	}
	settings.ID = cmp.Or(config.SaltMasterID, settings.ID)
	if config.SaltSockDir != "" {
		settings.Bus = saltconfig.BusIn(config.SaltSockDir)
	}
	return settings, nil
}
