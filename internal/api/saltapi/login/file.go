package login

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash/maphash"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/gofrs/flock"
	"golang.org/x/crypto/bcrypt"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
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

const (
	maxFileSize = 1 << 20
	// bcrypt ignores the rest of a longer password.
	maxBcryptPassword = 72
)

// The costs are those that Apache's htpasswd writes. A higher one takes minutes.
var bcryptHash = regexp.MustCompile(`^\$2[aby]\$(0[4-9]|1[0-7])\$[./A-Za-z0-9]{53}$`)

// User is a line of an htpasswd file.
type User struct {
	// Name is empty if the line has none.
	Name string
	// Problem says why the line lets nobody log in, or is nil.
	Problem error
	hash    string
}

func addCommand(path string) string {
	return display.Shell("fleetpki", "user", "add", "--file", path, "NAME")
}

// splitLine drops a third field, which Apache takes for a comment.
func splitLine(line string) (name, hash string) {
	name, rest, found := strings.Cut(line, ":")
	if !found {
		return "", ""
	}
	hash, _, _ = strings.Cut(rest, ":")
	return strings.TrimSpace(name), strings.TrimSpace(hash)
}

// ReadUsers returns the lines of an htpasswd file, in order.
func ReadUsers(path string) ([]User, error) {
	data, err := textfile.ReadBytes(path, maxFileSize)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w; make it with `%s`", err, addCommand(path))
	} else if err != nil {
		return nil, err
	}
	lines, counts := textfile.Lines(data), map[string]int{}
	users := make([]User, len(lines))
	for i, line := range lines {
		users[i].Name, users[i].hash = splitLine(line.Text)
		counts[users[i].Name]++
	}
	for i, user := range users {
		var problem string
		switch saved := (textfile.Line{Number: lines[i].Number, Text: cmp.Or(user.Name, lines[i].Text)}).Check(path); {
		case saved != nil:
			users[i].Problem = saved
			continue
		case user.Name == "":
			users[i].Problem = fmt.Errorf("%s:%d is not NAME:HASH; delete the line", path, lines[i].Number)
			continue
		case counts[user.Name] > 1:
			problem = "is listed more than once"
		case !bcryptHash.MatchString(user.hash):
			problem = "has no bcrypt hash of cost 4 to 17"
		default:
			continue
		}
		users[i].Problem = fmt.Errorf("%s:%d: %s %s; set the password again with `%s --replace`",
			path, lines[i].Number, display.Name(user.Name), problem, addCommand(path))
	}
	return users, nil
}

// CheckUserName refuses a name that the file or the rules would read as something else.
func CheckUserName(name string) error {
	if name == "*" || strings.Contains(name, ":") || strings.IndexAny(name, "#^") == 0 || strings.HasSuffix(name, "%") {
		return errors.New("a user's name cannot be *, hold a colon, start with # or ^, or end with %")
	}
	return checkName(name)
}

// AddUser stores a user's password, and makes the file if need be. Unless replace
// is set, a user who is there already is an errkind.Conflict.
func AddUser(path, name, password string, replace bool) (replaced bool, err error) {
	if err := CheckUserName(name); err != nil {
		return false, err
	}
	if password == "" || len(password) > maxBcryptPassword || strings.ContainsAny(password, "\x00\r\n") {
		return false, fmt.Errorf("the password must be one line of 1 to %d bytes", maxBcryptPassword)
	}
	hash, err := bcrypt.GenerateFromPassword([]byte(password), bcrypt.DefaultCost)
	if err != nil {
		return false, err
	}
	err = rewrite(path, name, name+":"+string(hash)+"\n", func(found bool) error {
		if replaced = found; found && !replace {
			return errkind.Conflict.Errorf("%s is in %s already; to set a new password, add --replace", display.Name(name), path)
		}
		return nil
	})
	return replaced, err
}

// RemoveUser deletes a user's lines.
func RemoveUser(path, name string) error {
	return rewrite(path, name, "", func(found bool) error {
		if !found {
			return errkind.NotFound.Errorf("%s is not in %s; see `%s`", display.Name(name), path,
				display.Shell("fleetpki", "user", "list", "--file", path))
		}
		return nil
	})
}

// rewrite puts entry in place of a user's lines, or at the end, if allow agrees.
// The file keeps its owner and mode, or root's edit would shut the server out.
func rewrite(path, name, entry string, allow func(found bool) error) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	lock := flock.New(path + ".lock")
	if err := lock.Lock(); err != nil {
		return fmt.Errorf("cannot change %s: %w", path, err)
	}
	defer lock.Close()

	file := durable.File{Path: path, Mode: 0o600}
	old, err := textfile.ReadBytes(path, maxFileSize)
	if err == nil {
		file.Owner, err = durable.OwnerOf(path)
	}
	if info, err := os.Stat(path); err == nil {
		// The group may be the server's. Others have no need of the hashes.
		file.Mode = info.Mode().Perm() &^ 0o007
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	found := false
	for line := range strings.Lines(string(textfile.Normalize(old))) {
		if listed, _ := splitLine(line); listed == "" || listed != name {
			file.Data = append(file.Data, strings.TrimSuffix(line, "\n")+"\n"...)
		} else if !found {
			file.Data, found = append(file.Data, entry...), true
		}
	}
	if !found {
		file.Data = append(file.Data, entry...)
	}
	if err := allow(found); err != nil {
		return err
	}
	if len(file.Data) > maxFileSize {
		return fmt.Errorf("%s would have more than %d bytes; remove users, or use LDAP", path, maxFileSize)
	}
	return file.Write()
}
