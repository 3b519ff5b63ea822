package main

import "github.com/urfave/cli/v2"

func doctorSaltCommand() *cli.Command {
	return &cli.Command{Name: "salt", Hidden: true, Action: notBuilt}
}
