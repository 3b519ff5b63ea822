package saltwire

import (
	"github.com/vmihailenco/msgpack/v5"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// Binary fields are strings here, which decode from both str and bin.
type envelope struct {
	Load msgpack.RawMessage `msgpack:"load"`
	Sig  string             `msgpack:"sig"`
}

type replyLoad struct {
	Ret    msgpack.RawMessage `msgpack:"ret"`
	Nonce  string             `msgpack:"nonce"`
	PubKey string             `msgpack:"pub_key"`
	PubSig string             `msgpack:"pub_sig"`
	AES    string             `msgpack:"aes"`
	Sig    string             `msgpack:"sig"`
	Token  string             `msgpack:"token"`
}

// reply is decoded, and not yet checked.
type reply struct {
	load replyLoad
	// signed has the bytes of load that signature covers. An unsigned reply has neither.
	signed, signature string
	outcome           Outcome
	notice            string
}

func decodeReply(data []byte) (reply, error) {
	if notice, ok := decodeAs[string](data); ok && notice != "" {
		return reply{notice: notice}, nil
	}
	outer, ok := decodeAs[envelope](data)
	if !ok {
		return reply{}, malformed("it is no msgpack map")
	}
	var r reply
	// Only a signed load is packed twice. An unsigned one may lack the envelope too.
	if packed, ok := decodeAs[string](outer.Load); ok {
		r.signed, r.signature, data = packed, outer.Sig, []byte(packed)
	} else if len(outer.Load) > 0 {
		data = outer.Load
	}
	if r.load, ok = decodeAs[replyLoad](data); !ok {
		return reply{}, malformed("its load is not that of a sign-in")
	}
	r.outcome, r.notice = r.load.decision()
	if r.outcome == "" && r.notice == "" {
		return reply{}, malformed("it holds no decision")
	}
	return r, nil
}

func (l replyLoad) decision() (outcome Outcome, notice string) {
	if len(l.Ret) == 0 && l.PubKey != "" {
		return Accepted, ""
	}
	if wait, ok := decodeAs[bool](l.Ret); ok {
		if wait {
			return Pending, ""
		}
		return Refused, ""
	}
	if notice, _ = decodeAs[string](l.Ret); notice == string(Full) {
		return Full, ""
	}
	return "", notice
}

func (r reply) observed() Result {
	result := Result{Outcome: r.outcome, Notice: r.notice}
	if r.outcome == Accepted {
		result.MasterKey, result.MasterSignature = r.load.PubKey, r.load.PubSig
		result.TokenReturned = r.load.Token != ""
	}
	return result
}

func decodeAs[T bool | string | envelope | replyLoad](data []byte) (value T, ok bool) {
	ok = isWhole(data) && msgpack.Unmarshal(data, &value) == nil
	return value, ok
}

func malformed(cause string) error {
	return errkind.WithFix("check that the address is a Salt master's ret_port", "%w: %s", errMalformed, cause)
}
