package proxy

import (
	"crypto"
	"errors"
	"fmt"

	"github.com/fleetpki/fleetpki/internal/saltconfig"
	"github.com/fleetpki/fleetpki/proxy/internal/saltmirror"
	"github.com/fleetpki/fleetpki/proxy/internal/saltsign"
)

// saltMaster is the Salt master beside a frontend.
type saltMaster struct {
	mirrored *saltmirror.Master
	files    *saltsign.Files
	// sendsSignature is nil if its configuration was not read.
	sendsSignature *bool
}

// findSaltMaster returns nil if there is none.
func findSaltMaster(config Config) (*saltMaster, error) {
	settings, err := saltSettings(config)
	if settings == nil {
		return nil, err
	}
	if hash := config.SaltSigningHash; hash != crypto.SHA1 && hash != crypto.SHA224 {
		return nil, fmt.Errorf("minions verify SHA-1 and SHA-224, not %v", hash)
	}
	for _, warning := range settings.Warnings {
		config.Logger.Warn("a setting of the Salt master is doubtful", "setting", warning)
	}
	master := &saltMaster{}
	if config.SaltConfig != "" {
		master.sendsSignature = &settings.SendsSignature
		if err := saltmirror.MakeDirs(settings); err != nil {
			return nil, fmt.Errorf("%s: %w", config.SaltConfig, err)
		}
	}
	if master.mirrored, err = saltmirror.FindMaster(settings); err != nil {
		return nil, err
	}
	master.files = &saltsign.Files{
		Pair: settings.Pair, SigningPair: settings.SigningPair, Signature: settings.Signature,
		KeySize: settings.KeySize, Owner: master.mirrored.Owner(),
	}
	return master, nil
}

func saltSettings(config Config) (*saltconfig.Master, error) {
	switch details := config.SaltCacheDir != "" || config.SaltMasterID != ""; {
	case config.SaltConfig != "" && (config.SaltPKIDir != "" || config.SaltCacheDir != ""):
		return nil, errors.New("--salt-config names the master's directories; leave out --salt-pki-dir and --salt-cache-dir")
	case config.SaltConfig != "":
		settings, err := saltconfig.ReadMaster(config.SaltConfig)
		if err == nil && config.SaltMasterID != "" {
			settings.ID = config.SaltMasterID
		}
		return settings, err
	case config.SaltPKIDir != "":
		settings := saltconfig.DefaultMaster(config.SaltPKIDir, config.SaltCacheDir)
		settings.ID = config.SaltMasterID
		return settings, nil
	case details:
		return nil, errors.New("a Salt master's cache directory or id is of no use without its keys; pass --salt-pki-dir too")
	default:
		return nil, nil
	}
}
