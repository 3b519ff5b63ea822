package main

import "github.com/urfave/cli/v2"

func doctorPuppetCommand() *cli.Command {
	return &cli.Command{Name: "puppet", Hidden: true, Action: notBuilt}
}
