package eauth

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/gofrs/flock"
	"golang.org/x/crypto/bcrypt"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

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
	// Problem says why the line admits nobody, or is nil.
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
