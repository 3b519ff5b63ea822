package durable

import "os"

// Owner is the numeric user and group of a file.
type Owner struct{ UID, GID int }

// OwnerOf returns the owner of path, following symbolic links. On Windows,
// where files inherit their access from the directory, it returns nil.
func OwnerOf(path string) (*Owner, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	return ownerIn(info), nil
}
