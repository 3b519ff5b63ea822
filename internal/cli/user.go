package cli

import (
	"fmt"
	"os"

	"github.com/urfave/cli/v2"

	saltlogin "github.com/fleetpki/fleetpki/internal/api/saltapi/login"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
)

type userJSON struct {
	Name    string `json:"name"`
	Result  string `json:"result,omitempty"`
	Problem string `json:"problem,omitempty"`
}

func userCommand() *cli.Command {
	const description = `These commands edit the htpasswd file of salt-api's "file" backend, which a running
authority follows at once. A password comes from --password-file, standard input
or a prompt. What a user may do is set in the --salt-api-auth file.

Examples:
  fleetpki user add --file /etc/fleetpki/users alice
  fleetpki user add --file /etc/fleetpki/users deploy --password-file secret --replace
  fleetpki user list --file /etc/fleetpki/users
  fleetpki user remove --file /etc/fleetpki/users alice`
	subcommand := func(name, args, usage string, action func(*cli.Context, string) error, flags ...cli.Flag) *cli.Command {
		return &cli.Command{
			Name: name, ArgsUsage: args, Usage: usage, Description: description,
			Flags: append(flags, &cli.StringFlag{Name: "file", Usage: "the htpasswd `FILE` that ^filename names"}),
			Action: func(c *cli.Context) error {
				switch {
				case c.String("file") == "":
					return cmdline.Usagef("name the htpasswd file, with --file FILE")
				case args != "" && c.NArg() != 1:
					return cmdline.Usagef("give one user's name; a password is never an argument")
				}
				return action(c, c.String("file"))
			},
		}
	}
	return &cli.Command{
		Name:        "user",
		Usage:       "add, list and remove the salt-api users of an htpasswd file",
		Description: description,
		Subcommands: []*cli.Command{
			subcommand("add", "NAME", "add a user, or set a new password", addUser,
				&cli.StringFlag{Name: "password-file", Usage: "read the password from `FILE`"},
				&cli.BoolFlag{Name: "replace", Usage: "set a new password if the user exists, which ends its sessions"}),
			subcommand("list", "", "list the users", listUsers),
			subcommand("remove", "NAME", "remove a user, which ends its sessions", removeUser),
		},
	}
}

func addUser(c *cli.Context, file string) error {
	name := c.Args().First()
	if err := saltlogin.CheckUserName(name); err != nil {
		return cmdline.Usagef("%w", err)
	}
	password, err := newUserPassword(c)
	if err != nil {
		return err
	}
	replaced, err := saltlogin.AddUser(file, name, password, c.Bool("replace"))
	switch {
	case err != nil:
		return err
	case replaced:
		return printUserResult(c, "replaced")
	}
	return printUserResult(c, "added")
}

func newUserPassword(c *cli.Context) (password string, err error) {
	switch path := c.String("password-file"); {
	case path != "" && path != "-":
		password, err = textfile.ReadSecret(path)
	case !ui.CanAsk():
		password, err = textfile.ReadSecretFrom(os.Stdin, os.Stdin.Name())
	default:
		return ui.AskNewSecret(c, "Password")
	}
	if err == nil {
		password, err = textfile.NewSecret(password)
	}
	if err != nil {
		return "", fmt.Errorf("read the password: %w", err)
	}
	return password, nil
}

func removeUser(c *cli.Context, file string) error {
	if err := saltlogin.RemoveUser(file, c.Args().First()); err != nil {
		return err
	}
	return printUserResult(c, "removed")
}

func printUserResult(c *cli.Context, result string) error {
	return ui.Resultf(c, userJSON{Name: c.Args().First(), Result: result}, "%s %s\n", result, display.Name(c.Args().First()))
}

func listUsers(c *cli.Context, file string) error {
	users, err := saltlogin.ReadUsers(file)
	if err != nil {
		return err
	}
	listed := []userJSON{}
	for _, user := range users {
		entry := userJSON{Name: user.Name}
		if user.Problem != nil {
			entry.Problem = user.Problem.Error()
			ui.Notef(c, "warning: %s", entry.Problem)
		}
		if user.Name != "" {
			listed = append(listed, entry)
			ui.Printf(c, "%s\n", display.Name(user.Name))
		}
	}
	return ui.JSON(c, listed)
}
