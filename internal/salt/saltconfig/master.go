package saltconfig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// DefaultSockDir is the sock_dir of a master that sets none.
const DefaultSockDir = "/var/run/salt/master"

// builtInPKIDirs are the default pki_dir of Salt's own packages, and of Debian's
// and Ubuntu's. It is fixed when Salt is built, so no configuration says which applies.
var builtInPKIDirs = []string{"/etc/salt/pki/master", "/var/lib/salt/pki/master"}

// Master is what a frontend needs of a master's configuration. Its paths are absolute.
type Master struct {
	// File is the main configuration file, or empty if none was found.
	File string
	// Modified is when that, or anything that it includes, was last changed.
	Modified time.Time
	// PKIDir holds the minions' keys. In a cluster, it is cluster_pki_dir.
	PKIDir, CacheDir string
	Bus              Bus
	// Requests is the address of ret_port. It is empty unless that is known, and speaks ZeroMQ.
	Requests string
	// Pair is the key that minions are shown, and SigningPair is master_sign,
	// each without .pem or .pub.
	Pair, SigningPair string
	// Signs is master_sign_pubkey. SendsSignature means that the master hands minions
	// the content of a signature file, and so needs no signing key of its own.
	Signs, SendsSignature bool
	// SigningSince is when a file that sets those was last changed.
	SigningSince time.Time
	// KeySize is that of a new Pair, or zero if it has to be encrypted.
	KeySize int
	// ID is empty if Salt derives it from the host's name: see [Master.DeriveID].
	// User is empty if the master stays whoever starts it.
	ID, User string
	// StatedID is the id that the option id gives, if that is set.
	StatedID     string
	LoopInterval time.Duration
	// Warnings tell of settings that work, but perhaps not as meant.
	Warnings []error
	// Refusals tell of settings with which the authority could not decide who is
	// admitted. With IgnoresKeys, removing a key file does not even shut a minion out.
	Refusals    error
	IgnoresKeys bool

	opts   options
	ownDir string // pki_dir, also in a cluster
}

// Bus is where a master publishes its events, as net.Dial takes it.
type Bus struct{ Network, Address string }

// BusIn is the bus of a master with this sock_dir.
func BusIn(sockDir string) Bus { return Bus{"unix", filepath.Join(sockDir, "master_event_pub.ipc")} }

// ReadMaster reads a master's main file and all that it includes.
func ReadMaster(path string) (*Master, error) {
	opts, from, err := loadMaster(path)
	if err != nil {
		return nil, err
	}
	pkiDir, err := opts.pkiDir()
	if err != nil {
		return nil, err
	}
	return opts.master(from, pkiDir, opts.rooted("cachedir", "/var/cache/salt/master")), nil
}

// MasterAt describes the master with these directories. A configuration that leads to the same
// pki_dir is that master's, and is used for the rest. Without one, File is empty, and the master
// is taken to set nothing else.
func MasterAt(pkiDir, cacheDir string) (*Master, error) {
	pkiDir, err := filepath.Abs(pkiDir)
	if err != nil {
		return nil, err
	}
	for _, path := range configCandidates(pkiDir) {
		opts, from, err := loadMaster(path)
		if err != nil {
			continue
		}
		configured, _ := opts.pkiDir() // Where that would be a guess, the operator's word decides.
		switch unset := !opts["pki_dir"].truthy() && slices.Contains(opts.underRoot(builtInPKIDirs), pkiDir); {
		case configured == pkiDir, durable.Same(configured, pkiDir), unset && (inUse(pkiDir) || configured == ""):
			return opts.master(from, pkiDir, cacheDir), nil
		case unset && inUse(configured):
			return nil, errkind.WithFix("name that directory instead", "%s holds no keys, and the Salt master has its own in %s", pkiDir, configured)
		}
	}
	return options{}.master(source{}, pkiDir, cacheDir), nil
}

// configCandidates are where Salt's own programs look, and the directories above a pki_dir,
// such as its root_dir. One that anyone can write to is left out, since we may be root.
func configCandidates(pkiDir string) (paths []string) {
	if dir := os.Getenv("SALT_CONFIG_DIR"); dir != "" {
		paths = append(paths, filepath.Join(dir, "master"))
	}
	for dir := pkiDir; dir != filepath.Dir(dir); {
		dir = filepath.Dir(dir)
		if info, err := os.Stat(dir); err == nil && info.Mode().Perm()&0o002 == 0 {
			paths = append(paths, filepath.Join(dir, "etc/salt/master"), filepath.Join(dir, "master"), filepath.Join(dir, "conf/master"))
		}
	}
	return paths
}

// source is where a configuration was read from.
type source struct {
	file     string
	modified time.Time
}

func loadMaster(path string) (opts options, from source, err error) {
	if from.file, err = filepath.Abs(path); err != nil {
		return nil, from, err
	}
	opts, err = load(from.file, masterInclude, func(path string) {
		// The master itself keeps its schedule in master.d.
		if info, err := os.Stat(path); err == nil && info.Name() != "_schedule.conf" && info.ModTime().After(from.modified) {
			from.modified = info.ModTime()
		}
	})
	return opts, from, err
}

