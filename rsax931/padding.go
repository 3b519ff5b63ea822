package rsax931

import (
	"bytes"
	"fmt"
)

// A block is "6B BB…BB BA message CC", or "6A message CC" if the message fills it.
const (
	headerFull   = 0x6A
	headerPadded = 0x6B
	filler       = 0xBB
	fillerEnd    = 0xBA
	trailer      = 0xCC
)

func pad(msg []byte, size int) ([]byte, error) {
	spare := size - 2 - len(msg)
	if spare < 0 {
		return nil, fmt.Errorf("%w: %d bytes, and %d fit; sign a digest", ErrMessageTooLong, len(msg), size-2)
	}
	block := bytes.Repeat([]byte{filler}, size)
	if spare == 0 {
		block[0] = headerFull
	} else {
		block[0], block[spare] = headerPadded, fillerEnd
	}
	copy(block[spare+1:], msg)
	block[size-1] = trailer
	return block, nil
}

func unpad(block []byte) ([]byte, error) {
	header, body, last := block[0], block[1:len(block)-1], block[len(block)-1]
	if last != trailer {
		return nil, ErrVerification
	}
	if header == headerFull {
		return body, nil
	}
	padding, msg, found := bytes.Cut(body, []byte{fillerEnd})
	if header != headerPadded || !found || bytes.Count(padding, []byte{filler}) != len(padding) {
		return nil, ErrVerification
	}
	return msg, nil
}
