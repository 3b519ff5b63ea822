package saltwire

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/fleetpki/fleetpki/keystore"
)

// signingStateID is followed by the key's identity, so that a return tells which key it is about.
const signingStateID = "fleetpki-master-sign-"

// maxReturnSize is that of the largest return that is searched for such a state.
const maxReturnSize = 32 << 10

// SigningState returns a Salt state that makes key a minion's master_sign.pub. A sign-in does not show which
// key a minion holds, but the return of this state on the master's bus does. Salt reads the file anew at each use.
func SigningState(key keystore.Key) string {
	return fmt.Sprintf(`%s%s:
  file.managed:
    - name: {{ (opts['pki_dir'] ~ '/' ~ opts['master_sign_key_name'] ~ '.pub') | tojson }}
    - contents: |
        %s
`, signingStateID, key.Identity, strings.ReplaceAll(strings.TrimSpace(key.Text), "\n", "\n        "))
}

// signingKeyIn finds the result of a SigningState in a job's return. With test=True, that is true only if the file is right already.
func signingKeyIn(packed []byte) (identity string, holds bool) {
	var data struct {
		Return map[string]struct {
			Result bool `msgpack:"result"`
		} `msgpack:"return"`
	}
	const prefix = "file_|-" + signingStateID
	if !bytes.Contains(packed, []byte(prefix)) || !isWhole(packed) || msgpack.Unmarshal(packed, &data) != nil {
		return "", false
	}
	for name, state := range data.Return {
		if rest, ok := strings.CutPrefix(name, prefix); ok {
			if identity != "" {
				return "", false // Two such states contradict each other.
			}
			identity, _, _ = strings.Cut(rest, "_|-")
			holds = state.Result
		}
	}
	if len(identity) != 64 || strings.Trim(identity, "0123456789abcdef") != "" {
		return "", false
	}
	return identity, holds
}
