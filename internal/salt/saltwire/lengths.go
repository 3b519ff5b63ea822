package saltwire

import (
	"bytes"
	"io"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

// isWhole reports whether the first msgpack value of data has all the bytes that
// it announces. The decoder would allocate them, up to 4 GiB, before finding out.
func isWhole(data []byte) bool {
	rest := bytes.NewReader(data)
	decoder := msgpack.NewDecoder(rest)
	for due := 1; due > 0; due-- {
		values, size, err := readHeader(decoder)
		if due += values; err != nil || values < 0 || size < 0 || size > rest.Len() || due-1 > rest.Len() {
			return false
		}
		if _, err := rest.Seek(int64(size), io.SeekCurrent); err != nil {
			return false
		}
	}
	return true
}

// readHeader returns how many values and how many bytes follow as part of the next value.
func readHeader(decoder *msgpack.Decoder) (values, size int, err error) {
	code, err := decoder.PeekCode()
	switch {
	case err != nil:
	case msgpcode.IsFixedMap(code), code == msgpcode.Map16, code == msgpcode.Map32:
		values, err = decoder.DecodeMapLen()
		values *= 2
	case msgpcode.IsFixedArray(code), code == msgpcode.Array16, code == msgpcode.Array32:
		values, err = decoder.DecodeArrayLen()
	case msgpcode.IsString(code), msgpcode.IsBin(code):
		size, err = decoder.DecodeBytesLen()
	case msgpcode.IsExt(code):
		_, size, err = decoder.DecodeExtHeader()
	default:
		err = decoder.Skip()
	}
	return values, size, err
}
