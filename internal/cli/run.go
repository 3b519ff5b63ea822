package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"unsafe"

	"github.com/fleetpki/fleetpki/internal/cli/saltkey"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
)

const (
	exitSuccess = iota
	exitFailure
	exitUsage
	exitSaltUsage = 64
)

// Main runs the command that the process was started with, and exits.
func Main() {
	hideSecretArguments()
	args := os.Args[1:]
	if saltkey.IsProgram(os.Args[0]) {
		args = append([]string{saltkey.Name}, args...)
	}
	os.Exit(run(args, os.Stdout, os.Stderr))
}

func rootCommand() *cli.Command {
	root := &cli.Command{
		Name:  "fleetpki",
		Usage: "one certificate authority and key store for Puppet and Salt",
		Description: `Flags may come before or after arguments, and "--" ends them. The exit status is
0 on success, 1 on failure and 2 on wrong usage. Each command has its own --help.

Examples:
  fleetpki serve --init
  fleetpki list
  fleetpki sign web1.example.com`,
		Subcommands: []*cli.Command{
			initCommand(),
			serveCommand(),
			frontendCommand(),
			tokenCommand(),
			policyCommand(),
			loginCommand(),
			userCommand(),
			listCommand(),
			showCommand(),
			signCommand(),
			acceptCommand(),
			rejectCommand(),
			amendCommand(),
			revokeCommand(),
			cleanCommand(),
			blockCommand(),
			unblockCommand(),
			statusCommand(),
			masterCommand(),
			setupCommand(),
			bootstrapCommand(),
			renewCommand(),
			leaveCommand(),
			doctorCommand(),
			caCommand(),
			passphraseCommand(),
			importCommand(),
			exportCommand(),
			saltkey.Command(saltkey.Admin{Connect: asAdmin, AwaitFiles: awaitSaltFiles, Warn: warnOfSaltOutcomes}),
			backupCommand(),
			restoreCommand(),
			settleCommand(),
			auditCommand(),
			consoleCommand(),
			storeCommand(),
			completionCommand(),
			manualCommand(),
			versionCommand(),
		},
	}
	addCommonFlags(root)
	respectDirOwner(root)
	return root
}

func addCommonFlags(command *cli.Command) {
	for _, child := range command.Subcommands {
		addCommonFlags(child)
	}
	if command.Action != nil {
		command.Flags = append(command.Flags,
			&cli.StringFlag{Name: "dir", Usage: "the data directory, `DIR`; also FLEETPKI_DIR", DefaultText: defaultDir(command)},
			&cli.BoolFlag{Name: "json", Usage: "print the result as JSON"},
		)
	}
}

func run(args []string, stdout, stderr io.Writer) int {
	results := &resultWriter{to: stdout}
	err := cmdline.Run(context.Background(), rootCommand(), args, results, stderr)
	if results.err != nil && !errors.Is(err, results.err) {
		err = errors.Join(err, results.err)
	}
	if err == nil {
		return exitSuccess
	}
	if usage, ok := errors.AsType[saltkey.UsageError](err); ok {
		fmt.Fprint(stderr, usage.Report())
		return exitSaltUsage
	}
	if _, ok := errors.AsType[loggedError](err); ok {
		stderr = io.Discard
	}
	for line := range strings.SplitSeq(err.Error(), "\n") {
		// The PostgreSQL driver indents each attempt with a tab, which would be escaped.
		if rest, indented := strings.CutPrefix(line, "\t"); indented {
			line = "  " + rest
		}
		fmt.Fprintln(stderr, "fleetpki:", display.Text(line))
	}
	if usage, ok := errors.AsType[*cmdline.UsageError](err); ok {
		fmt.Fprintf(stderr, "See `%s --help`.\n", usage.Command)
		return exitUsage
	}
	// systemd restarts the unit after a failure, until the PKCS#11 token locks, but not after wrong usage.
	if errors.Is(err, custody.ErrWrongPIN) && underSystemd() {
		return exitUsage
	}
	return exitFailure
}

// resultWriter remembers the first failed write, so that no command can succeed
// with its result lost, and none has to check each line that it prints.
type resultWriter struct {
	to  io.Writer
	err error
}

func (w *resultWriter) Write(p []byte) (int, error) {
	if w.err != nil {
		return 0, w.err
	}
	n, err := w.to.Write(p)
	if err != nil {
		w.err = fmt.Errorf("the result was not printed: %w", err)
	}
	return n, w.err
}

// holdsSecret matches a PKCS#11 URI with its PIN, and a database's URL with its password.
var holdsSecret = regexp.MustCompile(`(?i)pin-value=|password=|://[^/]*:.*@`)

// hideSecretArguments blanks such arguments where other users can read them, as `ps` does.
// On Unix the strings of os.Args are that very memory, so os.Args gets copies.
func hideSecretArguments() {
	for i, argument := range os.Args {
		if holdsSecret.MatchString(argument) {
			os.Args[i] = strings.Clone(argument)
			copy(unsafe.Slice(unsafe.StringData(argument), len(argument)), strings.Repeat("*", len(argument))) //nolint:gosec // There is no other way to it.
		}
	}
}
