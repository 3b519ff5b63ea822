package cmdline

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/base/display"
)

// run returns what the command saw of its flags and arguments.
func run(t *testing.T, args ...string) (string, error) {
	t.Helper()
	sign := &cli.Command{
		Name: "sign", ArgsUsage: "NAME...",
		Flags: []cli.Flag{&cli.StringFlag{Name: "dir"}, &cli.BoolFlag{Name: "dry-run"}, ChoiceFlag("kind", "", "", "puppet", "salt")},
		Action: func(c *cli.Context) error {
			_, err := fmt.Fprintf(c.App.Writer, "%s|%t|%s|%s", c.String("dir"), c.Bool("dry-run"), Value[string](c, "kind"), c.Args().Slice())
			return err
		},
	}
	serve := Configurable(&cli.Command{
		Name:  "serve",
		Flags: []cli.Flag{&cli.StringSliceFlag{Name: "name"}, &cli.BoolFlag{Name: "init"}, Flag("cert-ttl", "1h", "", display.ParseDuration)},
		Action: func(c *cli.Context) error {
			_, err := fmt.Fprintf(c.App.Writer, "%s|%t|%s", List(c, "name"), c.Bool("init"), Value[time.Duration](c, "cert-ttl"))
			return err
		},
	})
	var out strings.Builder
	err := Run(t.Context(), &cli.Command{Name: "prog", Subcommands: []*cli.Command{sign, serve}}, args, &out, io.Discard)
	return out.String(), err
}

func requireUsage(t *testing.T, err error, want string) {
	t.Helper()
	var usage *UsageError
	require.ErrorAs(t, err, &usage)
	require.ErrorContains(t, err, want)
}

func TestFlagsStandAnywhere(t *testing.T) {
	for args, want := range map[string]string{
		"sign web1 --dry-run":              "|true||[web1]",
		"--dir sign --dry-run sign a b":    "sign|true||[a b]",
		"sign a -dir=d b --kind SALT":      "d|false|salt|[a b]",
		"sign h":                           "|false||[h]",
		"sign help":                        "|false||[help]",
		"sign --dir - -- --dry-run -h --":  "-|false||[--dry-run -h --]",
		"sign --kind salt --kind=salt web": "|false|salt|[web]",
	} {
		t.Run(args, func(t *testing.T) {
			got, err := run(t, strings.Fields(args)...)
			require.NoError(t, err)
			assert.Equal(t, want, got)
		})
	}
}

func TestWrongUsageRunsNothing(t *testing.T) {
	for args, want := range map[string]string{
		"":                               "name a command",
		"sing":                           `unknown command "sing"; did you mean sign?`,
		"sign a --dryrun":                "unknown flag --dryrun; did you mean --dry-run?",
		"sign -x":                        `unknown flag -x; put "--" before`,
		"--init sign a":                  "unknown flag --init",
		"sign a --dir":                   "--dir needs a value",
		"sign a --dir=":                  "--dir needs a value",
		"sign a --dir --dry-run":         "--dir needs a value",
		"sign a --dry-run=perhaps":       `"perhaps" for --dry-run`,
		"sign a --kind chef":             `invalid value "chef" for --kind: use one of puppet, salt`,
		"sign --kind salt --kind puppet": "it takes one value",
		"serve now":                      "takes flags only",
	} {
		t.Run(args, func(t *testing.T) {
			got, err := run(t, strings.Fields(args)...)
			requireUsage(t, err, want)
			assert.Empty(t, got)
		})
	}
}

func configFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "c.yaml")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestConfigFile(t *testing.T) {
	tests := []struct{ name, text, want string }{
		{"clean", "name: [a, b]\ninit: true\ncert-ttl: 1d\n", "[a b]|true|24h0m0s"},
		{"saved on Windows", "\ufeffName:\r\n  - a\r\n\r\n  - b\r\nINIT: Yes\r\ncert_ttl: 1d", "[a b]|true|24h0m0s"},
		{"commas", "name: a, b", "[a b]|false|1h0m0s"},
		{"empty", "", "[]|false|1h0m0s"},
		{"all commented out", "---\n# init: true\n", "[]|false|1h0m0s"},
		{"keys without values", "name:\ncert-ttl: ~\n", "[]|false|1h0m0s"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			got, err := run(t, "serve", "--config", configFile(t, tt.text))
			require.NoError(t, err)
			assert.Equal(t, tt.want, got)
		})
	}
}

func TestBadConfigFile(t *testing.T) {
	for text, want := range map[string]string{
		"\ncertttl: 1d":              `c.yaml:2: unknown key "certttl"; did you mean cert-ttl?`,
		"colour: red":                "the keys are name, init, cert-ttl",
		"cert-ttl: 1d\ncert_ttl: 2d": "is also set at",
		"init: on\n---\ninit: off":   "is also set at",
		"cert-ttl: [1d, 2d]":         "takes one value",
		"cert-ttl: 5":                "a number and a unit",
		"init: perhaps":              "use true or false",
		"name: {a: b}":               "not nested",
		"name: &loop [*loop]":        "not nested",
		"init=true":                  "holds no settings",
		"name: [::1]:8140":           "quote a value",
	} {
		t.Run(text, func(t *testing.T) {
			_, err := run(t, "serve", "--config", configFile(t, text))
			requireUsage(t, err, want)
		})
	}
}

func TestFlagBeatsVariableBeatsFile(t *testing.T) {
	t.Setenv("FLEETPKI_CONFIG", configFile(t, "name: file\ninit: true\ncert-ttl: 2h"))
	t.Setenv("FLEETPKI_NAME", "variable")
	t.Setenv("FLEETPKI_CERT_TTL", "3h")
	t.Setenv("FLEETPKI_INIT", "")
	got, err := run(t, "serve", "--name", "flag")
	require.NoError(t, err)
	assert.Equal(t, "[flag]|true|3h0m0s", got)
}

func TestRereadSeesAChangeOnlyInTheFile(t *testing.T) {
	path := configFile(t, "store: file\nkms: file\nautosign: old")
	t.Setenv("FLEETPKI_CONFIG", path)
	t.Setenv("FLEETPKI_STORE", "variable")
	serve := func(action cli.ActionFunc) *cli.Command {
		flags := []cli.Flag{&cli.StringFlag{Name: "store"}, &cli.StringFlag{Name: "kms"}, &cli.StringFlag{Name: "autosign"}}
		return Configurable(&cli.Command{Name: "serve", Flags: flags, Action: action})
	}
	args := []string{"serve", "--kms", "flag"}
	var fresh *cli.Context
	root := &cli.Command{Name: "prog", Subcommands: []*cli.Command{serve(func(started *cli.Context) (err error) {
		args[2] = "****"
		require.NoError(t, errors.Join(os.Unsetenv("FLEETPKI_STORE"), os.Unsetenv("FLEETPKI_CONFIG")))
		require.NoError(t, os.WriteFile(path, []byte("store: file\nkms: file\nautosign: new"), 0o600))
		fresh, err = Reread(started, serve(nil))
		return err
	})}}

	require.NoError(t, Run(t.Context(), root, args, io.Discard, io.Discard))

	assert.Equal(t, []string{"variable", "flag", "new"}, []string{fresh.String("store"), fresh.String("kms"), fresh.String("autosign")})
}
