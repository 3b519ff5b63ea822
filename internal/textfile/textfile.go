// Package textfile reads small text files that people write by hand, on any
// system and with any editor or shell.
package textfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/fleetpki/fleetpki/internal/errkind"
)

// Normalize returns data without a byte order mark and with LF line endings.
// It decodes UTF-16 that has a mark, which is what ">" writes in Windows
// PowerShell. It does not change data in place.
func Normalize(data []byte) []byte {
	if rest, ok := bytes.CutPrefix(data, []byte{0xff, 0xfe}); ok {
		data = decodeUTF16(rest, binary.LittleEndian)
	} else if rest, ok := bytes.CutPrefix(data, []byte{0xfe, 0xff}); ok {
		data = decodeUTF16(rest, binary.BigEndian)
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	data = bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n"))
	return bytes.ReplaceAll(data, []byte("\r"), []byte("\n"))
}

func decodeUTF16(data []byte, order binary.ByteOrder) []byte {
	units := make([]uint16, len(data)/2)
	for i := range units {
		units[i] = order.Uint16(data[2*i:])
	}
	runes := utf16.Decode(units)
	if len(data)%2 != 0 {
		runes = append(runes, utf8.RuneError)
	}
	return []byte(string(runes))
}

// Read returns the normalised content of path, or an error as soon as it has
// seen more than limit bytes. Pipes work, so that a secret can come from
// /dev/stdin or a shell's process substitution.
func Read(path string, limit int64) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, readError(path, err)
	}
	defer f.Close()
	if info, err := f.Stat(); err == nil && info.IsDir() {
		return nil, errkind.WithFix("name a file", "%q is a directory", path)
	}
	data, err := io.ReadAll(io.LimitReader(f, limit+1))
	if err != nil {
		return nil, readError(path, err)
	}
	if int64(len(data)) > limit {
		return nil, errkind.WithFix("check that it is the right file", "%q is larger than %d bytes", path, limit)
	}
	return Normalize(data), nil
}

func readError(path string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return errkind.WithFix("check the path", "cannot read %q: %w", path, err)
	case errors.Is(err, fs.ErrPermission):
		return errkind.WithFix("run as a user who may read it", "cannot read %q: %w", path, err)
	default:
		return fmt.Errorf("cannot read %q: %w", path, err)
	}
}

// Line is one entry of a list file.
type Line struct {
	Number int // as an editor counts, from 1
	Text   string
}

// Lines normalises data and returns its lines, trimmed, leaving out those that
// are blank or begin with "#".
func Lines(data []byte) []Line {
	var lines []Line
	for i, text := range strings.Split(string(Normalize(data)), "\n") {
		if text = strings.TrimSpace(text); text != "" && text[0] != '#' {
			lines = append(lines, Line{Number: i + 1, Text: text})
		}
	}
	return lines
}
