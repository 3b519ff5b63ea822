package saltkey

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	keylist "github.com/fleetpki/fleetpki/internal/salt/saltkey"
)

// UsageError is wrong usage, to be reported in Salt's way.
type UsageError struct{ error }

// Report returns what Salt would print.
func (e UsageError) Report() string {
	return usage + "salt-key: error: " + display.Text(e.Error()) + "\n"
}

type option struct {
	// spellings has spaces between. The first is the option's name.
	spellings string
	// value names the argument, if there is one.
	value string
	// meaning is empty for an option that the help leaves out.
	meaning string
	// refusal says why the option cannot work here.
	refusal string
}

const (
	noLogin     = "the caller is the admin of --dir; see `fleetpki login --help`"
	noSignature = "the authority signs masters' keys; join the master's frontend with a token made with --salt-master"
)

var options = []option{
	{"--list -l", "STATE", "list the keys that are acc, un (or pre), rej or den, or all", ""},
	{"--list-all -L", "", "list all keys, which is the default", ""},
	{"--accept -a", "GLOB", "accept pending keys", ""},
	{"--accept-all -A", "", "accept all pending keys", ""},
	{"--reject -r", "GLOB", "reject pending keys", ""},
	{"--reject-all -R", "", "reject all pending keys", ""},
	{"--delete -d", "GLOB", "delete keys in any state", ""},
	{"--delete-all -D", "", "delete all keys", ""},
	{"--print -p", "GLOB", "print public keys", ""},
	{"--print-all -P", "", "print all public keys", ""},
	{"--finger -f", "GLOB", "print fingerprints", ""},
	{"--finger-all -F", "", "print all fingerprints", ""},
	{"--include-accepted", "", "reject accepted keys too", ""},
	{"--include-rejected", "", "accept rejected keys too", ""},
	{"--include-all", "", "both of the above", ""},
	{"--include-denied", "", "accept or reject denied keys too", ""},
	{"--yes -y", "", "do not ask", ""},
	{"--hash --hash-type", "TYPE", "the hash of fingerprints (default sha256)", ""},
	{"--gen-keys", "NAME", "write a new key pair to NAME.pem and NAME.pub", ""},
	{"--gen-keys-dir", "DIR", "where to write it (default .)", ""},
	{"--keysize", "BITS", "its size (default 2048)", ""},
	{"--out --output", "FORMAT", "key (the default), json, yaml, nested, txt or quiet", ""},
	{"--out-indent --output-indent", "N", "indent JSON or YAML by N; negative for one line", ""},
	{"--out-file --output-file", "FILE", "write the keys to FILE", ""},
	{"--out-file-append --output-file-append", "", "add to that file", ""},
	{"--no-color --no-colour", "", "no colour on a terminal", ""},
	{"--force-color --force-colour", "", "colour everywhere", ""},
	{"--version --versions-report -V", "", "print the version", ""},
	{"--help -h", "", "print this help", ""},
	{spellings: "--dir", value: "DIR"},
	{spellings: "--json"},
	{spellings: "--rotate-aes-key", value: "BOOL"},
	{spellings: "--preserve-minions", value: "BOOL"},
	// These mean nothing without a master's files. Salt's -q has no effect on keys either.
	{spellings: "--quiet -q"},
	{spellings: "--hard-crash"},
	{spellings: "--config-dir -c --saltfile --user -u --log-level --log-file --log-file-level", value: "VALUE"},
	{spellings: "--state-output --state_output --state-verbose --state_verbose", value: "VALUE"},
	{spellings: "--eauth --auth --external-auth --username --password --make-token -T", refusal: noLogin},
	{spellings: "--gen-signature --priv --pub --signature-path --auto-create", refusal: noSignature},
}

func optionTable() string {
	table := display.Table{Indent: "  "}
	for _, option := range options {
		if option.meaning != "" {
			table.Row(strings.TrimSpace(strings.ReplaceAll(option.spellings, " ", ", ")+" "+option.value), option.meaning)
		}
	}
	return table.String()
}

// findOption takes any start of a long option that fits no other, as Python's optparse does.
func findOption(given string) (option, error) {
	var found []option
	var fitting []string
	for _, o := range options {
		spellings := strings.Fields(o.spellings)
		if slices.Contains(spellings, given) {
			return o, nil
		}
		if i := slices.IndexFunc(spellings, func(spelling string) bool { return strings.HasPrefix(spelling, given) }); i >= 0 {
			found, fitting = append(found, o), append(fitting, spellings[i])
		}
	}
	switch len(found) {
	case 0:
		return option{}, fmt.Errorf("no such option: %s", given)
	case 1:
		return found[0], nil
	default:
		return option{}, fmt.Errorf("ambiguous option: %s (%s?)", given, strings.Join(fitting, ", "))
	}
}

