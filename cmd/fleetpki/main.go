// Command fleetpki is one certificate authority and key store for a Puppet and
// Salt fleet: the authority, its frontends, and the operator's commands.
package main

import "github.com/fleetpki/fleetpki/internal/cli"

func main() { cli.Main() }
