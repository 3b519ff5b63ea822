package main

import "github.com/urfave/cli/v2"

func caCommand() *cli.Command {
	return &cli.Command{Name: "ca", Hidden: true, Action: notBuilt}
}
