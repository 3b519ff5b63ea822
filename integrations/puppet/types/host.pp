# @summary A DNS name, which may be a wildcard, or an IP address.
type Fleetpki::Host = Pattern[/\A(\*\.)?[\w:][\w.:-]*\z/]
