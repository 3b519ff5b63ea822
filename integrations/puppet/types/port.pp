# @summary A TCP port.
type Fleetpki::Port = Integer[1, 65535]
