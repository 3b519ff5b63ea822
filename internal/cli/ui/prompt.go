package ui

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"
)

const maxAnswer = 256

// IsTerminal reports whether a person is at the other end of file.
func IsTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

// CanAsk reports whether a person can answer a prompt.
func CanAsk() bool { return IsTerminal(os.Stdin) }

// Answer reads a line of standard input, in lower case and with its line ending. It is empty if the input has ended.
func Answer() string {
	line, _ := bufio.NewReader(io.LimitReader(os.Stdin, maxAnswer)).ReadString('\n')
	return strings.ToLower(line)
}

// Confirm returns nil if the answer to question is yes.
func Confirm(c *cli.Context, question string) error {
	fmt.Fprintf(c.App.ErrWriter, "%s [y/N] ", question)
	if answer := strings.TrimSpace(Answer()); answer != "y" && answer != "yes" {
		return errors.New("not confirmed, so nothing was changed")
	}
	return nil
}

// AskSecret reads a line without showing it. The terminal gets its echo back even after Ctrl-C.
func AskSecret(c *cli.Context, prompt string) (string, error) {
	fd := int(os.Stdin.Fd())
	state, err := term.GetState(fd)
	if err != nil {
		return "", err
	}
	ctx, stop := Interruptible(c.Context)
	defer stop()
	fmt.Fprintf(c.App.ErrWriter, "%s: ", prompt)
	defer fmt.Fprintln(c.App.ErrWriter)
	var secret []byte
	done := make(chan error, 1)
	go func() {
		var err error
		secret, err = term.ReadPassword(fd)
		done <- err
	}()
	select {
	case err := <-done:
		return string(secret), err
	case <-ctx.Done():
		return "", errors.Join(errors.New("interrupted"), term.Restore(fd, state))
	}
}

// AskNewSecret asks twice, so that a slip of the finger does not become the secret.
func AskNewSecret(c *cli.Context, prompt string) (string, error) {
	secret, err := AskSecret(c, prompt)
	if err != nil {
		return "", err
	}
	again, err := AskSecret(c, "The same again")
	if err == nil && (again != secret || secret == "") {
		err = errors.New("the two answers differ or are empty, so nothing was changed")
	}
	return secret, err
}

// Interruptible returns a context that SIGINT and SIGTERM end. Until stop is called, they do not end the process.
func Interruptible(parent context.Context) (ctx context.Context, stop context.CancelFunc) {
	return signal.NotifyContext(parent, os.Interrupt, syscall.SIGTERM)
}