// call is a command line of salt-key that has been checked.
type call struct {
	// given has the last value of each option, by its name without hyphens.
	given map[string]string
	// action is the option that says what to do, less any "-all"; subject is its argument.
	action, subject string
	format          string
	indent, keySize int
	hash            keylist.Hash
	warnings        []string
}

func (s *call) has(option string) bool { return s.given[option] != "" }

func parse(args []string) (*call, error) {
	s := &call{given: map[string]string{}}
	stray := 0
	for len(args) > 0 {
		var err error
		switch arg := args[0]; {
		case arg == "--":
			stray, args = stray+len(args)-1, nil
		case arg == "-" || !strings.HasPrefix(arg, "-"):
			stray, args = stray+1, args[1:]
		default:
			if args, err = s.addOption(arg, args[1:]); err != nil {
				return nil, err
			}
		}
	}
	if stray > 0 {
		s.warnings = append(s.warnings, "ignoring "+ui.Plural(stray, "argument")+", as Salt does; quote a glob, and put commas between names")
	}
	if strings.EqualFold(s.given["rotate-aes-key"], "false") || strings.EqualFold(s.given["preserve-minions"], "true") {
		s.warnings = append(s.warnings, "a minion that loses its accepted key is always cut off, and its cache cleared")
	}
	return s, cmp.Or(s.chooseAction(), s.readSettings())
}

// addOption returns the arguments that are still to be read.
func (s *call) addOption(arg string, rest []string) ([]string, error) {
	long := strings.HasPrefix(arg, "--")
	spelling, value, attached := arg[:2], arg[2:], len(arg) > 2
	if long {
		spelling, value, attached = strings.Cut(arg, "=")
	}
	option, err := findOption(spelling)
	switch {
	case err != nil:
		return nil, err
	case option.refusal != "":
		return nil, fmt.Errorf("%s is not supported: %s", spelling, option.refusal)
	case option.value == "" && attached && (long || value[0] == '-'):
		return nil, fmt.Errorf("%s option does not take a value", spelling)
	case option.value == "":
		if attached {
			rest = append([]string{"-" + value}, rest...)
		}
		value = "true"
	case !attached && len(rest) > 0:
		value, rest = rest[0], rest[1:]
	}
	if value == "" {
		return nil, fmt.Errorf("%s option requires 1 argument", spelling)
	}
	s.given[strings.Fields(option.spellings)[0][2:]] = value
	return rest, nil
}

// chooseAction picks one of several actions in Salt's order, whatever theirs on the line.
func (s *call) chooseAction() error {
	if state := s.given["list"]; state != "" && keylist.DirsNamed(state) == nil {
		return fmt.Errorf("'%s' is not a valid argument to '--list'; use acc, un, rej, den or all", state)
	}
	s.action, s.subject = "list", "all"
	for _, action := range []string{"help", "version", "gen-keys", "list", "print", "accept", "reject", "delete", "finger"} {
		if s.has(action) || s.has(action+"-all") {
			every := "*"
			if action == "list" {
				every = "all"
			}
			s.action, s.subject = action, cmp.Or(s.given[action], every)
			break
		}
	}
	return nil
}

func (s *call) readSettings() (err error) {
	s.format = cmp.Or(s.given["out"], "key")
	if s.has("json") {
		s.format = "json"
	}
	s.format = cmp.Or(map[string]string{"text": "txt", "highstate": "key"}[s.format], s.format)
	if outputters[s.format] == nil {
		return fmt.Errorf("there is no outputter '%s'; use key, json, yaml, nested, txt or quiet", s.format)
	}
	if s.indent, err = s.number("out-indent", 4); err != nil {
		return err
	}
	if s.indent > maxIndent {
		return fmt.Errorf("--out-indent is %d at most", maxIndent)
	}
	if s.keySize, err = s.number("keysize", keylist.DefaultKeySize); err != nil {
		return err
	}
	s.hash = keylist.DefaultHash
	if s.has("hash") {
		s.hash, err = keylist.ParseHash(s.given["hash"])
	}
	return cmp.Or(err, keylist.CheckKeySize(s.keySize))
}

func (s *call) number(option string, fallback int) (int, error) {
	if !s.has(option) {
		return fallback, nil
	}
	n, err := strconv.Atoi(s.given[option])
	if err != nil {
		return 0, fmt.Errorf("option --%s: invalid integer value: '%s'", option, s.given[option])
	}
	return n, nil
}
