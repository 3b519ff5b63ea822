package main

import (
	"errors"

	"github.com/urfave/cli/v2"
)

func notBuilt(*cli.Context) error { return errors.New("this command is not built yet") }
