//go:build interop && linux

package interop

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
)

const chart = "../../integrations/helm/fleetpki"

func TestChartHasTheAlertRules(t *testing.T) {
	assert.Equal(t, readFile(t, alertRules), readFile(t, chart+"/alerts.yml"), "copy packaging/prometheus/alerts.yml into the chart")
}

// helmWith runs lint or template with the least values that work, and then these.
func helmWith(t *testing.T, command, values string, flags ...string) result {
	t.Helper()
	dir := t.TempDir()
	least := writeFile(t, dir, "least.yaml", `{image: "registry.example.com:5000/fleetpki:v1", authority: {database: {url: "postgres://fleetpki@db.example.com:5432/fleetpki"}}}`)
	return run(t, "helm", append([]string{command, chart, "--values", least, "--values", writeFile(t, dir, "values.yaml", values)}, flags...)...)
}

func TestChartRenders(t *testing.T) {
	need(t, "helm")
	const values = `
authority: {settings: {request-rate: 1000000, puppet-admin: ["{{ no }}: #template"]}}
frontends:
  puppet: {tokenSecret: puppet, containers: [{name: compiler, image: compiler}]}
  salt: {tokenSecret: salt, replicas: 0, settings: {listen: "off"}}
monitoring: {serviceMonitor: true, rules: true}`
	helmWith(t, "lint", values, "--strict").ok(t)
	shown := func(template string) string {
		return helmWith(t, "template", values, "--show-only", "templates/"+template).ok(t)
	}

	assert.Contains(t, shown("authority.yaml"), `puppet-admin:\n- '{{ no }}: #template'\nrequest-rate: 1000000\n`)
	frontends := shown("frontends.yaml")
	assert.Contains(t, frontends, "replicas: 0\n")
	assert.Equal(t, 1, strings.Count(frontends, "port: 8140"), "a frontend that does not listen has no Service")

	type rules struct{ Groups []settings }
	var want rules
	var got struct{ Spec rules }
	_, object, _ := strings.Cut(shown("monitoring.yaml"), "kind: PrometheusRule\n")
	object, _, _ = strings.Cut(object, "\n---")
	require.NoError(t, yaml.Unmarshal([]byte(readFile(t, alertRules)), &want))
	require.NoError(t, yaml.Unmarshal([]byte(object), &got))
	assert.Equal(t, want, got.Spec)
}

func TestChartRefuses(t *testing.T) {
	need(t, "helm")
	for values, saying := range map[string]string{
		`image: ""`: "set image",
		`image: "registry.example.com:5000/fleetpki"`:                         "set image",
		`image: "fleetpki:latest"`:                                            "set image",
		`authority: {database: {url: ""}}`:                                    "set authority.database.url",
		`authority: {database: {url: "postgres://me:s3cret@db/fleetpki"}}`:    "take the password out",
		`authority: {database: {url: "postgres://db/ca?password=s3cret"}}`:    "take the password out",
		`authority: {settings: {store: "postgres://me:s3cret@db/fleetpki"}}`:  "remove authority.settings.store",
		`authority: {settings: {kms: "pkcs11:token=a?pin-value=s3cret"}}`:     "remove authority.settings.kms",
		`authority: {settings: {init: true}}`:                                 "remove authority.settings.init",
		`authority: {env: [{name: PGPASSWORD, value: s3cret}]}`:               "use valueFrom",
		`authority: {podSecurityContext: {runAsUser: 0}}`:                     "runAsUser",
		`authority: {replica: 3}`:                                             "replica",
		`frontends: {a: {}}`:                                                  "set frontends.a.tokenSecret",
		`frontends: {a: {tokenSecret: a, token: s3cret}}`:                     "token",
		`frontends: {a: {tokenSecret: a, settings: {listen: off}}}`:           "in quotes",
		`frontends: {authority: {tokenSecret: a}}`:                            "authority",
		`frontends: {` + strings.Repeat("a", 40) + `: {tokenSecret: a}}`:      "shorten the name",
		`{authority: {enabled: false}, frontends: {a: {tokenSecret: a}}}`:     "set frontends.a.settings.authority",
		`frontends: {a: {tokenSecret: a, initContainers: [{name: prepare}]}}`: "no containers",
	} {
		refused := helmWith(t, "template", values)
		refused.fails(t, saying)
		assert.NotContains(t, refused.stdout+refused.stderr, "s3cret")
	}
}
