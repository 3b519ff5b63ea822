// Package linearizable_test checks that concurrent clients see one history of each host.
package linearizable_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
)

type verb string

const (
	submit          verb = "submit"
	sign            verb = "sign"
	revoke          verb = "revoke"
	clean           verb = "clean"
	readStatus      verb = "read status"
	readCertificate verb = "read certificate"
	readCRL         verb = "read CRL"
	// confirm is the moment at which a revoke or clean returns. The CRL is signed
	// after the decision, so it may lag until then, and no longer.
	confirm verb = "confirm"
)

// A host's phases, in Puppet's words, and the answers to a change.
const (
	absent    = ""
	requested = "requested"
	signed    = "signed"
	revoked   = "revoked"

	changed   = "changed"
	unchanged = "unchanged"
	refused   = "refused"
	// overtaken is the refusal to sign a request that came while the call was under way.
	overtaken = "overtaken"
)

// call is one operation on one name, with its answer.
type call struct {
	verb   verb
	answer string
	// key is the one that was submitted, or the one in the certificate that was read.
	key    string
	serial string
	// listed are the serials of this name in the CRL that was read.
	listed []string
}

// host is what a single, sequential CA would hold for a name.
type host struct {
	phase, key, serial string
	// revocations are serials in order, and the CRL is known to hold the first published of them.
	revocations string
	published   int
}

var model = porcupine.Model{
	Init: func() any { return host{} },
	Step: func(state, input, _ any) (bool, any) { return state.(host).step(input.(call)) },
}

// step reports whether h could have answered c so, and what it is then.
func (h host) step(c call) (bool, host) {
	switch c.verb {
	case submit:
		if h.phase != absent {
			return c.answer == refused, h
		}
		h.phase, h.key = requested, c.key
		return c.answer == changed, h
	case sign:
		return h.sign(c)
	case revoke:
		return h.revoke(c)
	case clean:
		if h.phase == absent {
			return c.answer == absent, h
		}
		return c.answer == changed && c.serial == h.serial, host{revocations: h.withRevocation(), published: h.published}
	case readStatus:
		return c.answer == h.phase && c.serial == h.serial, h
	case readCertificate:
		return c.serial == h.serial && (h.serial == "" || c.key == h.key), h
	case readCRL:
		return h.readCRL(c)
	case confirm:
		h.published = max(h.published, slices.Index(strings.Fields(h.revocations), c.serial)+1)
		return true, h
	}
	return false, h
}

func (h host) sign(c call) (bool, host) {
	switch {
	case h.phase == absent:
		return c.answer == absent, h
	case h.phase == signed:
		return c.answer == unchanged && c.serial == h.serial, h
	case h.phase == revoked:
		return c.answer == refused, h
	case c.answer == overtaken:
		return true, h
	}
	h.phase, h.serial = signed, c.serial
	return c.answer == changed && c.serial != "", h
}

func (h host) revoke(c call) (bool, host) {
	switch h.phase {
	case absent:
		return c.answer == absent, h
	case requested:
		return c.answer == refused, h
	case revoked:
		return c.answer == unchanged && c.serial == h.serial, h
	}
	h.phase, h.revocations = revoked, h.withRevocation()
	return c.answer == changed && c.serial == h.serial, h
}

func (h host) withRevocation() string {
	if h.phase != signed {
		return h.revocations
	}
	return h.revocations + " " + h.serial
}

func (h host) readCRL(c call) (bool, host) {
	all, n := strings.Fields(h.revocations), len(c.listed)
	if n < h.published || n > len(all) {
		return false, h
	}
	h.published = n
	return !slices.ContainsFunc(all[:n], func(serial string) bool { return !slices.Contains(c.listed, serial) }), h
}

// operations returns what a call between two times adds to a history.
func (c call) operations(start, end int64) []porcupine.Operation {
	all := []porcupine.Operation{{Input: c, Call: start, Return: end}}
	if (c.verb == revoke || c.verb == clean) && c.serial != "" {
		all = append(all, porcupine.Operation{Input: call{verb: confirm, serial: c.serial}, Call: end + 1, Return: end + 1})
	}
	return all
}

func TestModelTellsRightFromWrong(t *testing.T) {
	type timed struct {
		start, end int64
		call
	}
	var (
		asks      = timed{0, 2, call{verb: submit, answer: changed, key: "k1"}}
		signs     = timed{4, 8, call{verb: sign, answer: changed, serial: "A"}}
		revokes   = timed{10, 20, call{verb: revoke, answer: changed, serial: "A"}}
		cleans    = timed{10, 20, call{verb: clean, answer: changed, serial: "A"}}
		emptyCRL  = call{verb: readCRL}
		fullCRL   = call{verb: readCRL, listed: []string{"A"}}
		isSigned  = call{verb: readStatus, answer: signed, serial: "A"}
		isRevoked = call{verb: readStatus, answer: revoked, serial: "A"}
	)
	for _, tt := range []struct {
		name    string
		history []timed
		want    bool
	}{
		{"a read beside a revocation", []timed{asks, signs, revokes, {12, 14, isSigned}}, true},
		{"the CRL follows before the reply", []timed{asks, signs, revokes, {12, 13, isRevoked}, {14, 15, emptyCRL}, {22, 23, fullCRL}}, true},
		{"two keys get one name", []timed{asks, {0, 2, call{verb: submit, answer: changed, key: "k2"}}}, false},
		{"a request is signed twice", []timed{asks, signs, {4, 8, call{verb: sign, answer: changed, serial: "B"}}}, false},
		{"a request is lost", []timed{asks, {4, 8, call{verb: sign, answer: absent}}}, false},
		{"another key is certified", []timed{asks, signs, {10, 12, call{verb: readCertificate, key: "k2", serial: "A"}}}, false},
		{"a stale status", []timed{asks, signs, revokes, {22, 23, isSigned}}, false},
		{"a cleaned certificate is served", []timed{asks, signs, cleans, {22, 23, call{verb: readCertificate, key: "k1", serial: "A"}}}, false},
		{"the CRL lags after revoke", []timed{asks, signs, revokes, {22, 23, emptyCRL}}, false},
		{"the CRL lags after clean", []timed{asks, signs, cleans, {22, 23, emptyCRL}}, false},
		{"the CRL goes back", []timed{asks, signs, revokes, {12, 13, fullCRL}, {14, 15, emptyCRL}}, false},
		{"the CRL lists a good certificate", []timed{asks, signs, {10, 12, fullCRL}}, false},
	} {
		var history []porcupine.Operation
		for _, op := range tt.history {
			history = append(history, op.operations(op.start, op.end)...)
		}
		assert.Equal(t, tt.want, porcupine.CheckOperations(model, history), tt.name)
	}
}
