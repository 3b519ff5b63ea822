package lowstate

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const jsonType, yamlType = "application/json; charset=utf-8", "application/x-yaml"

func readOne(contentType, body string) (Call, error) {
	account := NewPool(1<<30, 1<<30).Open("")
	all, err := Read(contentType, []byte(body), account)
	if err != nil {
		return Call{}, err
	}
	return all[0].Call(account)
}

func TestWhatSaltIsSent(t *testing.T) {
	const local = `"client":"local","fun":"a.b","tgt":"*"`
	const sent = `"client":"local","fun":"a.b",`
	for _, tt := range []struct{ name, contentType, body, want string }{
		{"numbers stay exact, credentials and unknown fields go", jsonType,
			"\ufeff{" + local + `,"arg":[20261225053931040677,"1"],"token":"t","password":"p","batch":null,"jid":"1"}`,
			`{"arg":[20261225053931040677,"1"],` + sent + `"kwarg":{},"tgt":"*","tgt_type":"glob"}`},
		{"keywords in every form", "text/plain",
			`{` + local + `,"arg":["k=yes","é=0644\n","a==b","x=1\n2","c=a #b",{"__kwarg__":true,"m":1},{"__kwarg__":1}],"kwarg":{"__kwarg__":false,"m":2}}`,
			`{"arg":["a==b","x=1\n2",{}],` + sent + `"kwarg":{"c":"a #b","k":true,"m":2,"é":"0644"},"tgt":"*","tgt_type":"glob"}`},
		{"a form", formType, `client=local&fun=a.b&tgt=a,b&expr_form=list&arg=1&arg=x+y&arg=a:+b&kwarg={"z":1.50}&full_return=False&timeout=5`,
			`{"arg":[1,"x y","a: b"],` + sent + `"kwarg":{"z":1.50},"tgt":["a","b"],"tgt_type":"list","timeout":5}`},
		{"a compound batch", yamlType, "- client: local_batch\r\n  tgt: 7\r\n  fun: [a.b, c.d]\r\n  arg: [[0x10, k=v]]\r\n",
			`{"arg":[["0x10",{"__kwarg__":true,"k":"v"}],[]],"batch":"10%","client":"local_batch","fun":["a.b","c.d"],"tgt":"7","tgt_type":"glob"}`},
		{"keywords hidden in a runner's YAML", jsonType,
			`{"client":"runner","fun":"a.b","arg":["'a=b'","{__kwarg__: true, c: 1}","'2'","x#"],"d":"3","eauth":"file"}`,
			`{"arg":["\"2\"","\"x\\x23\""],"client":"runner","fun":"a.b","kwarg":{"a":"b","c":1,"d":"3"}}`},
		{"a target in YAML", yamlType, "{client: local, fun: a.b, tgt: 007, tgt_type: null, arg: null, kwarg: ~, full_return: no}",
			`{"arg":[],` + sent + `"kwarg":{},"tgt":"007","tgt_type":"glob"}`},
		{"a list of targets in YAML", yamlType, "{client: local, fun: a.b, tgt: [007, 0x1f, 1.10, no, ~], tgt_type: list}",
			`{"arg":[],` + sent + `"kwarg":{},"tgt":["007","0x1f","1.10","no","~"],"tgt_type":"list"}`},
		{"arguments that may be ids are not respelled", formType,
			`client=runner&fun=a.b&arg=007&arg=1.10&arg=[0x1f,7]&arg=-1.5&arg=no&arg=None&arg=tgt=no&kwarg={minion: 7, n: 7}`,
			`{"arg":["\"007\"","\"1.10\"",["0x1f",7],-1.5,false,null],"client":"runner","fun":"a.b","kwarg":{"minion":"7","n":7,"tgt":"no"}}`},
		{"data inside a map is read as Salt does", yamlType,
			"{client: local, fun: a.b, tgt: x, arg: [{__kwarg__: yes, match: no}], kwarg: {pillar: {mask: 0x10, share: [0.50], tgt: ~}}}",
			`{"arg":[],` + sent + `"kwarg":{"match":false,"pillar":{"mask":16,"share":[0.50],"tgt":null}},"tgt":"x","tgt_type":"glob"}`},
		{"the wheel's three sources", jsonType, `{"client":"wheel_async","fun":"a.b","arg":"w","kwarg":{"a":1},"b":2,"timeout":1,"full_return":true}`,
			`{"arg":["w"],"client":"wheel_async","fun":"a.b","kwarg":{"a":1,"b":2}}`},
	} {
		t.Run(tt.name, func(t *testing.T) {
			call, err := readOne(tt.contentType, tt.body)
			require.NoError(t, err)
			encoded, err := json.Marshal(call.Encode())
			require.NoError(t, err)
			assert.Equal(t, tt.want, string(encoded))
			again, err := readOne(jsonType, string(encoded))
			require.NoError(t, err)
			assert.Equal(t, call.Functions, again.Functions)
		})
	}
}

func TestRefusals(t *testing.T) {
	const local = "client: local\nfun: a.b\ntgt: x\n"
	for body, want := range map[string]string{
		"[":                                    "not valid YAML",
		"client: ssh":                          `"client" must be`,
		"{client: wheel, fun: key}":            "MODULE.NAME",
		"{client: local, fun: 'a.b,c.d'}":      "MODULE.NAME",
		"{client: local, fun: a.b}":            `"tgt" must`,
		local + "tgt_type: [list]":             `"tgt_type" must`,
		local + "timeout: NaN":                 `"timeout" must`,
		local + "full_return: maybe":           "true or false",
		local + "kwarg: [1]":                   "must be a map",
		local + "arg: [__pub_user=root]":       "Salt's own",
		local + "module_executors: [sudo]":     "leave it out",
		local + "tgt: y":                       "each key once",
		local + "arg: !!binary aGk=":           "has a tag",
		local + "---\n" + local:                "goes on",
		"&a [*a]":                              "too much",
		"[" + strings.Repeat("{},", 101) + "]": "at most 100",
		"[&a [1,1,1,1,1,1,1,1], &b [*a,*a,*a,*a,*a,*a,*a,*a], &c [*b,*b,*b,*b,*b,*b,*b,*b], [*c,*c,*c,*c]]": "too much",
	} {
		_, err := readOne(yamlType, body)
		require.ErrorContains(t, err, want, body)
		assert.Equal(t, errkind.Invalid, errkind.Of(err))
	}
}
