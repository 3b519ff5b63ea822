package saltconfig

import (
	"errors"
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"
)

const maxKeySize = 16384

// refusals returns every setting that a frontend cannot work with.
func (o options) refusals() error {
	const (
		admits  = "the master would admit minions that the authority never saw"
		central = "remove it and restart the master; let the authority autosign instead"
	)
	var found []error
	refuse := func(name string, wrong func(option) bool, reason, fix string) {
		if opt, ok := o[name]; ok && wrong(opt) {
			found = append(found, opt.finding(reason, fix))
		}
	}
	refuse("auto_accept", option.isTrue, admits, central)
	refuse("autosign_file", option.truthy, admits, central)
	refuse("autosign_grains_dir", option.truthy, admits, central)
	refuse("open_mode", option.isTrue, "the master would admit any key, revoked ones too", "remove it and restart the master")
	refuse("keys.cache_driver", func(opt option) bool { return opt.text("") != "localfs_key" },
		"this driver keeps no key files that a frontend could write", "set it to localfs_key and restart the master")
	refuse("keysize", func(opt option) bool { size, _ := opt.integer(); return size > maxKeySize },
		"no key of this size can be made", "set it to 4096")

	for _, name := range []string{"root_dir", "pki_dir", "cachedir", "sock_dir", "user", "append_domain", "master_sign_key_name", "master_pubkey_signature"} {
		refuse(name, func(opt option) bool {
			return opt.node.Kind != yaml.ScalarNode || opt.isOneOf(nullWords) || opt.isTrue() || opt.isOneOf(falseWords)
		}, "it is not a name or a path", "give it one, or remove it")
	}
	for _, name := range []string{"id", "user", "master_sign_key_name", "master_pubkey_signature"} {
		refuse(name, func(opt option) bool { return strings.HasPrefix(opt.text(""), "sdb://") },
			"only Salt can look up an sdb value", "write the value itself")
	}
	for _, name := range []string{"root_dir", "cluster_pki_dir"} {
		refuse(name, func(opt option) bool { return opt.truthy() && !filepath.IsAbs(opt.text("")) && opt.text("") != "/" },
			"a relative path depends on where the master is started", "make it absolute")
	}
	return errors.Join(found...)
}

func (o options) warnings() (found []error) {
	warn := func(name, reason, fix string) {
		if o[name].truthy() {
			found = append(found, o[name].finding(reason, fix))
		}
	}
	warn("key_cache", "jobs miss a new minion until the cache is rebuilt, and some releases then never cut off a revoked one", "remove it")
	warn("autoreject_file", "the master turns minions away before the authority sees their keys", "move the list to the authority")
	warn("cluster_id", "the masters of a cluster share their key directories", "let only one frontend write there")
	if o["cache"].text("") != "localfs" {
		warn("cache", "a frontend clears only the localfs cache, so a new key inherits the grains and pillar cached under its id",
			"run `salt-run cache.clear_all ID` after a revocation")
	}
	return found
}
