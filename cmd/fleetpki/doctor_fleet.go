package main

import "github.com/urfave/cli/v2"

func doctorFleet(c *cli.Context) error { return notBuilt(c) }
