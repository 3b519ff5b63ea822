package idlist

import (
	"bytes"
	"io"
	"os"
	"regexp"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// machO begins a program of macOS. It is no text, and so cannot be part of programStart.
const machO = "\xcf\xfa\xed\xfe"

// programStart matches a #! line that names a path, and the magic number of ELF.
var programStart = regexp.MustCompile(`\A(#![ \t]*/|\x7fELF)`)

// IsProgram reports whether the file is a program in place of a list. Being executable does not
// make it one, since a list may have that mode by accident: it must also begin as programs do.
// The error is for a program that may not be run, and whose lines must not be taken for ids either.
func (f *File) IsProgram() (bool, error) {
	// Load says what is wrong with a file that cannot be used at all.
	if info, err := examine(f.Path); err == nil && beginsAsProgram(f.Path) {
		if info.Mode()&0o111 == 0 {
			return false, errkind.WithFix("run `chmod +x` on it, or take out its first line if it is a list", "%s begins as a program does, but is not executable", f.Path)
		}
		return true, nil
	}
	return false, nil
}

func beginsAsProgram(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	start, _ := io.ReadAll(io.LimitReader(file, 64))
	return programStart.Match(start) || bytes.HasPrefix(start, []byte(machO))
}
