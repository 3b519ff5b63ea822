package saltconfig_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
)

func TestADropInHidesNothingAndIsNotHidden(t *testing.T) {
	t.Parallel()
	const plain = `{engines: [{ours: {}}], module_dirs: [/ours]}`
	type files = map[string]string
	for name, c := range map[string]struct {
		files       files
		want, fails string
	}{
		"without a main file": {want: plain},
		"beside lists":        {files: files{"master.d/a.conf": "engines: [a]", "master.d/z.conf": "module_dirs: [/z]"}, want: plain},
		"over lists": {
			files: files{"master": "x: &x {token: t}\nengines: [a, {b: *x}]\nmodule_dirs: [/a]"},
			want:  `{engines: [a, {b: {token: t}}, {ours: {}}], module_dirs: [/a, /ours]}`,
		},
		"over a list that is hidden already": {files: files{"master": "engines: [a]", "master.d/z.conf": "engines: [z]"}, want: plain},
		"over a mapping":                     {files: files{"master": "engines: {a: {}}"}, want: `{engines: {a: {}, ours: {}}, module_dirs: [/ours]}`},
		"beside a mapping":                   {files: files{"master.d/a.conf": "engines: {a: {}}"}, want: `{engines: {ours: {}}, module_dirs: [/ours]}`},
		"beside the same engine":             {files: files{"master.d/a.conf": "engines: [ours]"}, want: `{module_dirs: [/ours]}`},
		"included twice":                     {files: files{"master": "include: master.d/*", "master.d/a.conf": "engines: [a]"}, want: plain},
		"in another folder":                  {files: files{"master": "default_include: conf.d/*"}, want: plain},
		"under an include that has it":       {files: files{"master": "include: more", "more": "engines: [a, ours]"}, want: plain},
		"under an include":                   {files: files{"master": "include: more", "more": "engines: [a]"}, fails: `more:1: engines: it hides the one in`},
		"under an empty option":              {files: files{"master.d/z.conf": "module_dirs:"}, fails: `add "/ours" to it`},
		"with no place":                      {files: files{"master": "default_include: one.conf"}, fails: "default_include"},
		"over an anchor that holds itself":   {files: files{"master": "engines: &e [*e]"}, fails: "engines"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			require.NoError(t, os.Mkdir(filepath.Join(dir, "master.d"), 0o700))
			for path, text := range c.files {
				require.NoError(t, os.WriteFile(filepath.Join(dir, path), []byte(text), 0o600))
			}
			var text []byte
			dropIn, err := saltconfig.NewDropIn(filepath.Join(dir, "master"), "ours.conf")
			if err == nil {
				text, err = dropIn.Text("ours", "/ours")
			}
			if c.fails != "" {
				require.ErrorContains(t, err, c.fails)
				return
			}
			require.NoError(t, err)
			assert.YAMLEq(t, c.want, string(text))
		})
	}
}
