package saltapi_test

import (
	"encoding/json"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const formType, yamlType = "application/x-www-form-urlencoded", "application/x-yaml"

// typedIDs are ids that YAML reads as something else, and misreadIDs the minions that they would then name.
var (
	typedIDs   = []string{"007", "1e3", "0x1f", "0b11", "1_000", "1.10", "1.", "+7", "-0", "true", "no", "null", "None", "~", "12:30", "2026-01-01"}
	misreadIDs = []string{"7", "1000", "31", "3", "1.1", "1.0", "0", "True", "False", "false", "750"}
)

// bodyWith is a body in which ID stands for an id.
type bodyWith struct{ contentType, text string }

func (a *api) sendID(line, token string, body bodyWith, id string) reply {
	a.t.Helper()
	if body.contentType == formType {
		id = url.QueryEscape(id)
	}
	return a.send(line, token, strings.ReplaceAll(body.text, "ID", id), "Content-Type", body.contentType)
}

func TestAnIDStaysTextInEveryBody(t *testing.T) {
	a := startAPI(t, rules)
	a.offer(append(misreadIDs, typedIDs...)...)
	alice := a.login("alice")
	const form, yaml, json = "client=wheel&fun=key.", "client: wheel\nfun: key.", `{"client": "wheel", "fun": "key.`
	for _, body := range []bodyWith{
		{formType, form + "name_match&arg=ID"},
		{formType, form + "name_match&arg='ID'"},
		{formType, form + "name_match&arg=[ID]"},
		{formType, form + "name_match&match=ID"},
		{formType, form + "name_match&arg=match=ID"},
		{formType, form + "name_match&kwarg={match: ID}"},
		// Without include_rejected, accept_dict changes nothing here, and says where the ids are.
		{formType, form + "accept_dict&arg={minions_rejected: [ID]}"},
		{yamlType, yaml + "name_match\nmatch: ID"},
		{yamlType, yaml + "name_match\narg: [ID]"},
		{yamlType, yaml + "name_match\narg: [match=ID]"},
		{yamlType, yaml + "name_match\nkwarg: {match: [ID]}"},
		{yamlType, yaml + "name_match\narg: [{__kwarg__: true, match: ID}]"},
		{yamlType, yaml + "accept_dict\nmatch: {minions_rejected: [ID]}"},
		{"application/json", json + `name_match", "arg": ["ID"]}`},
		{"application/json", json + `name_match", "arg": ["match=ID"]}`},
	} {
		for _, id := range typedIDs {
			assert.Contains(t, a.sendID("POST /", alice, body, id).body, `"return":{"minions_pre":["`+id+`"]}`, body.text)
		}
	}
}

func TestDeletingAnIDSparesTheMinionThatYAMLWouldMakeOfIt(t *testing.T) {
	a := startAPI(t, rules)
	a.offer("007", "7", "web1", "web1 ", "&a web1")
	alice := a.login("alice")
	for _, id := range []string{"007", "web1 ", "&a web1"} {
		a.sendID("POST /", alice, bodyWith{formType, "client=wheel&fun=key.delete&arg=ID"}, id)
	}
	assert.JSONEq(t, `{"minions_pre": ["7", "web1"]}`, a.keys(alice))
}

func TestARuleJudgesTheIDAsItWasWritten(t *testing.T) {
	a := startAPI(t, rules+"    carol: ['@key': [accept: {kwargs: {match: '007|1e3'}}, delete: {args: [7]}]]")
	a.offer("007", "7", "1e3")
	carol := a.login("carol")
	assert.Equal(t, http.StatusUnauthorized, a.sendID("POST /", carol, bodyWith{formType, "client=wheel&fun=key.delete&arg=ID"}, "007").status)
	a.wheel(carol, "fun: key.accept, match: 007")
	a.send("POST /", carol, `{"client": "wheel", "fun": "key.accept", "match": 1e3}`)
	assert.JSONEq(t, `{"minions": ["007", "1e3"], "minions_pre": ["7"]}`, a.keys(a.login("alice")))
}

func TestANewKeyIsForTheIDAsItWasWritten(t *testing.T) {
	a := startAPI(t, rules)
	alice := a.login("alice")
	a.sendID("POST /keys", "", bodyWith{yamlType, "{mid: ID, token: " + alice + "}"}, "007")
	a.sendID("POST /keys", "", bodyWith{yamlType, "{mid: ID, force: null, token: " + alice + "}"}, "no")
	a.wheel(alice, "fun: key.gen_accept, arg: [id_=0x1f], keysize: ~")
	assert.JSONEq(t, `{"minions": ["007", "0x1f", "no"]}`, a.keys(alice))
}

func TestAYAMLReplyQuotesEveryIDThatAReaderWouldType(t *testing.T) {
	a := startAPI(t, rules)
	ids := []string{"007", "0x" + strings.Repeat("f", 20), "1.10", "12:30", "no", "null", "~", "=", "<<", "2026-01-01t1:00:00"}
	a.offer(ids...)
	alice := a.login("alice")
	inList := a.send("GET /keys", alice, "", "Accept", yamlType).body
	asKeys := a.send("GET /keys/*", alice, "", "Accept", yamlType).body
	for _, id := range ids {
		assert.Contains(t, inList, "- "+strconv.Quote(id)+"\n")
		assert.Contains(t, asKeys, " "+strconv.Quote(id)+": ")
	}
}

func TestASecondKeyForOneIDNeedsForce(t *testing.T) {
	a := startAPI(t, rules)
	alice := a.login("alice")
	post := func(more string) reply {
		return a.send("POST /keys", "", "mid=web1&token="+alice+more, "Content-Type", formType)
	}
	accepted := func() string {
		value, _ := a.wheel(alice, "fun: key.print, match: web1")
		var keys struct{ Minions map[string]string }
		require.NoError(t, json.Unmarshal([]byte(value), &keys))
		require.Contains(t, keys.Minions["web1"], "PUBLIC KEY")
		return strings.TrimSpace(keys.Minions["web1"])
	}
	first, second := post(""), post("")
	assert.Equal(t, http.StatusConflict, second.status)
	assert.Contains(t, second.body, "force=true")
	assert.Empty(t, second.header.Get("Content-Disposition"))
	assert.Contains(t, first.body, accepted())
	forced := post("&force=true")
	assert.Contains(t, forced.body, accepted())
}
