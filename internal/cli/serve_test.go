package cli

import (
	"flag"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/server"
)

type eachWrite []string

func (w *eachWrite) Write(text []byte) (int, error) {
	*w = append(*w, string(text))
	return len(text), nil
}

func TestNobodyCanReadHalfABanner(t *testing.T) {
	var writes eachWrite
	c := cli.NewContext(&cli.App{Writer: &writes}, flag.NewFlagSet("serve", flag.ContinueOnError), nil)

	printReady(c, server.Addresses{Puppet: "127.0.0.1:8140", GRPC: "127.0.0.1:8141"})

	require.Len(t, writes, 1)
	assert.Regexp(t, `(?s)^The authority is ready\.\n.*8141\n\nNext, enrol .* NAME\n\nTo add a frontend .* --token-file token\n$`, writes[0])
}
