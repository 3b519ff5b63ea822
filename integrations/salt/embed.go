package salt

import (
	"crypto/sha256"
	"embed"
	"encoding/hex"
	"io/fs"
)

//go:embed engines/*.py runners/*.py wheel/*.py
var modules embed.FS

// Module is one Python file.
type Module struct {
	// Path is relative to the module directory, with slashes.
	Path string
	Text []byte
}

// Modules returns the extension's files, in the order of their paths.
func Modules() (all []Module) {
	// What is embedded can always be read.
	paths, _ := fs.Glob(modules, "*/*.py")
	for _, path := range paths {
		text, _ := modules.ReadFile(path)
		all = append(all, Module{path, text})
	}
	return all
}

// Digest is what an engine reports if it was started from these files.
func Digest() string {
	sum := sha256.New()
	for _, module := range Modules() {
		sum.Write(module.Text)
	}
	return hex.EncodeToString(sum.Sum(nil))
}
