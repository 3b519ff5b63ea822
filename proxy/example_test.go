package proxy_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/fleetpki/fleetpki/proxy"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// A frontend joins with a token, serves until its context ends, and later starts
// from its replica while the authority is down.
func ExampleRun() {
	authority := fleettest.StartSample() // in place of `fleetpki serve --init`
	dir, err := os.MkdirTemp("", "frontend")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	config := proxy.Config{
		Dir:         filepath.Join(dir, "data"),
		Authorities: []string{authority.GRPCAddress},
		TokenFile:   filepath.Join(dir, "token"),
		Listen:      "127.0.0.1:0",
	}
	if err := os.WriteFile(config.TokenFile, []byte(authority.FrontendToken("c1.example.com")), 0o600); err != nil {
		panic(err)
	}

	runUntilReady := func(when string) {
		ctx, stop := context.WithCancel(context.Background())
		defer stop()
		config.OnReady = func(string) {
			fmt.Println("ready", when)
			stop()
		}
		if err := proxy.Run(ctx, config); err != nil {
			panic(err)
		}
	}
	runUntilReady("after joining")
	authority.Stop()
	runUntilReady("without the authority")
	// Output:
	// ready after joining
	// ready without the authority
}
