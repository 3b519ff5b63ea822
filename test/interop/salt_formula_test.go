//go:build interop && linux

package interop

import (
	"encoding/json"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// renderFormula has Salt compile the formula's states for a pillar, and apply none.
func renderFormula(t *testing.T, pillar string) result {
	t.Helper()
	root, err := filepath.Abs(formulaDir)
	require.NoError(t, err)
	pillars := t.TempDir()
	writeFile(t, pillars, "top.sls", "base: {'*': [fleetpki]}\n")
	writeFile(t, pillars, "fleetpki.sls", "#!yaml\nfleetpki: "+pillar)
	minion := configureSalt(t, "minion", "salt1")
	return run(t, "salt-call", "-c", minion.dir, "--local", "--file-root", root, "--pillar-root", pillars, "--out=json", "state.show_low_sls", "fleetpki")
}

func TestSaltFormulaKeepsPillarValuesAsText(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	texts := []string{"no", "010", "1.10", "null", "2030-01-31", "12:30", "*.eu", "a: b #c", "{{ 7 * 7 }}", `'"\n`, "two\n\nlines", "é😀\u0085"}
	var list string
	for _, text := range texts {
		list += strconv.QuoteToASCII(text) + ", "
	}
	rendered := renderFormula(t, "{master: {token: hush, settings: {authority: ca, listen: off, salt_keys: ["+list+"]}}}").ok(t)
	assert.NotContains(t, rendered, "hush")

	var states struct {
		Local []struct {
			Dataset *struct {
				Listen string
				Keys   []string `json:"salt-keys"`
			}
		}
	}
	require.NoError(t, json.Unmarshal([]byte(rendered), &states), rendered)
	for _, state := range states.Local {
		if state.Dataset != nil {
			assert.Equal(t, "off", state.Dataset.Listen)
			assert.Equal(t, texts, state.Dataset.Keys)
			return
		}
	}
	t.Fatal("no state writes the settings")
}

func TestSaltFormulaRefusesAPillarThatItWouldMisread(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	for pillar, complaint := range map[string]string{
		"{}":                      "fleetpki names no role",
		"{master: {tokn: hush}}":  "fleetpki:master:tokn is unknown",
		"{master: {token: hush}}": "fleetpki:master:settings:authority is missing",
		"{master: {settings: {salt-keys: [1.10]}}}":                   "fleetpki:master:settings:salt-keys was not read as text",
		"{authority: {settings: {store: 'postgres://u:hush@db/ca'}}}": "fleetpki:authority:settings:store holds a password",
		"{authority: {files: {../passwd: hush}}}":                     "fleetpki:authority:files:../passwd needs another name",
	} {
		refused := renderFormula(t, pillar)
		refused.fails(t, complaint)
		assert.NotContains(t, refused.stdout+refused.stderr, "hush")
	}
}