// pkiDir goes by the disk where the configuration names none: a frontend that
// took the wrong folder would remove revoked keys from where no master looks.
func (o options) pkiDir() (string, error) {
	if _, set := o["pki_dir"]; set {
		return o.rooted("pki_dir", ""), nil
	}
	both := o.underRoot(builtInPKIDirs)
	if durable.Same(both[0], both[1]) {
		return both[0], nil
	}
	for _, evidence := range []func(string) bool{inUse, visible, func(dir string) bool { return visible(filepath.Dir(dir)) }} {
		switch found := slices.DeleteFunc(slices.Clone(both), func(dir string) bool { return !evidence(dir) }); len(found) {
		case 1:
			return found[0], nil
		case 2:
			return "", errkind.WithFix("set pki_dir in its config to the one that `salt-run config.get pki_dir` prints",
				"the Salt master's config sets no pki_dir, and it may be %s or %s", both[0], both[1])
		}
	}
	return both[0], nil // No master has run here. If one then takes the other folder, both are in use.
}

func (o options) underRoot(paths []string) (rooted []string) {
	for _, path := range paths {
		rooted = append(rooted, o.rooted("", path))
	}
	return rooted
}

// visible is false when in doubt, unlike durable.Exists: a directory that is closed to
// this user is no evidence that the master keeps its keys there.
func visible(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// inUse reports whether a pki_dir holds a master's key, or an accepted one.
func inUse(dir string) bool {
	if visible(filepath.Join(dir, "master.pem")) || visible(filepath.Join(dir, "master.pub")) {
		return true
	}
	accepted, err := os.OpenFile(filepath.Join(dir, "minions"), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer accepted.Close()
	names, _ := accepted.Readdirnames(1)
	return len(names) > 0
}

func (o options) master(from source, pkiDir, cacheDir string) *Master {
	m := &Master{
		File: from.file, Modified: from.modified, PKIDir: pkiDir, CacheDir: cacheDir, Bus: o.bus(),
		Pair:           filepath.Join(pkiDir, "master"),
		SigningPair:    within(pkiDir, o["master_sign_key_name"].text("master_sign")),
		Signs:          o["master_sign_pubkey"].truthy(),
		SendsSignature: o["master_sign_pubkey"].truthy() && o["master_use_pubkey_signature"].truthy(),
		ID:             o.masterID(),
		User:           o["user"].text(""),
		LoopInterval:   time.Minute,
		Warnings:       o.warnings(),
		Refusals:       o.refusals(),
		IgnoresKeys:    o["open_mode"].isTrue() || o["keys.cache_driver"].text("localfs_key") != "localfs_key",
		opts:           o, ownDir: pkiDir,
	}
	if o["id"].truthy() {
		m.StatedID = m.ID
	}
	if from.file != "" && o["transport"].text("zeromq") == "zeromq" {
		port, _ := o["ret_port"].integer()
		// Dialled, an address that stands for every interface leads to this machine.
		m.Requests = net.JoinHostPort(strings.Trim(o["interface"].text("0.0.0.0"), "[]"), strconv.Itoa(cmp.Or(port, 4506)))
	}
	for _, name := range []string{"master_sign_pubkey", "master_use_pubkey_signature"} {
		if info, err := os.Stat(o[name].file); err == nil && info.ModTime().After(m.SigningSince) {
			m.SigningSince = info.ModTime()
		}
	}
	if seconds, ok := o["loop_interval"].integer(); ok && seconds > 0 {
		m.LoopInterval = time.Duration(seconds) * time.Second
	}
	if !o["key_pass"].truthy() {
		size, _ := o["keysize"].integer()
		m.KeySize = max(size, 2048)
	}
	if o["cluster_id"].truthy() {
		if shared := o["cluster_pki_dir"]; shared.truthy() {
			m.PKIDir = filepath.Clean(shared.text(""))
		}
		m.Pair = filepath.Join(m.PKIDir, "cluster")
		if o["cluster_key_pass"].truthy() {
			m.KeySize = 0
		}
	}
	return m
}

func (o options) bus() Bus {
	if o["ipc_mode"].text("") == "tcp" {
		port, _ := o["tcp_master_pub_port"].integer()
		return Bus{"tcp", net.JoinHostPort("127.0.0.1", strconv.Itoa(cmp.Or(port, 4512)))}
	}
	// Salt moves a long sock_dir, since the path of a socket is limited.
	if cacheDir := o["cachedir"].text("/var/cache/salt/master"); len(o["sock_dir"].text(DefaultSockDir)) > len(cacheDir)+10 {
		return BusIn(o.rooted("", filepath.Join(cacheDir, ".salt-unix")))
	}
	return BusIn(o.rooted("sock_dir", DefaultSockDir))
}

// Signatures are the files in which the master may look for the signature of its key.
// Unless it is told one, that depends on its release: from 3008 the name holds its id.
func (m *Master) Signatures() []string {
	if name := m.opts["master_pubkey_signature"]; name.truthy() {
		return []string{within(m.ownDir, name.text(""))}
	}
	paths := []string{filepath.Join(m.ownDir, "master_pubkey_signature")}
	if name := m.ID + "_pubkey_signature"; m.ID != "" && m.ID != "master" && filepath.Base(name) == name {
		paths = append(paths, filepath.Join(m.ownDir, name))
	}
	return paths
}

// rooted puts a path under root_dir, even an absolute one, unless it is there already.
func (o options) rooted(name, fallback string) string {
	root, path := filepath.Clean(o["root_dir"].text("/")), o[name].text(fallback)
	if strings.HasPrefix(path, root+string(filepath.Separator)) {
		return filepath.Clean(path)
	}
	return filepath.Join(root, path)
}

// within is Python's os.path.join.
func within(dir, name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(dir, name)
}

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

const (
	maxIDFile = 4 << 10
	// lookupTimeout keeps a start from waiting long for DNS.
	lookupTimeout = 5 * time.Second
	masterSuffix  = "_master"
)

// loopbackName matches the names that Salt never takes for an id.
var loopbackName = regexp.MustCompile(`^(localhost|ip6-|127[.]\d|0\.0\.0\.0|::1|ipv6-|fe00::|fe02::|1.0.0.*.ip6.arpa)`)

// cachedID returns the id that a minion once derived and kept in minion_id, if Salt would use it.
func (o options) cachedID(configDir string) string {
	if caching, set := o["minion_id_caching"]; set && !caching.truthy() {
		return ""
	}
	text, err := textfile.Read(filepath.Join(configDir, "minion_id"), maxIDFile)
	id, _, _ := strings.Cut(string(text), "\n")
	if id = strings.TrimSpace(id); err != nil || id == "localhost" {
		return ""
	}
	return id
}

// masterID is empty if no file says it. A master reads the minion_id of a minion
// on its machine too, from Salt's built-in folder and not from that of its own config.
func (o options) masterID() string {
	if o["id"].truthy() {
		return o.appendDomain(o["id"].text(""))
	}
	if id := o.cachedID(o.rooted("", "/etc/salt")); id != "" {
		return o.appendDomain(id) + masterSuffix
	}
	return ""
}

func (o options) appendDomain(id string) string {
	if domain := o["append_domain"].text(""); !strings.HasSuffix(id, domain) && !strings.HasSuffix(id, ".") {
		return id + "." + domain
	}
	return id
}

// DeriveID returns the id of a master that no file gives one, from the name of this machine.
func (m *Master) DeriveID(ctx context.Context) (string, error) {
	if function := m.opts["id_function"]; function.truthy() {
		return "", function.finding("only Salt can run it, so the master's id is not known", "pass what `salt-run config.get id` prints to --salt-master-id")
	}
	host, err := os.Hostname()
	if err != nil {
		return "", fmt.Errorf("cannot tell the Salt master's id: %w; pass --salt-master-id", err)
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	return m.opts.idOfHost(host, reverseNames(ctx, host))
}

// reverseNames is Python's gethostbyaddr of a name: the names of its first address.
func reverseNames(ctx context.Context, host string) []string {
	addresses, err := net.DefaultResolver.LookupHost(ctx, host)
	if err != nil {
		return nil
	}
	names, _ := net.DefaultResolver.LookupAddr(ctx, addresses[0]) // Without any, the plain name has to do.
	return names
}

func (o options) idOfHost(host string, reverse []string) (string, error) {
	for i, name := range reverse {
		reverse[i] = strings.TrimSuffix(name, ".")
	}
	// Python's getfqdn takes the first name with a dot, or else the first.
	id := host
	if len(reverse) > 0 {
		id = reverse[max(slices.IndexFunc(reverse, func(name string) bool { return strings.Contains(name, ".") }), 0)]
	}
	if loopbackName.MatchString(id) {
		id = host
	}
	if loopbackName.MatchString(id) {
		return "", fmt.Errorf("this machine is called %q, so the Salt master's id is not known; pass what `salt-run config.get id` prints to --salt-master-id", host)
	}
	if o["minion_id_lowercase"].truthy() {
		id = strings.ToLower(id)
	}
	if domain := o["minion_id_remove_domain"]; domain.isTrue() {
		id, _, _ = strings.Cut(id, ".")
	} else if suffix := "." + domain.text(""); domain.truthy() && len(id) >= len(suffix) && strings.EqualFold(id[len(id)-len(suffix):], suffix) {
		id = id[:len(id)-len(suffix)]
	}
	if address, err := netip.ParseAddr(id); err != nil || !address.Is4() {
		id = o.appendDomain(id)
	}
	return id + masterSuffix, nil
}
