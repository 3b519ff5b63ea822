package eauth

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash/maphash"

	"golang.org/x/crypto/bcrypt"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// fileBackend reads its file at each use, so that a change applies at once.
type fileBackend struct {
	path string
	seed maphash.Seed
}

func openFile(s settings) (checker, error) {
	f, filetype := &fileBackend{seed: maphash.MakeSeed()}, "htpasswd"
	if err := s.read(fields{"filename": s.path(&f.path), "filetype": text(&filetype)}); err != nil {
		return nil, err
	}
	switch {
	case filetype != "htpasswd":
		return nil, fmt.Errorf("^filetype must be htpasswd; make such a file with `%s`", addCommand("FILE"))
	case f.path == "":
		return nil, fmt.Errorf("^filename is missing; name a file made with `%s`", addCommand("FILE"))
	}
	users, err := ReadUsers(f.path)
	for _, user := range users {
		err = errors.Join(err, user.Problem)
	}
	return f, err
}

func (f *fileBackend) check(_ context.Context, a attempt) (*pb.Login, error) {
	users, err := ReadUsers(f.path)
	if err != nil {
		return nil, err
	}
	hash, refusal := f.hashFor(users, a.name)
	matches := bcrypt.CompareHashAndPassword([]byte(hash), []byte(a.password)) == nil
	switch {
	case refusal != nil:
		return nil, errkind.Unauthenticated.Wrap(refusal)
	case !matches:
		return nil, errkind.Unauthenticated.Errorf("wrong password")
	}
	return &pb.Login{Name: a.name, PasswordStamp: stampOf(hash)}, nil
}

// hashFor gives a name that cannot log in a real user's hash, always the same
// one, so that its refusal takes as long even where the file mixes costs.
func (f *fileBackend) hashFor(users []User, name string) (hash string, refusal error) {
	refusal = fmt.Errorf("%s has no such user", f.path)
	var decoys []string
	for _, user := range users {
		if user.Name == name {
			hash, refusal = user.hash, user.Problem
		}
		if user.Problem == nil {
			decoys = append(decoys, user.hash)
		}
	}
	if refusal != nil && len(decoys) > 0 {
		hash = decoys[maphash.String(f.seed, name)%uint64(len(decoys))]
	}
	return hash, refusal
}

// Passwords holds the stamp of each user's password, by the user's name.
type Passwords map[string]string

// stampOf stands for a password in the store. Without the hash's random salt, it is of no use for guessing.
func stampOf(hash string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(hash))) }

func (f *fileBackend) passwords() (Passwords, error) {
	users, err := ReadUsers(f.path)
	passwords := Passwords{}
	for _, user := range users {
		if user.Problem == nil {
			passwords[user.Name] = stampOf(user.hash)
		}
	}
	return passwords, err
}
